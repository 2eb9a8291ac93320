import random

import pytest

from kvrelay.shared.cache.allocator import SlabAllocator


def insert(allocator, keys):
    """Returns the locked end of the chain, or None if it does not fit."""
    tree = allocator.tree
    node = tree.match(keys)
    tree.lock(node)
    if len(keys) - node.depth > allocator.num_available:
        return tree.unlock(node)
    for key in keys[node.depth :]:
        node = tree.extend(node, key, *allocator.allocate(1))
    return node


def chain(text):
    return [text[: end + 1].encode() for end in range(len(text))]


def below(node):
    return [each for child in node.children.values() for each in (child, *below(child))]


@pytest.mark.parametrize("seed", range(20))
def test_pages_are_conserved_and_only_unlocked_leaves_are_evicted(seed):
    rng, allocator, held = random.Random(seed), SlabAllocator(20), []
    tree = allocator.tree
    for _ in range(300):
        if held and rng.random() < 0.55:
            tree.unlock(held.pop(rng.randrange(len(held))), cold=rng.random() < 0.5)
        elif node := insert(allocator, chain("".join(rng.choices("ab", k=rng.randint(1, 8))))):
            held.append(node)
        nodes, order = below(tree.root), list(tree.coldest())
        assert sorted([slab for node in nodes for slab in node.slabs] + allocator._free) == list(range(20))
        assert tree.evictable_slabs == len(order)
        assert set(order) == set(nodes) - {each for node in held for each in node.path()}
        assert all(order.index(child) < order.index(node) for node in order for child in node.children.values())


def test_eviction_takes_the_least_recently_used_tail_first():
    allocator = SlabAllocator(6)
    for text in ("abc", "xyz", "ab"):
        allocator.tree.unlock(insert(allocator, chain(text)))
    allocator.allocate(3)
    assert [allocator.tree.match(chain(text)).depth for text in ("abc", "xyz")] == [2, 1]


def test_a_detached_branch_is_not_matched_and_its_pages_come_back():
    allocator = SlabAllocator(8)
    old = insert(allocator, chain("abc"))
    allocator.tree.detach(old.parent)
    new = insert(allocator, chain("abc"))
    assert new.slabs != old.slabs
    allocator.tree.unlock(old)
    assert allocator.flush() == 2
    assert allocator.tree.match(chain("abc")) is new
