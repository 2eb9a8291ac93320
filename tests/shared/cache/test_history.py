import random

import pytest

from kvrelay.shared.cache.history import KeyHistory
from kvrelay.shared.cache.keys import chain_keys

CAPACITY = 64


@pytest.mark.parametrize("seed", range(5))
def test_it_remembers_what_it_promises_and_nothing_that_it_was_not_told(seed):
    rng, history, added = random.Random(seed), KeyHistory(CAPACITY), []
    for _ in range(200):
        keys = chain_keys(b"root", rng.choices(range(3), k=rng.randrange(CAPACITY // 2)), 1)
        recent = set()
        for chain in reversed(added):
            if len(recent | set(chain)) > CAPACITY:
                break
            recent |= set(chain)
            assert history.depth(chain) == len(chain)
        assert history.depth(keys) <= len(set(keys) & set().union(*added))
        history.add(keys)
        added.append(keys)


def test_it_forgets_all_but_what_stays_in_use():
    history = KeyHistory(CAPACITY)
    cold, hot = (chain_keys(root, range(4), 1) for root in (b"cold", b"hot"))
    history.add(cold)
    for number in range(20):
        history.add(hot)
        history.add(chain_keys(bytes([number]), range(20), 1))
    assert (history.depth(cold), history.depth(hot)) == (0, 4)


def test_of_a_chain_that_is_too_long_it_keeps_the_head():
    history = KeyHistory(CAPACITY)
    for root in (b"a", b"b", b"c"):
        history.add(keys := chain_keys(root, range(10 * CAPACITY), 1))
        assert history.depth(keys) == CAPACITY // 2
