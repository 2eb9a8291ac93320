import dataclasses

import pytest

from kvrelay.shared.cache.keys import KEY_BYTES
from kvrelay.shared.worker.page_uses import PageUses
from kvrelay.v1.worker_pb2 import ReadPageUsesRequest
from tests.support.simulation import PAGE, STATE, Simulation, prompt

DOCUMENT = prompt(0, 10 * PAGE + 1)


def reporting(**settings):
    """A simulation, and a function that returns its uses."""
    sim = Simulation(**settings)
    hook = PageUses(sim.engine.cache)
    sim.engine.hooks.append(hook)
    return sim, lambda: list(hook.read(ReadPageUsesRequest()).uses)


def test_a_use_has_the_output_too_but_only_the_prompt_is_looked_up():
    sim, uses = reporting()
    seq = sim.generate(DOCUMENT, 2 * PAGE)
    (use,) = uses()
    assert (use.keys, use.prompt_tokens, use.num_reusable) == (b"".join(seq.keys[:12]), len(DOCUMENT), 10)


def test_a_preempted_prompt_counts_once():
    sim, uses = reporting(num_slabs=24)
    for name in range(3):
        sim.add(prompt(name, 9), 60)
    sim.settle()
    assert len(uses()) > 3
    assert sum(use.prompt_tokens for use in uses()) == 27


def test_a_hand_off_is_not_reported_and_an_uncacheable_prompt_cannot_hit():
    sim, uses = reporting()
    sim.add(DOCUMENT[:-1], handoff=True)
    sim.generate(DOCUMENT, cacheable=False)
    assert [(use.prompt_tokens, use.num_reusable, use.keys) for use in uses()] == [(len(DOCUMENT), 0, b"")]


def test_a_stream_that_has_failed_over_is_not_counted_again():
    sim, uses = reporting()
    add = sim.engine.add

    def add_as_resumed(seq):
        seq.request = dataclasses.replace(seq.request, output_token_ids=[0])
        add(seq)

    sim.engine.add = add_as_resumed
    sim.generate(DOCUMENT)
    assert [(use.prompt_tokens, len(use.keys) // KEY_BYTES) for use in uses()] == [(0, 10)]


@pytest.mark.parametrize("windows", [(0, 8, 8), (0, STATE), (8,)])
def test_a_use_takes_the_room_that_the_store_gives_it(windows):
    sim, uses = reporting(windows=windows)
    sim.generate(DOCUMENT, 6)
    (use,) = uses()
    reported_bytes = sum(len(part.keys) // KEY_BYTES * part.page_bytes for part in (use, *use.leaves))
    assert use.leaves[0].keys
    assert reported_bytes == sum(map(len, sim.store.pages.values()))
