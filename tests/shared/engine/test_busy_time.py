from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from kvrelay.shared.engine.busy_time import BusyTime
from kvrelay.shared.engine.scheduling.scheduler import Step
from tests.support.simulation import Simulation, prompt

PROMPT_TOKENS = 1000


def step(streams=0, prompt_tokens=0, drafts=0):
    made = Step()
    made.plan.num_decodes = streams
    spans = [(PROMPT_TOKENS, 1)] * streams + [(0, prompt_tokens)] * bool(prompt_tokens)
    for row, (start, count) in enumerate(spans + [(PROMPT_TOKENS, 1 + drafts)] * bool(drafts)):
        made.plan.add_span(row, start, [0] * count, 1)
        made.seqs.append(SimpleNamespace(num_prompt_tokens=PROMPT_TOKENS))
    return made


def busy(registry):
    return [registry.get_sample_value("kvrelay_busy_seconds_total", {"phase": name}) for name in ("prefill", "decode")]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(step(prompt_tokens=500), 3)], [3, 0]),
        ([(step(streams=4, drafts=5), 3)], [0, 3]),
        ([(step(streams=10, prompt_tokens=90), 10)], [9, 1]),
        ([(step(streams=10), 4), (step(streams=10, prompt_tokens=90), 10)], [6, 4 + 4]),
        ([(step(streams=1), 3), (step(streams=200), 9), (step(streams=10, prompt_tokens=90), 10)], [7, 12 + 3]),
        ([(step(streams=10), 4), (step(streams=10, prompt_tokens=2), 3)], [0, 4 + 3]),
    ],
    ids=["prompt", "drafts", "by tokens at first", "streams as if alone", "a smaller batch stands in", "a quick step"],
)
def test_a_steps_time_is_split(steps, expected):
    busy_time = BusyTime(registry := CollectorRegistry())
    for each, seconds in steps:
        busy_time.observe(each, seconds)
    assert busy(registry) == pytest.approx(expected)


def test_a_hand_off_is_all_prefill_and_a_stream_adds_decode():
    sim = Simulation()
    sim.add(prompt(0, 40), handoff=True)
    sim.settle()
    assert [seconds > 0 for seconds in busy(sim.registry)] == [True, False]
    sim.generate(prompt(1, 8), 5)
    assert busy(sim.registry)[1] > 0
