"""Sound stores pulling from each other."""

import asyncio
import random
import threading
from functools import partial

import pytest

from kvrelay.services.cache_store import page_source
from kvrelay.services.cache_store.arena import slot_bytes
from kvrelay.services.cache_store.page_source import ReadHints
from kvrelay.services.cache_store.peers import wire
from kvrelay.services.cache_store.store import Store
from kvrelay.services.cache_store.tenant_flush import flush_tenants_memory
from kvrelay.shared.cache.keys import tenant_marker
from kvrelay.shared.store_client.client import PageEntry
from tests.support.peers import FakePeer, until
from tests.support.store import PAGE, chain, keys_of


@pytest.mark.parametrize(("size", "length"), [(1, 3), (PAGE, 300), (700_001, 9), (wire.MAX_GET_BYTES + 5, 1)])
@pytest.mark.parametrize("sockets", [1, 8])
async def test_pages_of_any_size_arrive_whole_with_their_parents(start_host, size, length, sockets):
    room, entries = length * slot_bytes(size), chain("a", length)
    source, puller = await start_host(room=room), await start_host(room=room, peer_sockets=sockets)
    source.put(entries, size)
    assert (await puller.count(entries), await puller.pull(entries, size=size)) == (0, 0)
    assert await puller.count(entries, source) == puller.store.counts.peer_hits == length
    assert await puller.pull(entries, source, size=size + 1) == 0
    assert await puller.pull(entries, source, size=size) == length
    assert [puller.store.memory.pages.get(key).follows for key, _ in entries] == [parent for _, parent in entries]
    await source.settle()
    await puller.settle()
    assert puller.moved_bytes("read") == length * size
    await until(lambda: source.moved_bytes("write") == length * size, "the source to count what it sent")
    assert puller.directory.rates()[source.address] > 0


async def test_a_chain_is_put_together_from_the_arena_several_peers_and_the_backend(start_host):
    puller, first, second = await start_host(has_backend=True), await start_host(), await start_host()
    entries = chain("a", 12)
    puller.put(entries[6:8])
    await puller.store.flush_memory()
    puller.put(entries[:2])
    second.put(entries[2:4] + entries[8:])
    first.put(entries[4:6])
    assert await puller.count(entries, second) == 4
    assert await puller.count(entries, first, puller, second) == await puller.pull(entries, first, second) == 12
    assert puller.moved_bytes("read") == 8 * PAGE


async def test_the_last_snapshot_is_found_wherever_it_is(start_host):
    puller, source = await start_host(), await start_host()
    entries = chain("snapshots", 6)
    puller.put(entries[4:5])
    source.put([entries[2], entries[5]])
    assert await puller.store.find_first(keys_of(entries)) == 4
    assert await puller.store.find_first(keys_of(entries), peers=[source.address]) == 2
    assert await puller.store.find_first(keys_of(entries[3:]), peers=[source.address]) == 1
    assert await puller.store.find_first(keys_of(entries[:2]), peers=[source.address]) is None


async def test_a_read_reaches_the_backend_of_the_first_peer_alone(start_host):
    puller, source, empty = await start_host(), await start_host(has_backend=True), await start_host()
    source.put(entries := chain("a", 5))
    await source.store.flush_memory()
    assert await puller.count(entries, source) == await puller.pull(entries, empty, source) == 0
    assert await puller.pull(entries, source, empty) == 5


async def test_many_readers_of_a_prefix_cause_one_transfer(start_host):
    source, puller = await start_host(), await start_host()
    source.put(entries := chain("a", 40))
    lengths = [40, 10, 25] * 6
    assert await asyncio.gather(*(puller.pull(entries[:length], source) for length in lengths)) == lengths
    await puller.settle()
    assert puller.moved_bytes("read") == 40 * PAGE


async def test_connections_are_reused_and_one_that_the_peer_closed_is_replaced(start_host):
    puller = await start_host(peer_sockets=1)
    with FakePeer() as fake:
        for name in "abc":
            assert await puller.pull(chain(name, 3), fake) == 3
        assert fake.num_accepted == 1

        def send_and_close(connection, request):
            fake.send_sound_pages(connection, request)
            connection.cut()

        fake.on_get = send_and_close
        assert [await puller.pull(chain(name, 3), fake) for name in "de"] == [3, 3]
        assert (fake.num_accepted, puller.store.counts.peer_failures) == (2, 0)


