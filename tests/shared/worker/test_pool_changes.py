import random

import pytest

from kvrelay.shared.cache.keys import KEY_BYTES
from kvrelay.shared.worker.pool_changes import PoolChanges
from tests.support.simulation import PAGE, STATE, Simulation, prompt


def split(keys):
    return {keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)}


@pytest.mark.parametrize("windows", [(0,), (0, 8, 8), (0, STATE), (8,)])
def test_the_changes_add_up_to_the_pools_pages_whatever_becomes_of_them(windows):
    rng, sim = random.Random(0), Simulation(num_slabs=48, windows=windows)
    pool, cache = PoolChanges(sim.engine.cache), sim.engine.cache
    sim.generate(prompt(0, 20), tenant="0")
    changes = pool.snapshot()
    known, num_evicted = split(changes.stored), 0
    assert known >= sim.store.pages.keys()
    for _ in range(60):
        name = rng.randrange(5)
        seq = sim.add(prompt(name, rng.randrange(5, 30)), 2 * PAGE, tenant=str(name % 2))
        if rng.random() < 0.2:  # as after a step that gave NaN
            sim.run_until(lambda seq=seq: seq.has_output)
            cache.forget(seq.allocation)
        sim.settle()
        if rng.random() < 0.2:
            cache.allocator.flush_tenant("0")
            assert {page.tenant for page in cache.tree.coldest()} <= {"1"}
        changes = pool.since(changes.cursor)
        known = known - split(changes.evicted) | split(changes.stored)
        num_evicted += len(changes.evicted)
        assert known == split(pool.snapshot().stored)
        sim.assert_conserved()
    assert num_evicted
