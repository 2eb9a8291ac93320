"""A dead, frozen, slow or lying peer costs a bounded wait and a miss."""

import struct
import threading
import time

import pytest

from kvrelay.services.cache_store import page_source
from kvrelay.services.cache_store.peers import directory, peer, wire
from tests.support.peers import FakePeer, set_time_limits, until
from tests.support.programs import free_port
from tests.support.store import PAGE, chain


def freeze(connection, request=None):
    connection.receive(1 << 20)


def begin(connection, request):
    wire.send_parents(connection, [None] * len(request.keys), len(request.keys))


def freeze_midway(connection, request):
    begin(connection, request)
    connection.send(bytes(PAGE // 2))
    freeze(connection)


def trickle(connection, request):
    begin(connection, request)
    while True:
        connection.send(b"x")
        time.sleep(0.02)


def die_midway(connection, request):
    begin(connection, request)
    connection.send(bytes(PAGE // 2))
    connection.cut()


def offer_too_many(connection, request):
    connection.send(struct.pack("<I", 2**32 - 1) + bytes(32 * len(request.keys)))


def send_zeros(connection, request):
    begin(connection, request)
    connection.send(bytes((request.end - request.start) * len(request.keys)))
    connection.receive(1)


@pytest.mark.parametrize("on_get", [freeze, freeze_midway, trickle, die_midway, offer_too_many])
async def test_a_failed_transfer_is_a_miss_until_the_peer_is_back(start_host, monkeypatch, on_get):
    puller, entries = await start_host(), chain("a", 3)
    monkeypatch.setattr(peer, "_PROBE_SECONDS", 0.3)
    with FakePeer(on_get) as fake:
        assert await puller.count(entries, fake) == 3
        # A probe needs a new connection, which is not greeted until the test has seen the peer failing.
        is_back, greet = threading.Event(), fake.greet

        def greet_once_back(connection):
            if puller.store.counts.peer_failures:
                is_back.wait(60)
            greet(connection)

        fake.greet = greet_once_back
        set_time_limits(monkeypatch, 0.3)
        assert await puller.pull(entries, fake) == 0
        assert (puller.directory.rates(), puller.store.counts.peer_failures) == ({fake.address: 0}, 1)
        assert await puller.count(entries, fake) == 0
        await puller.settle()
        assert not any(puller.holds(entries))

        set_time_limits(monkeypatch, 20)
        fake.on_get = fake.send_sound_pages
        is_back.set()
        await until(lambda: puller.directory.usable([fake.address]), "the peer to be back")
        assert await puller.pull(entries, fake) == 3


async def test_a_reader_waits_only_for_its_budget_and_a_slow_link_is_still_measured(start_host, monkeypatch):
    puller = await start_host()
    has_trickled = threading.Event()

    def trickle_and_freeze(connection, request):
        begin(connection, request)
        for _ in range(10):
            connection.send(b"x")
            time.sleep(0.02)
        has_trickled.set()
        freeze(connection)

    with FakePeer(trickle_and_freeze) as fake:
        monkeypatch.setattr(page_source, "BUDGET_SECONDS", 0.2)
        assert await puller.pull(chain("a", 1), fake) == 0
        await until(has_trickled.is_set, "the first bytes")
        assert puller.store.fetcher.num_arriving == 1
        await puller.count(chain("b", 1), fake)
    await puller.settle()
    assert 0 < puller.directory.find(fake.address).rate.value < 100


@pytest.mark.parametrize("greet", [freeze, lambda connection: connection.send(b"HTTP/1.1 400 Bad Request\r\n" * 9)])
async def test_a_peer_that_never_answers_hides_neither_other_peers_nor_the_backend(start_host, monkeypatch, greet):
    puller, source, entries = await start_host(has_backend=True), await start_host(), chain("a", 6)
    puller.put(entries[3:])
    await puller.store.flush_memory()
    source.put(entries[:3])
    monkeypatch.setattr(peer, "_PROBE_SECONDS", 60)
    monkeypatch.setattr(directory, "ANSWER_SECONDS", 1.5)
    with FakePeer(greet=greet) as fake:
        peers = [f"127.0.0.1:{free_port()}", fake, source]
        assert await puller.count(entries, *peers) == 6
        assert await puller.pull(entries, *peers) == 6
        assert (fake.num_accepted, puller.store.counts.peer_failures) == (1, 2)


async def test_a_liar_is_not_asked_for_the_same_page_again_and_soon_for_none(start_host):
    puller, source = await start_host(has_backend=True), await start_host()
    source.put(entries := chain("a", 1))
    with FakePeer(send_zeros) as fake:
        assert await puller.pull(entries, fake, source) == 0
        await until(lambda: fake.requests[-1].verb is wire.Verb.DROP, "the report")
        assert (fake.requests[-1].keys, fake.requests[-1].header) == ([entries[0].key], bytes(64))
        assert await puller.pull(entries, fake, source) == 1
        assert sum(request.verb is wire.Verb.GET for request in fake.requests) == 1

        assert [await puller.pull(chain(name, 2), fake) for name in "bc"] == [0, 0]
        await until(lambda: puller.directory.rates()[fake.address] == 0, "the liar to be left alone")
        assert await puller.count(chain("d", 2), fake) == 0
    await puller.store.write_behind.drain(60)
    assert puller.store.breaker.backend.status().pages == len(puller.store.memory.pages) == 1


async def test_a_peer_that_withdraws_its_offer_is_a_miss_and_hides_no_other(start_host):
    def send_nothing(connection, request):
        wire.send_parents(connection, [], len(request.keys))
        connection.receive(1)

    puller, source = await start_host(), await start_host()
    source.put(entries := chain("a", 3))
    with FakePeer(send_nothing) as fake:
        assert await puller.pull(entries, fake) == 0
        assert await puller.pull(entries, fake, source) == 3
    await puller.settle()


async def test_a_peer_that_nobody_names_is_forgotten(start_host, monkeypatch):
    monkeypatch.setattr(directory, "_SWEEP_SECONDS", 0.01)
    puller, dead = await start_host(), f"127.0.0.1:{free_port()}"
    assert await puller.count(chain("a", 1), dead) == 0
    assert puller.directory.rates() == {dead: 0}
    monkeypatch.setattr(directory, "LAPSE_SECONDS", 0)
    await until(lambda: not puller.directory.rates(), "the peer to be forgotten")
