"""Whose turn it is at the backend, and what becomes of the slots that it is reading."""

import asyncio
import queue
import threading
import time
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from kvrelay.services.cache_store import write_behind as write_behind_module
from kvrelay.services.cache_store.arena import Arena, slot_bytes
from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.file import FileBackend
from kvrelay.services.cache_store.store import Store
from tests.services.cache_store.test_store import put, read, until
from tests.support.store import PAGE, chain, keys_of

ARENA_PAGES = 64
CALL_PAGES = 4


class Turnstile:
    """Notes each call to the backend's `set`, and holds it until the test lets it pass."""

    def __init__(self, backend):
        self.calls, self._passes, self._real_set = [], threading.Semaphore(0), backend.set
        self._errors = queue.SimpleQueue()
        self._alone = threading.Lock()
        backend.set = self

    def __call__(self, records):
        assert self._alone.acquire(blocking=False), "two writes overlap"
        try:
            self.calls.append([record.key for record in records])
            assert self._passes.acquire(timeout=60)
            if not self._errors.empty():
                raise self._errors.get()
            return self._real_set(records)
        finally:
            self._alone.release()

    def keys(self):
        return [key for call in self.calls for key in call]

    def let_one_pass(self):
        self._passes.release()

    def fail_one(self):
        self._errors.put(OSError("the backend failed"))
        self._passes.release()

    def open(self):
        self._passes.release(1000)


@pytest.fixture
async def store(tmp_path, monkeypatch):
    monkeypatch.setattr(write_behind_module, "CALL_BYTES", CALL_PAGES * PAGE)
    monkeypatch.setattr(write_behind_module, "_SHORT_CALL_BYTES", PAGE)
    monkeypatch.setattr(write_behind_module, "_SHORT_CALLS_SECONDS", 600)
    url, arena = tmp_path.as_uri(), Arena(ARENA_PAGES * slot_bytes(PAGE))
    store = Store(arena, FileBackend(url, 1 << 30), BackendUrl(url), 1 << 30, CollectorRegistry())
    await store.breaker.probe()
    writer = asyncio.create_task(store.write_behind.run())
    yield store
    assert writer.cancel()


@pytest.fixture
def turnstile(store):
    turnstile = Turnstile(store.breaker.backend)
    yield turnstile
    turnstile.open()


async def hand_off(store, entries, seconds=60):
    """Returns its task, once that waits for a turn."""
    put(store, entries)
    pages = [*map(store.memory.pages.get, keys_of(entries))]
    task = asyncio.create_task(store.write_behind.write_now(pages, time.monotonic() + seconds))
    await asyncio.sleep(0)
    return task


async def test_a_hand_off_waits_only_for_the_call_under_way(store, turnstile):
    put(store, backlog := chain("backlog", 12))
    await until(lambda: turnstile.calls)
    task = await hand_off(store, urgent := chain("urgent", 8))
    turnstile.open()
    await task
    await until(lambda: not store.write_behind)
    backlog, urgent = keys_of(backlog), keys_of(urgent)
    # After the hand-off the queue's calls are short, in case another follows. Nothing is written twice.
    assert turnstile.calls == [backlog[:4], urgent[:4], urgent[4:], *([key] for key in backlog[4:])]


async def test_a_hand_off_interrupts_the_restoring_of_a_long_chain(store, turnstile):
    store.write_behind._max_bytes = 0
    put(store, (long := chain("long", 20))[:-1])
    store.write_behind._max_bytes = 1 << 30
    put(store, long[-1:])
    await until(lambda: turnstile.calls)
    task = await hand_off(store, urgent := chain("urgent", 2))
    turnstile.open()
    await task
    await until(lambda: not store.write_behind)
    assert turnstile.keys() == keys_of(long[:4] + urgent + long[4:])


async def test_a_short_hand_off_does_not_wait_for_all_of_a_long_one(store, turnstile):
    long_task = await hand_off(store, long := chain("long", 24))
    await until(lambda: turnstile.calls)
    short_task = await hand_off(store, short := chain("short", 2))
    turnstile.open()
    await asyncio.gather(long_task, short_task)
    written = turnstile.keys()
    assert written.index(short[0].key) <= 3 * CALL_PAGES
    assert [key for key in written if key not in keys_of(short)] == keys_of(long)


async def test_a_hand_off_whose_time_is_up_leaves_its_pages_to_the_queue(store, turnstile):
    put(store, backlog := chain("backlog", 8))
    await until(lambda: turnstile.calls)
    task = await hand_off(store, late := chain("late", 2), seconds=0)
    turnstile.open()
    await task
    await until(lambda: not store.write_behind)
    assert (turnstile.keys(), store.counts.dropped_writes) == (keys_of(backlog + late), 0)


async def test_nothing_follows_a_flush_between_two_calls(store, turnstile):
    task = await hand_off(store, entries := chain("a", 12))
    await until(lambda: turnstile.calls)
    flush = asyncio.create_task(store.flush_backend())
    await asyncio.sleep(0)
    turnstile.open()
    await asyncio.gather(task, flush)
    assert not any(store.breaker.backend.exists(keys_of(entries)))
    assert len(store.write_behind) == 0


async def test_pages_that_are_evicted_while_the_backend_reads_their_slots_arrive_whole(store, turnstile):
    store.memory.arena.copy_out = None  # Nothing may be copied.
    put(store, victims := chain("victims", CALL_PAGES))
    await until(lambda: turnstile.calls)
    for index in range(2 * ARENA_PAGES):
        assert put(store, chain(index, 1)) == 1
    assert not any(map(store.memory.pages.get, keys_of(victims)))
    turnstile.open()
    await store.flush_memory()
    assert await read(store, victims) == CALL_PAGES
    assert put(store, chain("as long as the arena", ARENA_PAGES)) == ARENA_PAGES


async def test_a_call_that_fails_gives_its_slots_back_and_ends_the_hand_off(store, turnstile):
    task = await hand_off(store, entries := chain("a", 12))
    turnstile.let_one_pass()
    await until(lambda: len(turnstile.calls) == 2)
    turnstile.fail_one()
    await task
    assert store.breaker.backend.exists(keys_of(entries)) == [True] * 4 + [False] * 8
    assert not store.memory._held


async def test_a_backend_of_ones_own_may_change_what_it_is_given(store):
    files = store.breaker.backend

    def set_scrambled(records):
        for record in records:
            record.data[:] = bytes(record.data)[::-1]
        return files.set(records)

    store.breaker.backend = SimpleNamespace(exists=files.exists, set=set_scrambled)
    put(store, entries := chain("a", CALL_PAGES))
    await until(lambda: not store.write_behind)
    assert all(files.exists(keys_of(entries)))
    assert await read(store, entries) == CALL_PAGES
