import random

import pytest

from kvrelay.services.cache_store.lru import ChainLru, Entry


def lru_of(*pairs):
    lru = ChainLru()
    for key, parent in pairs:
        lru.add(Entry(key, parent, 1))
    return lru


def evict_all(lru):
    return b"".join(entry.key for entry in iter(lru.evict, None))


def test_tails_go_before_heads_and_old_chains_before_new():
    lru = lru_of((b"a", None), (b"b", b"a"), (b"c", b"b"), (b"x", None), (b"y", b"x"))
    assert evict_all(lru) == b"cbayx"
    assert (len(lru), lru.total_size) == (0, 0)


def test_a_head_that_was_used_outlives_newer_chains():
    lru = lru_of((b"a", None), (b"b", b"a"), (b"x", None))
    lru.touch(b"a")
    assert evict_all(lru) == b"bxa"


def test_a_hold_spares_the_ancestors_too():
    lru = lru_of((b"a", None), (b"b", b"a"), (b"c", b"b"), (b"x", None))
    lru.hold(held := lru.get(b"b"))
    assert evict_all(lru) == b"cx"
    lru.release(held)
    assert evict_all(lru) == b"ba"


def test_a_parent_may_come_after_its_child():
    lru = lru_of((b"b", b"a"), (b"a", None))
    lru.touch(b"b")
    assert evict_all(lru) == b"ba"


def test_pages_that_claim_to_be_their_own_ancestors_can_be_evicted():
    assert sorted(evict_all(lru_of((b"a", b"b"), (b"b", b"c"), (b"c", b"a"), (b"s", b"s")))) == sorted(b"abcs")


@pytest.mark.parametrize("seed", range(5))
def test_the_victim_is_a_free_leaf_and_without_holds_the_least_recently_used(seed):
    rng, lru, used_at, held = random.Random(seed), ChainLru(), {}, []
    for now in range(1500):
        entries = list(lru)
        leaves = {entry.key for entry in entries if not entry.holds} - {entry.parent for entry in entries}
        action = rng.choice(["add", "add", "touch", "evict", "evict"] + ["hold", "release"] * (seed % 2))
        if action == "add" or not entries:
            lru.add(Entry(key := str(now).encode(), rng.choice([None, *(entry.key for entry in entries)]), 1))
            used_at[key] = now
        elif action == "touch":
            used_at[lru.touch(rng.choice(entries).key).key] = now
        elif action == "hold":
            held.append(rng.choice(entries))
            lru.hold(held[-1])
        elif action == "release" and held:
            lru.release(held.pop(rng.randrange(len(held))))
        elif victim := lru.evict():
            assert victim.key in leaves
            assert seed % 2 or victim.key == min(leaves, key=used_at.get)
        else:
            assert not leaves


def test_a_demoted_entry_and_its_ancestors_go_first_unless_held_or_used_again():
    lru = lru_of((b"x", None), (b"a", None), (b"b", b"a"), (b"c", b"b"), (b"d", b"c"), (b"e", b"d"))
    lru.demote(lru.get(b"d"))
    lru.hold(lru.get(b"c"))
    lru.touch(b"a")
    assert evict_all(lru) == b"dbxea"


def test_demotion_stops_at_a_prefix_that_many_share():
    lru = lru_of((b"x", None), (b"a", None), (b"b", b"a"), *((bytes([digit]), b"b") for digit in b"12345"))
    lru.demote(lru.get(b"3"))
    assert evict_all(lru) == b"3x1245ba"