async def test_a_reader_gets_the_first_pages_while_the_rest_and_the_next_batch_travel(start_host):
    size, entries, may_go_on = 300_000, chain("a", 6), threading.Event()
    puller = await start_host(room=64 * slot_bytes(size))

    def send_only_the_first(connection, request):
        if entries[0].key not in request.keys:
            may_go_on.wait(60)
        FakePeer.send_sound_pages(connection, request)

    with FakePeer(send_only_the_first) as fake:
        hints = ReadHints([fake.address], ahead=keys_of(entries[3:]))
        [page], _ = await puller.store.read(keys_of(entries[:3]), size, hints)
        puller.store.memory.release(page)
        assert puller.store.fetcher.num_arriving == 5
        may_go_on.set()
        await puller.settle()
    assert await puller.pull(entries, size=size) == 6


async def test_a_chain_longer_than_the_arena_can_be_read(start_host):
    source, puller = await start_host(), await start_host(room=8 * slot_bytes(PAGE))
    source.put(entries := chain("a", 40))
    for start in range(0, 40, 4):
        assert await puller.pull(entries[start : start + 4], source, ahead=entries[start + 4 : start + 8]) == 4
    await puller.settle()


async def test_a_page_is_passed_on_and_written_only_once_it_is_confirmed(start_host):
    source, middle, last = await start_host(), await start_host(has_backend=True), await start_host()
    entries = chain("a", 4)
    source.put(entries[:3])
    assert await middle.pull(entries[:3], source, confirm=False) == 3
    middle.put(entries[3:])  # Writing this page to the backend would take its ancestors along.
    await middle.store.write_behind.drain(60)
    assert middle.store.breaker.backend.exists(keys_of(entries))[:3] == [False] * 3
    assert await last.count(entries, middle) == await last.pull(entries, middle) == 0

    assert await middle.pull(entries) == 4
    await middle.store.write_behind.drain(60)
    assert middle.store.breaker.backend.exists(keys_of(entries))[:3] == [True] * 3
    assert await last.pull(entries, middle) == 4


async def test_pages_that_arrive_out_of_order_are_still_their_tenants(start_host):
    source, puller, (head, *rest) = await start_host(), await start_host(), chain("a", 3)
    source.put(entries := [PageEntry(head.key, tenant_marker("acme")), *rest])
    assert await puller.pull(rest, source, confirm=False) == 2
    assert await puller.pull(entries, source) == 3
    assert {page.marker for page in puller.store.memory.pages} == {tenant_marker("acme")}


async def test_a_damaged_page_is_dropped_at_its_source_too_and_spares_the_backend(start_host):
    source, puller = await start_host(), await start_host(has_backend=True)
    source.put(entries := chain("a", 5))
    puller.put(entries[2:])
    await puller.store.flush_memory()
    source.store.memory.view(source.store.memory.pages.get(entries[2].key))[-1] ^= 1
    assert await puller.pull(entries, source) == 2
    assert (puller.holds(entries), puller.store.counts.damaged) == ([True, True, False, False, False], 1)
    await until(lambda: source.holds(entries) == [True, True, False, False, False], "the source to drop its copies")
    assert await puller.pull(entries, source) == 5


async def test_a_pulled_chain_is_the_first_to_leave_its_source_unless_it_is_used_there_again(start_host):
    source, puller = await start_host(room=12 * slot_bytes(PAGE)), await start_host()
    old, moved, revived = chain("old", 4), chain("moved", 4), chain("revived", 4)
    for entries in (old, moved, revived):
        source.put(entries)
    assert await puller.count(old, source) == 4
    assert (await puller.pull(revived, source), await puller.pull(moved[2:], source)) == (4, 2)
    await source.settle()
    assert await source.count(revived) == 4
    source.put(chain("new", 4))
    assert [sum(source.holds(entries)) for entries in (old, moved, revived)] == [4, 0, 4]


