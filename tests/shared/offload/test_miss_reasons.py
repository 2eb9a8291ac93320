"""One worker's reasons, under the real step loop and over a simulated store. tests/system has those of a fleet."""

import pytest

from tests.support.simulation import PAGE, STATE, Simulation, prompt

DOCUMENT = prompt(0, 10 * PAGE + 1)
LAYOUTS = {"full": (0,), "window": (0, 2 * PAGE), "state": (0, STATE)}


def outcome(sim, seq):
    first = sim.outputs[seq][0]
    return first.sources.cached // PAGE, first.miss_reason


def served(sim, tokens, **options):
    return outcome(sim, sim.generate(tokens, **options))


def reader_of_stored_document(windows=(0,), **settings):
    writer = Simulation(200, windows=windows)
    writer.generate(DOCUMENT)
    return Simulation(200, writer.store, windows=windows, **settings)


@pytest.mark.parametrize("windows", LAYOUTS.values(), ids=LAYOUTS)
def test_a_prompt_is_new_then_hits_and_is_evicted_only_once_no_tier_has_it(windows):
    sim = Simulation(200, windows=windows)
    assert [served(sim, DOCUMENT) for _ in range(2)] == [(0, "new"), (10, None)]
    sim.allocator.flush()
    assert served(sim, DOCUMENT) == (10, None)
    sim.allocator.flush()
    sim.store.pages.clear()
    assert served(sim, DOCUMENT) == (0, "evicted")
    assert served(sim, DOCUMENT + prompt(1, 20)) == (10, "new")


def test_eviction_for_room_is_told_from_a_branch():
    sim = Simulation(16)
    sim.store.available = sim.store.is_wanted = False
    sim.generate(DOCUMENT)
    sim.generate(prompt(1, 10 * PAGE))
    assert served(sim, DOCUMENT) == (6, "evicted")
    assert served(sim, DOCUMENT[: 6 * PAGE] + prompt(2, 9)) == (6, "new")


@pytest.mark.parametrize(
    ("is_available", "threshold", "expected"),
    [(True, 10, (10, None)), (True, 11, (0, "too_slow")), (False, 10, (0, "too_slow"))],
)
def test_a_page_is_not_called_evicted_unless_the_store_was_asked(is_available, threshold, expected):
    sim = Simulation(200, prefetch_threshold=threshold)
    sim.generate(DOCUMENT)
    sim.allocator.flush()
    sim.store.available = is_available
    assert served(sim, DOCUMENT) == expected
    assert served(sim, prompt(1, 10 * PAGE + 1)) == (0, "new")


def test_nothing_is_missed_if_nothing_could_hit():
    sim = Simulation()
    assert served(sim, prompt(0, PAGE)) == served(sim, DOCUMENT, cacheable=False) == (0, None)


@pytest.mark.parametrize(
    ("fault", "expected"), [(None, (10, None)), ("damaged", (4, "damaged")), ("lost", (4, "evicted"))]
)
def test_a_page_that_was_found_and_could_not_be_pulled(fault, expected):
    sim = reader_of_stored_document()
    sim.store.reads.clear()
    seq = sim.add(DOCUMENT)
    sim.run_until(lambda: sim.store.num_reads)
    if fault == "lost":
        del sim.store.pages[seq.keys[4]]
    elif fault == "damaged":
        sim.store.pages[seq.keys[4]][256] ^= 1
    sim.store.reads.set()
    sim.settle()
    assert outcome(sim, seq) == expected


@pytest.mark.parametrize("name", ["window", "state"])
def test_a_damaged_window_or_snapshot_is_damage_and_not_missing_state(name):
    sim = reader_of_stored_document(LAYOUTS[name])
    seq = sim.add(DOCUMENT)
    sim.store.pages[sim.layout.leaf_groups[0].stored_key(seq.keys[9])][256] ^= 1
    sim.settle()
    num_pages, reason = outcome(sim, seq)
    assert num_pages < 10 and reason == "damaged"


def test_a_pull_that_outlasts_the_wait_is_too_slow():
    sim = reader_of_stored_document(prefetch_policy="timeout", prefetch_timeout=0.05)
    sim.store.reads.clear()
    seq = sim.add(DOCUMENT)
    sim.run_until(lambda: seq.ended)
    sim.store.reads.set()
    sim.settle()
    assert outcome(sim, seq) == (0, "too_slow")


def test_a_branch_lacks_state_at_its_second_use_and_hits_at_its_third():
    sim, system = Simulation(400, windows=LAYOUTS["state"]), prompt(0, 5 * PAGE)
    outcomes = [served(sim, system + prompt(question, 10 * PAGE)) for question in (1, 2, 3)]
    assert outcomes == [(0, "new"), (0, "state"), (5, "new")]
