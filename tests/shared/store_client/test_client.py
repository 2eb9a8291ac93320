"""The client against a real store, through the arena and in frames."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.store_client.arena_map import HAS_MEMFD
from kvrelay.shared.store_client.client import StoreClient
from kvrelay.shared.store_client.frames import FRAME_BYTES
from kvrelay.v1 import cache_store_pb2 as pb
from tests.support.programs import free_port, wait_until
from tests.support.store import PAGE, chain, content, keys_of, put, running_store, tiers

needs_arena = pytest.mark.skipif(not HAS_MEMFD, reason="needs memfd")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture(scope="module", params=[pytest.param("arena", marks=needs_arena), "frames"])
def client(store, request):
    client = store.client(attach_arena=request.param == "arena")
    assert (client.epoch is not None) == (request.param == "arena")
    return client


@pytest.fixture
def pages(request):
    return chain(request.node.name, 8)


def test_a_call_that_an_older_store_lacks_leaves_the_store_in_use(client, pages, monkeypatch, caplog):
    connection, failures = client._connection, []
    missing = connection._channel.unary_unary("/kvrelay.v1.CacheStoreService/Later", lambda _: b"")
    monkeypatch.setattr(connection.stub, "InspectPages", missing)
    monkeypatch.setattr(connection, "_open_breaker", failures.append)
    assert client.tiers(keys_of(pages), (), leading=True) == [None] * len(pages)
    assert not client.was_damaged(pages[0].key)
    assert not failures
    assert caplog.text.count("older release") == 1


def test_pages_come_back_from_either_tier_by_either_path(store, client, pages):
    assert client.exists(keys_of(pages)).count == 0
    assert tiers(client, pages) == []
    assert put(client, pages[:5]) == 5
    assert client.exists(keys_of(pages)).count == 5
    assert tiers(store.client(attach_arena=client.epoch is None), pages) == ["memory"] * 5
    store.flush("memory")
    assert client.exists(keys_of(pages)).count == 5
    assert tiers(client, pages[:2]) == ["backend"] * 2
    assert tiers(client, pages) == ["memory"] * 2 + ["backend"] * 3


@pytest.mark.parametrize("size", [1, 4096, (1 << 20) + 1, (16 << 20) + 64])
def test_page_sizes(client, pages, size):
    assert put(client, pages[:1], size) == 1
    assert tiers(client, pages, size) == ["memory"]


def test_a_read_cut_half_way_gives_its_whole_pages(store, pages, monkeypatch):
    client, size = store.client(attach_arena=False), 2 * FRAME_BYTES
    put(client, pages[:3], size)
    assert len(tiers(client, pages, size)) == 3
    batch_get = client._connection.stub.BatchGet

    def cut(request, **options):
        frames = batch_get(request, **options)
        yield from islice(frames, 3)
        frames.cancel()
        yield from frames

    monkeypatch.setattr(client._connection.stub, "BatchGet", cut)
    assert len(tiers(client, pages, size)) == 1


def test_only_committed_pages_are_visible(store, client, pages):
    with client.write(pages, PAGE) as lease:
        for entry, buffer in zip(pages, lease.buffers, strict=True):
            buffer[:] = content(entry.key)
        assert client.exists(keys_of(pages)).count == 0
        assert lease.commit(2) == 2
        assert lease.commit(3) == 3
    assert len(tiers(client, pages)) == 3
    wait_until(lambda: not store.stats().leased_pages, "the leases to end")


def test_the_first_write_wins(client, pages):
    with client.write(pages[:2], PAGE) as late:
        assert put(client, pages[:1]) == 1
        late.buffers[0][:] = b"x" * PAGE
        late.buffers[1][:] = content(pages[1].key)
        assert late.commit(2) == 2
    with client.write(pages[:3], PAGE) as again:
        assert [buffer is None for buffer in again.buffers] == [True, True, False]
        assert again.commit(2) == 2
    assert len(tiers(client, pages)) == 2


def test_a_damaged_page_is_dropped_only_by_its_own_header(store, client, pages):
    assert put(client, pages, durable=True) == 8
    damaged = store.stats().damaged_pages
    client.drop(pages[3].key, b"another page's header", keys_of(pages[4:]))
    assert client.exists(keys_of(pages)).count == 8
    client.drop(pages[6].key, content(pages[6].key)[:16], keys_of(pages[7:]))
    assert client.exists(keys_of(pages)).count == 6
    assert client.exists(keys_of(pages[7:])).count == 0
    store.flush("memory")
    client.drop(pages[3].key, content(pages[3].key)[:16], [])
    assert client.exists(keys_of(pages)).count == 3
    assert store.stats().damaged_pages == damaged + 2


def test_a_copy_from_the_backend_is_wanted_again_until_it_has_been_read(store, client, pages):
    put(client, pages, durable=True)
    store.flush("memory")
    assert store.stub.PinPages(pb.PinPagesRequest(keys=keys_of(pages), page_bytes=PAGE, seconds=1000)).count == 8
    store.stub.PinPages(pb.PinPagesRequest(keys=keys_of(pages)))
    assert len(tiers(client, pages[:3])) == 3
    with client.write(pages, PAGE) as lease:
        assert [buffer is not None for buffer in lease.buffers] == [False] * 3 + [True] * 5


def test_a_page_of_another_size_survives_a_read_and_gives_way_to_a_write(store, client, pages):
    assert put(client, pages[:1], PAGE + 1, durable=True) == 1
    assert tiers(client, pages) == []
    assert tiers(client, pages, PAGE + 1) == ["memory"]
    assert put(client, pages, durable=True) == 8
    store.flush("memory")
    assert tiers(client, pages) == ["backend"] * 8


def test_a_leased_page_survives_eviction_and_flushing(store, client, pages):
    put(client, pages)
    with client.read(keys_of(pages), PAGE) as held:
        store.flush("memory")
        for index in range(12):
            assert put(client, chain(f"{pages[0].key}{index}", 1), 4 << 20) == 1
        assert [bytes(page.data) for page in held] == [content(entry.key) for entry in pages]


def test_threads_share_a_client(client, pages):
    def round_trip(index):
        entries = chain(f"{pages[0].key}{index % 10}", 6)
        return put(client, entries), len(tiers(client, entries))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(round_trip, range(30))) == {(6, 6)}


@needs_arena
def test_another_client_reaches_leased_slots_by_offset(store, pages):
    leader, rank = store.client(), store.client()
    with leader.write(pages[:1], PAGE) as lease, rank.arena(lease.epoch) as arena:
        assert lease.offsets[0] % 4096 == 0
        arena[lease.offsets[0] : lease.offsets[0] + PAGE] = content(pages[0].key)
        lease.commit(1)
    with leader.read(keys_of(pages), PAGE) as (page,), rank.arena(page.epoch) as arena:
        assert arena[page.offset : page.offset + PAGE] == content(pages[0].key)
    with rank.arena(lease.epoch ^ 1) as arena:
        assert arena is None


@needs_arena
def test_a_killed_writer_leaks_nothing(store):
    script = f"""