async def hit_rate(hosts):
    """Of 48 chats of 4 turns, each turn on any host. A turn ends in a page that the next one does not reuse."""
    rng, turns, histories = random.Random(0), [*range(48)] * 4, {}
    rng.shuffle(turns)
    num_hit = num_asked = 0
    for turn, chat in enumerate(turns):
        history = histories.get(chat) or keys_of(chain("system", 2) + chain(f"document {chat}", 4))
        keys = history + keys_of(chain(turn, 2))
        entries, host = list(map(PageEntry, keys, [None, *keys])), hosts[rng.randrange(4) % len(hosts)]
        num_hit += await host.pull(entries[: await host.count(entries, *hosts)], *hosts)
        num_asked += len(keys)
        await until(lambda: all(each.is_quiet() for each in hosts), "the sources to let go")
        host.put(entries)
        histories[chat] = keys[:-1]
    return num_hit / num_asked


async def test_four_hosts_hit_about_as_often_as_one_arena_four_times_as_large(start_host):
    async def rate(num_hosts, pages):
        return await hit_rate([await start_host(room=pages * slot_bytes(PAGE)) for _ in range(num_hosts)])

    one_small, one_large, four = await rate(1, 96), await rate(1, 4 * 96), await rate(4, 96)
    assert one_small + 0.2 < one_large < four + 0.04


async def test_more_keys_than_one_request_takes_are_looked_up(start_host, monkeypatch):
    monkeypatch.setattr(wire, "MAX_KEYS", 7)
    source, puller = await start_host(), await start_host()
    source.put(entries := chain("a", 20))
    assert await puller.count(chain("a", 30), source) == len(entries)


@pytest.mark.parametrize("flush", [Store.flush_memory, partial(flush_tenants_memory, tenant="acme")])
@pytest.mark.parametrize("held_up_by", ["greet", "on_get"])
async def test_pages_that_are_on_their_way_do_not_outlast_a_flush(start_host, flush, held_up_by):
    puller, entries = await start_host(), chain("a", 3)
    is_held_up, may_go_on = threading.Event(), threading.Event()
    with FakePeer() as fake:
        answer = getattr(fake, held_up_by)

        def answer_late(*arguments):
            is_held_up.set()
            may_go_on.wait(60)
            answer(*arguments)

        setattr(fake, held_up_by, answer_late)
        peers = puller.directory.usable([fake.address])
        starting = puller.store.fetcher.start([], PAGE, peers, ahead=keys_of(entries))
        await until(is_held_up.is_set, "the peer to be asked")
        await flush(puller.store)
        may_go_on.set()
        await starting
        await puller.settle()
        assert not any(puller.holds(entries))
        assert await puller.pull(entries, fake) == 3


async def test_a_reader_that_waits_through_a_flush_still_gets_its_pages(start_host):
    puller, entries, may_go_on = await start_host(), chain("a", 3), threading.Event()

    def send_late(connection, request):
        may_go_on.wait(60)
        FakePeer.send_sound_pages(connection, request)

    with FakePeer(send_late) as fake:
        pulling = asyncio.create_task(puller.pull(entries, fake))
        await until(lambda: puller.store.fetcher.num_arriving, "the transfer to begin")
        await flush_tenants_memory(puller.store, "another")
        may_go_on.set()
        assert await pulling == 3
    await puller.settle()


async def test_a_worker_that_has_a_page_is_made_to_replace_a_copy_that_nobody_confirmed(start_host):
    source, middle, last = await start_host(), await start_host(), await start_host()
    source.put(entries := chain("a", 3))
    assert (await middle.pull(entries[:1], source), await middle.pull(entries[1:], source, confirm=False)) == (1, 2)
    assert (await middle.count(entries), await middle.store.exists(keys_of(entries), check_only=True)) == (3, 1)
    middle.put(entries[1:])
    assert await middle.store.exists(keys_of(entries), check_only=True) == await last.pull(entries, middle) == 3


async def test_a_store_that_may_start_no_more_threads_misses_and_recovers(start_host, monkeypatch):
    source, puller = await start_host(), await start_host()
    source.put(entries := chain("a", 3))
    start_thread = threading.Thread.start

    def refuse_transfer_threads(thread):
        if thread.name.startswith("peer-transfer"):
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    with monkeypatch.context() as patches:
        patches.setattr(page_source, "BUDGET_SECONDS", 30)
        patches.setattr(threading.Thread, "start", refuse_transfer_threads)
        assert await puller.pull(entries, source) == 0
        assert puller.is_quiet()
    await until(lambda: puller.directory.usable([source.address]), "the peer to be tried again")
    assert await puller.pull(entries, source) == 3
    await source.settle()
    await puller.settle()
    await until(lambda: source.moved_bytes("write") == 3 * PAGE, "the source to count one transfer")
