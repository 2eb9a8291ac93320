"""The two tiers together, in one process, over a backend that stalls and fails on demand."""

import asyncio
import threading
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from kvrelay.services.cache_store import breaker as breaker_module
from kvrelay.services.cache_store import write_behind as write_behind_module
from kvrelay.services.cache_store.arena import Arena, slot_bytes
from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.base import Backend
from kvrelay.services.cache_store.backends.file import FileBackend
from kvrelay.services.cache_store.memory_tier import PageState
from kvrelay.services.cache_store.store import Store
from kvrelay.shared.store_client.patience import Patience
from tests.support.store import PAGE, chain, content, keys_of, records

ARENA_PAGES = 16
QUEUE_PAGES = 8


class Gate:
    """Wraps a function so that calls wait while it is shut."""

    def __init__(self, owner, name):
        self.reached, self.open, self._function = threading.Event(), threading.Event(), getattr(owner, name)
        setattr(owner, name, self)

    def __call__(self, *args):
        self.reached.set()
        assert self.open.wait(60)
        return self._function(*args)


@pytest.fixture
async def store(tmp_path, monkeypatch):
    monkeypatch.setattr(breaker_module, "_PROBE_SECONDS", 0.02)
    url, arena = tmp_path.as_uri(), Arena(ARENA_PAGES * slot_bytes(PAGE))
    store = Store(arena, FileBackend(url, 1 << 30), BackendUrl(url), QUEUE_PAGES * PAGE, CollectorRegistry())
    tasks = [asyncio.create_task(chore) for chore in (store.breaker.keep_probing(), store.write_behind.run())]
    await store.breaker.closed.wait()
    yield store
    for task in tasks:
        assert task.cancel()


def put(store, entries, size=PAGE):
    pages = store.reserve(entries, size, len(entries))
    for page in pages:
        if page.state is PageState.RESERVED:
            store.memory.view(page)[:] = content(page.key, size)
    count = store.commit(pages)
    for page in pages:
        store.memory.release(page)
    return count


async def read(store, entries, size=PAGE):
    pages, _ = await store.read(keys_of(entries), size)
    for page in pages:
        assert store.memory.view(page) == content(page.key, size)
        store.memory.release(page)
    return len(pages)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def backed(store, entries):
    await until(lambda: not store.write_behind)
    return store.breaker.backend.exists(keys_of(entries))


async def test_overflow_drops_the_rest_of_a_chain_and_counts_it(store):
    entries, gate = chain("a", 13), Gate(store.breaker.backend, "set")
    assert put(store, entries[:10]) + put(store, entries[10:12]) == 12
    assert (len(store.write_behind), store.counts.dropped_writes) == (8, 4)
    gate.open.set()
    assert await backed(store, entries) == [True] * 8 + [False] * 5
    put(store, entries[12:])  # the chain grows once there is room, and takes its lost pages along
    assert all(await backed(store, entries))


async def test_draining_ends_at_its_deadline_and_otherwise_when_all_is_written(store):
    gate = Gate(store.breaker.backend, "set")
    put(store, entries := chain("a", 4))
    await store.write_behind.drain(0.05)
    assert len(store.write_behind) == 4
    gate.open.set()
    await store.write_behind.drain(60)
    assert all(store.breaker.backend.exists(keys_of(entries)))


async def test_a_slot_reused_during_its_backup_is_neither_spared_nor_written(store):
    victims, gate = chain("victims", 4), Gate(store.memory.arena, "copy_out")
    put(store, victims)
    await until(gate.reached.is_set)
    assert put(store, chain("usurpers", ARENA_PAGES)) == ARENA_PAGES
    gate.open.set()
    assert not any(await backed(store, victims))
    assert store.counts.dropped_writes == 4 + 12