from tests.support.store import *
client = StoreClient({store.address!r}, Dialer())
client.start(60)
with client.write(chain("killed", 100), 1 << 20) as lease:
    print(len(lease.buffers), flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert int(worker.stdout.readline()) == 8  # a quarter of the arena
        wait_until(lambda: store.stats().leased_pages == 8, "only the writer's slots to be leased")
        worker.kill()
    wait_until(lambda: not store.stats().leased_pages, "the slots to be freed")


def test_without_a_store_calls_return_nothing(pages):
    client = StoreClient(f"127.0.0.1:{free_port()}", Dialer())
    client.start(0.05)
    assert (client.available, client.info) == (False, None)
    assert (client.exists(keys_of(pages)).count, put(client, pages), tiers(client, pages)) == (0, 0, [])
    client.close()
    assert put(client, pages) == 0


def test_a_frozen_store_costs_one_wait_and_leaks_no_lease(store, client, pages):
    store.freeze()
    try:
        assert put(client, pages) == 0
        assert not client.available
        started = time.monotonic()
        assert [tiers(client, pages) for _ in range(20)] == [[]] * 20
        assert time.monotonic() - started < 10  # waiting each time would take over 40 s
    finally:
        store.thaw()
    wait_until(lambda: client.available, "the breaker to close")
    assert put(client, pages) == 8
    wait_until(lambda: not store.stats().leased_pages, "the lease that was granted too late to be released")


@needs_arena
def test_clients_outlive_the_store_and_unmap_only_after_their_copies(tmp_path, pages):
    events, may_pin = [], threading.Event()

    def on_map(arena):
        assert may_pin.wait(60)
        events.append(("pin", len(arena)))
        return lambda: events.append("unpin")

    may_pin.set()
    with running_store(tmp_path, "--socket-dir", tmp_path / "s") as store:
        client = store.client(on_map=on_map)
        before = client.info
        assert put(client, pages[:4], durable=True) == 4
        may_pin.clear()
        with client.write(pages[4:], PAGE) as lease:
            store.kill()
            store.start().wait_ready()
            wait_until(lambda: client.info and client.info.store_id != before.store_id, "the new store")
            lease.buffers[0][:] = b"x" * PAGE
            assert lease.commit(1) == 0
            assert events == [("pin", 32 << 20)]
        wait_until(lambda: "unpin" in events, "the old arena to go")
        assert tiers(client, pages) == ["backend"] * 4  # in frames, while the new arena is being pinned
        may_pin.set()
        wait_until(lambda: client.epoch is not None, "the new arena")
        assert (put(client, pages), client.info.backend_id) == (8, before.backend_id)
        (socket,) = (tmp_path / "s").iterdir()  # the killed store's is gone
        assert os.stat(socket).st_mode & 0o777 == 0o600
        assert store.stop() == 0
        assert not socket.exists()
        wait_until(lambda: events.count("unpin") == 2, "the arena of a store that has gone to be unmapped")
