"""Pages of several sizes in one arena: chains, with sliding windows' pages and snapshots as leaves or on their own."""

import random

import pytest

from kvrelay.services.cache_store.arena import ALIGNMENT, Arena, slot_bytes
from kvrelay.services.cache_store.lru import ChainLru, Entry
from kvrelay.services.cache_store.memory_tier import TOLERATED_WASTE, MemoryTier
from kvrelay.services.cache_store.metrics import Counts
from tests.support.store import chain, content, keys_of


def put(memory, key, parent, size):
    page = memory.pages.touch(key)
    if not page and (page := memory.reserve(key, parent, size)):
        memory.view(page)[:] = content(key, size)
        memory.publish(page)
        memory.release(page)
    return page


def conversations(rng, sizes, leaves_have_parents):
    """Yields the key, parent and size of each page that the turns of interleaved conversations use."""
    chains = []
    for _ in range(700):
        if not chains or rng.random() < 0.3:
            chains.append([])
        keys = rng.choice(chains[-15:])
        keys += [rng.randbytes(32) for _ in range(rng.randint(1, 10))]
        for key, parent in zip(keys, [None, *keys], strict=False):
            yield key, parent, sizes[0]
        for kind, size in enumerate(sizes[1:]):
            for key in keys[-3:] if kind == 0 else keys[-1:] * (rng.random() < 0.3):
                yield bytes([kind]) + key[:31], key if leaves_have_parents else None, size


@pytest.mark.parametrize("leaves_have_parents", [True, False])
@pytest.mark.parametrize("blocks", [(3, 11), (11, 2), (3, 11, 61), (1, 5, 100)])
async def test_the_arena_stays_full_and_its_pages_whole(blocks, leaves_have_parents):
    rng, counts = random.Random(sum(blocks)), Counts()
    memory = MemoryTier(Arena(4000 * ALIGNMENT), counts)
    sizes = [count * ALIGNMENT - 64 for count in blocks]
    leased, seen, most_free = [], set(), 0
    for key, parent, size in conversations(rng, sizes, leaves_have_parents):
        seen.add(page := put(memory, key, parent, size))
        assert page
        if counts.memory_evictions:
            most_free = max(most_free, memory.arena.holes.total_size)
        if rng.random() < 0.01:
            leased.append((memory.hold(page), page.offset))
        if len(leased) > 4:
            page, offset = leased.pop(0)
            assert (page.offset, memory.pages.get(page.key)) == (offset, page)
            memory.release(page)
    assert counts.memory_evictions > 500
    assert most_free <= 2 * TOLERATED_WASTE * memory.arena.capacity + 2 * max(sizes)
    assert sum(page.num_moves * page.size for page in seen) <= sum(page.size for page in seen)
    assert all(memory.view(page) == content(page.key, page.size) for page in memory.pages)
    assert all(memory.pages.get(page.parent) for page in memory.pages if page.parent)
    for page, _ in leased:
        memory.release(page)
    await memory.flush()
    assert memory.arena.holes.hole_size(0) == memory.arena.capacity


def test_a_large_page_evicts_the_oldest_pages_and_no_more_wherever_they_lie():
    memory, keys = MemoryTier(Arena(256 * ALIGNMENT), Counts()), keys_of(chain("small", 256))
    for key in keys:
        put(memory, key, None, ALIGNMENT)
    random.Random(0).shuffle(keys)
    for key in keys:
        memory.pages.touch(key)
    for key in keys[-128:]:
        assert memory.pin(memory.pages.get(key), 1000)
    assert put(memory, bytes(32), None, 32 * ALIGNMENT)
    assert [bool(memory.pages.get(key)) for key in keys] == [False] * 40 + [True] * 216
    assert all(memory.view(page) == content(page.key, page.size) for page in memory.pages)


def test_a_page_that_fits_between_no_leased_pages_evicts_nothing():
    memory = MemoryTier(Arena(64 * ALIGNMENT), counts := Counts())
    pages = [put(memory, key, None, ALIGNMENT) for key in keys_of(chain("small", 64))]
    for page in pages[::16]:
        memory.hold(page)
    assert (memory.reserve(bytes(32), None, 16 * ALIGNMENT), counts.memory_evictions) == (None, 0)
    assert memory.reserve(bytes(32), None, 15 * ALIGNMENT)


def test_a_chain_with_leaves_that_is_longer_than_the_arena_keeps_its_head():
    memory, entries = MemoryTier(Arena(32 * slot_bytes(100)), Counts()), chain("long", 200)
    for start in range(0, len(entries), 4):
        batch = entries[start : start + 4]
        for names in (batch, [(b"leaf" + key[4:], key) for key, _ in batch]):
            for page in [memory.reserve(key, parent, 100) for key, parent in names]:
                memory.publish(page)
                memory.release(page)
    assert all(map(memory.pages.get, keys_of(entries[:12])))


def test_leaves_that_come_before_their_chain_cost_no_walk_up_it(monkeypatch):
    lru, entries, looked_up = ChainLru(), chain("long", 2000), []
    for key, _ in entries:
        lru.add(Entry(b"leaf" + key, key, 1))
    monkeypatch.setattr(lru, "get", lambda key: looked_up.append(key) or ChainLru.get(lru, key))
    for key, parent in entries:
        lru.add(Entry(key, parent, 1))
    for key, parent in entries:
        lru.replace(lru.get(key), Entry(key, parent, 2))
    assert len(looked_up) < 10 * len(entries)
    assert lru.total_size == 3 * len(entries)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_parents_writers_name_every_page_can_be_evicted(seed):
    rng, lru, keys = random.Random(seed), ChainLru(), [bytes([index]) for index in range(12)]
    for _ in range(2000):
        entry = Entry(rng.choice(keys), rng.choice(keys), 1)
        if not (old := lru.get(entry.key)):
            lru.add(entry)
        elif rng.random() < 0.5:
            lru.replace(old, entry)
        else:
            lru.remove(old)
        for entry in lru:
            for _ in keys:
                entry = entry and lru.get(entry.parent)
            assert entry is None
    assert len(lru) == len(list(iter(lru.evict, None)))