async def test_a_stalled_read_costs_one_wait_and_keeps_its_slots_until_it_ends(store):
    put(store, cold := chain("cold", 4))
    await store.flush_memory()
    put(store, hot := chain("hot", 4))
    gate = Gate(store.breaker.backend, "get")
    assert await read(store, cold) == 0
    await until(lambda: not store.breaker.available)
    assert (await read(store, cold), await read(store, hot), await store.exists(keys_of(cold))) == (0, 4, 0)
    assert put(store, others := chain("others", ARENA_PAGES)) == ARENA_PAGES - 4
    gate.open.set()
    await store.breaker.closed.wait()
    assert (await read(store, others[:12]), await read(store, cold)) == (12, 4)
    assert not any(page.holds for page in store.memory.pages)


async def test_a_failing_backend_is_retried_and_the_queue_waits_for_it(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store.breaker.backend, "status", lambda: 1 / 0)
        await until(lambda: not store.breaker.available)
        assert put(store, entries := chain("a", 4)) == await read(store, entries) == 4
        assert await store.persist(keys_of(entries)) == 0
    assert all(await backed(store, entries))
    assert store.counts.backend_failures > store.counts.dropped_writes == 0


async def test_stuck_probes_are_overtaken_and_take_few_threads(store, monkeypatch):
    breaker, status = store.breaker, store.breaker.backend.status
    releases = []

    def stuck():
        releases.append(release := threading.Event())
        release.wait(60)
        raise OSError("the name was not resolved")

    monkeypatch.setattr(breaker_module, "READ_STALL_SECONDS", 0.02)
    breaker.backend.status = stuck
    try:
        await until(lambda: len(releases) == breaker_module._MAX_PROBES and not breaker.available)
        await breaker.probe()
        assert len(releases) == len(breaker._probes) == breaker_module._MAX_PROBES
        monkeypatch.setattr(breaker_module, "READ_STALL_SECONDS", 30)
        breaker.backend.status = status
        releases[0].set()
        await until(lambda: breaker.available)
        assert len(breaker._probes) >= breaker_module._MAX_PROBES - 1
        put(store, entries := chain("a", 2))
        assert all(await backed(store, entries))
    finally:
        for release in releases:
            release.set()


async def test_a_chain_longer_than_the_arena_streams_through_it(store):
    entries = chain("long", 3 * ARENA_PAGES)
    chunks = [entries[start : start + 4] for start in range(0, len(entries), 4)]
    for chunk in chunks:
        assert put(store, chunk) == await store.persist(keys_of(chunk)) == 4
    await store.flush_memory()
    assert [await read(store, chunk) for chunk in chunks] == [4] * len(chunks)
    assert all(map(store.memory.pages.get, keys_of(entries[:12])))


async def test_a_miss_evicts_nothing(store):
    put(store, chain("a", ARENA_PAGES))
    assert (await read(store, chain("absent", 8)), store.counts.memory_evictions) == (0, 0)


async def test_pages_after_a_damaged_one_are_written_afresh(store, tmp_path):
    put(store, entries := chain("a", 6))
    await store.flush_memory()
    for path in tmp_path.glob("*/*.page"):
        path.write_bytes(b"torn")
    assert await read(store, entries[:2]) == 0
    assert store.counts.damaged == 2
    put(store, entries)
    await store.flush_memory()
    assert (await read(store, entries), store.counts.damaged) == (6, 2)


async def test_a_pin_fetches_from_the_backend(store):
    put(store, entries := chain("a", 4))
    await store.flush_memory()
    assert await store.pin(keys_of(entries), 0, 1000) == 0
    assert await store.pin(keys_of(entries), PAGE, 1000) == 4
    assert (await store.flush_memory(), await store.flush_backend(), await read(store, entries)) == (0, 4, 4)
    await store.pin(keys_of(entries[2:]), PAGE, 0)
    assert (await store.flush_memory(), await read(store, entries)) == (2, 2)


def file_of(store, entry):
    return Path(store.breaker.backend._path(entry[0]))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def spy_on_writes(store):
    """The keys that the backend is given from now on."""
    keys, real_set = [], store.breaker.backend.set
    store.breaker.backend.set = lambda batch: keys.extend(record.key for record in batch) or real_set(batch)
    return keys


