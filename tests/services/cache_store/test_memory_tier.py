"""The arena, its allocator and its leases, without a server."""

import errno
import gc
import os
import random
import sys
import time

import pytest

from kvrelay.services.cache_store import arena as arena_module
from kvrelay.services.cache_store import leases
from kvrelay.services.cache_store.arena import Arena, open_arena, slot_bytes
from kvrelay.services.cache_store.extents import FreeExtents
from kvrelay.services.cache_store.memory_tier import MemoryTier
from kvrelay.services.cache_store.metrics import Counts
from kvrelay.shared.errors import RequestError
from kvrelay.shared.runtime.memory import HostMemory
from kvrelay.shared.store_client.arena_map import HAS_MEMFD, ArenaMap
from tests.support.store import PAGE, chain, keys_of

MIB = 1 << 20
needs_memfd = pytest.mark.skipif(not HAS_MEMFD, reason="needs memfd")


def tier(num_pages):
    return MemoryTier(Arena(num_pages * slot_bytes(PAGE)), Counts())


def add(memory, entries, size=PAGE):
    pages = [memory.reserve(key, parent, size) for key, parent in entries]
    for page in pages:
        memory.publish(page)
        memory.release(page)


def resident(memory, entries):
    return [bool(memory.pages.get(key)) for key in keys_of(entries)]


@pytest.mark.parametrize("seed", range(3))
def test_extents_never_overlap_and_merge_again(seed):
    rng, free, taken = random.Random(seed), FreeExtents(), {}
    free.give(0, 200)
    for _ in range(2000):
        if taken and rng.random() < 0.45:
            free.give(offset := rng.choice(list(taken)), taken.pop(offset))
        elif (offset := free.take(size := rng.randint(1, 12))) is not None:
            assert offset + size <= 200
            assert all(offset + size <= other or other + length <= offset for other, length in taken.items())
            taken[offset] = size
    for offset, size in taken.items():
        free.give(offset, size)
    assert free.take(200) == 0


def test_the_whole_arena_serves_whichever_size_comes():
    memory = MemoryTier(Arena(4 * MIB), Counts())
    for turn, size in enumerate((4096, 300_000, 9000, MIB + 64, 4 * MIB, 4096)):
        fitting = 4 * MIB // slot_bytes(size)
        for index in range(3 * fitting):
            add(memory, chain(f"{turn}-{index}", 1), size)
        assert sum(page.size == size for page in memory.pages) >= 0.9 * fitting
        assert all(page.offset % 4096 == 0 for page in memory.pages)


def test_a_page_larger_than_the_arena_evicts_nothing():
    add(memory := tier(4), entries := chain("a", 4))
    assert memory.reserve(bytes(32), None, MIB) is None
    assert all(resident(memory, entries))


def test_a_chain_longer_than_the_arena_keeps_its_head():
    memory, entries = tier(16), chain("long", 64)
    for start in range(0, 64, 4):
        add(memory, entries[start : start + 4])
    assert resident(memory, entries) == [True] * 12 + [False] * 48 + [True] * 4


async def test_pins_are_capped_and_expire():
    add(memory := tier(8), entries := chain("pinned", 8))
    pinned = [memory.pin(memory.pages.get(key), 1000 if index < 2 else 0) for index, (key, _) in enumerate(entries)]
    assert pinned == [True] * 4 + [False] * 4
    add(memory, chain("b", 4))
    add(memory, chain("c", 4))
    assert sum(resident(memory, entries)) == 4
    memory.expire_pins()
    await memory.flush()
    assert resident(memory, entries) == [True] * 2 + [False] * 6


def test_a_silent_holder_loses_its_reads_but_keeps_its_writes(monkeypatch):
    add(memory := tier(8), entries := chain("read", 2))
    holders = leases.Holders(memory)
    holder = holders.join()
    holder.grant(1, [memory.hold(memory.pages.get(key)) for key in keys_of(entries)], writable=False)
    holder.grant(2, [slot := memory.reserve(bytes(32), None, PAGE)], writable=True)
    holders.expire_reads()
    assert (holders.leased_pages(), holder.writable_pages(PAGE)) == (3, 1)
    monkeypatch.setattr(leases, "READ_LEASE_SECONDS", -1)
    holders.expire_reads()
    add(memory, chain("b", 7))
    assert not any(resident(memory, entries))
    assert slot.offset not in [page.offset for page in memory.pages]
    holders.leave(holder)
    add(memory, chain("c", 8))
    with pytest.raises(RequestError):
        holders.find(memory.arena.epoch, holder.id)


def test_a_stale_heartbeat_releases_no_newer_lease():
    holder = leases.Holders(memory := tier(8)).join()
    for number in (1, 2, 3):
        holder.grant(number, [memory.reserve(bytes([number]) * 32, None, PAGE)], writable=True)
    holder.renew(3, {2})
    assert list(holder.leases) == [2, 3]


def test_the_arena_shrinks_to_the_memory_there_is(monkeypatch, caplog):
    monkeypatch.setattr(arena_module, "host_memory", lambda: HostMemory(64 * MIB, 10 * MIB))
    assert open_arena(1 << 50).capacity == 8 * MIB
    assert "memory is short" in caplog.text


@needs_memfd
def test_no_slot_is_handed_out_that_the_system_did_not_back(monkeypatch):
    def fallocate(fd, offset, size):
        if offset >= 16 * MIB:
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(ArenaMap, "populate", lambda self, start, end: start)
    monkeypatch.setattr(os, "posix_fallocate", fallocate)
    arena = Arena(64 * MIB)
    assert [arena.allocate(8 * MIB) for _ in range(3)] == [0, 8 * MIB, None]
    assert arena.capacity == 16 * MIB


@needs_memfd
async def test_the_default_arena_takes_memory_only_when_needed(monkeypatch):
    monkeypatch.setattr(arena_module, "host_memory", lambda: HostMemory(1024 * MIB, 512 * MIB))
    arena = open_arena(None)
    assert (arena.capacity, os.fstat(arena.fd).st_blocks * 512) == (64 * MIB, 16 * MIB)
    await arena.back_all()
    assert os.fstat(arena.fd).st_blocks * 512 == 64 * MIB
    with pytest.raises(PermissionError):  # a client that could shrink it would give the others SIGBUS
        os.ftruncate(arena.fd, 0)


def test_ten_times_the_pages_cost_no_more_each(monkeypatch, request):
    monkeypatch.setattr(ArenaMap, "populate", lambda self, start, end: end)  # no page is ever written here
    gc.disable()
    request.addfinalizer(gc.enable)

    def cost_per_page(num_pages):
        memory = MemoryTier(Arena(num_pages * 4096), Counts())
        chains = [chain(index, 100) for index in range(num_pages // 100 + 20)]
        for entries in chains[20:]:
            add(memory, entries, 4096)
        num_bytes = sum(map(sys.getsizeof, [*vars(memory.pages).values(), *memory.pages]))
        add(memory, chains[0], 4096)
        started = time.thread_time()
        for entries in chains[1:20]:  # each is looked up, misses, and evicts as much as it adds
            assert not any(map(memory.pages.touch, keys_of(entries)))
            add(memory, entries, 4096)
        assert len(memory.pages) == num_pages
        return num_bytes / num_pages, time.thread_time() - started

    (few_bytes, few_seconds), (many_bytes, many_seconds) = cost_per_page(10_000), cost_per_page(100_000)
    assert many_bytes < 2 * few_bytes
    assert many_seconds < 6 * few_seconds  # a scan would take ten times as long