@pytest.mark.parametrize("has_parents", [True, False])
@pytest.mark.parametrize("written_by_this_store", [True, False])
async def test_one_recomputation_repairs_all_that_lies_behind_damage(store, written_by_this_store, has_parents):
    entries = [(key, parent if has_parents else None) for key, parent in chain("a", 8)]
    if written_by_this_store:
        put(store, entries)
        await store.flush_memory()
    else:
        store.breaker.backend.set(records(entries))
    first, second = file_of(store, entries[1]), file_of(store, entries[2])
    first_data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(first_data)
    flip_last_byte(file_of(store, entries[5]))
    assert await read(store, entries) == 1
    assert put(store, entries) == await read(store, entries) == 8
    await store.flush_memory()
    assert await read(store, entries) == 8


@pytest.mark.parametrize("step", [1, 8])
async def test_one_recomputation_repairs_all_that_lies_behind_a_gap(store, step):
    put(store, entries := chain("a", 8))
    await store.flush_memory()
    file_of(store, entries[1]).unlink()
    flip_last_byte(file_of(store, entries[5]))
    assert await read(store, entries) == 1
    for start in range(0, 8, step):
        put(store, entries[start : start + step])
        await backed(store, entries)
    await store.flush_memory()
    assert await read(store, entries) == 8


async def test_pages_that_this_store_wrote_or_a_reader_took_are_not_written_again(store):
    written, taken, unknown = chain("written", 2), chain("taken", 2), chain("unknown", 2)
    store.breaker.backend.set(records(taken + unknown))
    put(store, written)
    assert await read(store, taken) == 2
    await store.flush_memory()
    writes = spy_on_writes(store)
    for _ in range(2):
        assert put(store, written + taken + unknown) == 6
        await store.flush_memory()
    assert writes == keys_of(unknown)


async def test_a_pinned_copy_that_nobody_has_read_is_replaced_and_stays_pinned(store):
    store.breaker.backend.set(records(entries := chain("a", 2)))
    flip_last_byte(file_of(store, entries[1]))
    assert await store.pin(keys_of(entries), PAGE, 1000) == put(store, entries) == 2
    assert (await store.flush_memory(), await read(store, entries)) == (0, 2)


class PlainBackend:
    """Has the public interface and nothing more, as another package's backend does."""

    def __init__(self, backend):
        for name in vars(Backend):
            if not name.startswith("_"):
                setattr(self, name, getattr(backend, name))


@pytest.mark.parametrize("is_plain", [False, True])
async def test_a_read_of_another_size_leaves_the_page_but_a_cut_one_is_dropped(store, is_plain):
    entries, other = chain("a", 3), chain("other", 1)
    cut_file = file_of(store, entries[2])
    if is_plain:
        store.breaker.backend = PlainBackend(store.breaker.backend)
    assert (put(store, entries), put(store, other, PAGE + 24)) == (3, 1)
    for _ in ("in the arena", "in the backend"):
        assert [await read(store, entries, size) for size in (PAGE + 24, PAGE - 1, 1 << 30)] == [0, 0, 0]
        assert await store.page_sizes([*keys_of(entries + other), bytes(32)]) == [PAGE] * 3 + [PAGE + 24, 0]
        assert (await read(store, entries), store.counts.damaged) == (3, 0)
        await store.flush_memory()
    cut_file.write_bytes(cut_file.read_bytes()[:-1])
    assert await store.page_sizes(keys_of(entries)) == [PAGE, PAGE, 0]
    assert (await read(store, entries), store.counts.damaged, cut_file.exists()) == (2, 1, False)


async def test_a_read_of_a_size_that_no_page_has_evicts_nothing(store):
    store.breaker.backend.set(records(entries := chain("cold", 4)))
    put(store, chain("hot", ARENA_PAGES))
    assert await read(store, entries, ARENA_PAGES * PAGE) == await store.pin(keys_of(entries), 4 * PAGE, 1000) == 0
    assert store.counts.memory_evictions == 0
    assert await read(store, entries) == 4


async def test_a_later_releases_page_is_a_miss_and_stays_until_it_is_computed_again(store):
    put(store, entries := chain("a", 2))
    await store.flush_memory()
    (path := file_of(store, entries[1])).write_bytes(later := b"kvrelay\x02 and then any layout")
    assert (await read(store, entries), store.counts.damaged, path.read_bytes()) == (1, 0, later)
    put(store, entries)
    await store.flush_memory()
    assert await read(store, entries) == 2


async def test_a_page_that_moves_during_its_backup_is_written_whole(store, monkeypatch):
    monkeypatch.setattr(write_behind_module, "_MAX_KEPT_SHARE", 0)
    real_copy_out, reached, moved = store.memory.arena.copy_out, threading.Event(), threading.Event()

    def copy_out(offset, target):
        if threading.current_thread() is not threading.main_thread():
            reached.set()
            assert moved.wait(60)
        real_copy_out(offset, target)

    store.memory.arena.copy_out = copy_out
    fillers = [store.memory.reserve(key, None, PAGE) for key in keys_of(chain("fillers", ARENA_PAGES))]
    store.memory.release(fillers[1])
    put(store, entries := chain("small", 1))
    await until(reached.is_set)
    for filler in (fillers[0], fillers[2], fillers[9]):
        store.memory.release(filler)
    store.memory.pin(small := store.memory.pages.get(entries[0].key), 1000)
    assert put(store, large := chain("large", 1), 3 * PAGE) == 1
    assert small.num_moves == 1
    store.memory.unpin(small)
    moved.set()
    await store.flush_memory()
    assert (await read(store, large, 3 * PAGE), await read(store, entries)) == (1, 1)


async def test_a_crowd_of_look_ups_does_not_pass_for_a_stalled_backend(store, monkeypatch):
    started, real_start = [], store.breaker._start
    monkeypatch.setattr(store.breaker, "_start", lambda pool, *args: started.append(pool) or real_start(pool, *args))
    gate = Gate(store.breaker.backend, "exists")
    crowd = asyncio.gather(*(store.exists([bytes(32)]) for _ in range(100)))
    await until(gate.reached.is_set)
    assert started.count(store.breaker._pool) == breaker_module._THREADS
    gate.open.set()
    assert await crowd == [0] * 100


async def test_look_ups_answer_from_the_arena_while_the_backend_hangs_and_do_not_pile_up(store, monkeypatch):
    monkeypatch.setattr(breaker_module, "BUDGET_SECONDS", 60)
    put(store, entries := chain("a", 6))
    await store.flush_memory()
    assert await read(store, entries[:2]) == 2
    keys, gate = keys_of(entries), Gate(store.breaker.backend, "exists")
    for seconds in (0.02, *[0.01] * 30):
        assert (await store.exists(keys, patience=(patience := Patience(seconds))), patience.has_run_out) == (2, True)
    assert await store.find_first(keys[::-1], Patience(0.01)) == 4
    assert len(store.breaker._latency._started) <= 1
    assert (await store.exists(keys[:2], patience=(patience := Patience(0))), patience.has_run_out) == (2, False)
    gate.open.set()
    await store.breaker.closed.wait()
    assert (await store.exists(keys, patience=Patience(60)), await store.find_first(keys[::-1], Patience(60))) == (6, 0)


async def test_a_backend_that_was_slow_is_not_waited_for_until_it_is_seen_to_recover(store):
    store.breaker.backend.set(records(entries := chain("a", 2)))
    store.breaker._latency._last_seconds.extend([100, 100])
    assert await store.exists(keys_of(entries), patience=Patience(60)) == 0
    await until(lambda: store.breaker._latency.expected_seconds() < 60)
    assert await store.exists(keys_of(entries), patience=Patience(60)) == 2
