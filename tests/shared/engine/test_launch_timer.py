from functools import partial

import pytest

from kvrelay.shared.engine.launch_timer import LaunchTimer
from tests.support.simulation import Simulation, prompt


def timer_after(*ends, **last):
    """Steps ended at these times. The keywords describe the last."""
    timer, usual = LaunchTimer(), {"was_awaited": True, "has_successor": True, "only_decoded": True}
    for now in ends[:-1]:
        timer.step_ended(now, **usual)
    timer.step_ended(ends[-1], **usual | last)
    return timer


@pytest.mark.parametrize(("step", "wait"), [(0.008, 0.005), (0.020, 0.014), (0.002, -0.001)])
def test_the_next_step_is_planned_shortly_before_this_one_ends(step, wait):
    assert timer_after(1, 1 + step).launch_at() == pytest.approx(1 + step + wait)


def test_a_slow_step_does_not_lengthen_the_prediction():
    assert timer_after(1, 1.008, 1.108).launch_at() == pytest.approx(1.113)


@pytest.mark.parametrize("last", [{"was_awaited": False}, {"has_successor": False}, {"only_decoded": False}])
def test_without_a_known_start_and_duration_it_is_planned_at_once(last):
    assert timer_after(1, 1.008, **last).launch_at() == 0


def test_a_request_that_arrives_during_a_step_joins_the_next(monkeypatch):
    sim = Simulation()
    sim.store.available = False
    stream = sim.add([7], 20)
    sim.run_until(lambda: stream.has_output)
    arrivals = [prompt(0, 9)]

    def is_done():
        if arrivals:
            sim.engine.inbox.post(partial(sim.add, arrivals.pop()))
        return False

    monkeypatch.setattr(LaunchTimer, "launch_at", lambda _: float("inf"))
    sim.engine._in_flight.pending.is_done = is_done
    sim.turn()
    assert sim.device.plans[-1].counts == [1, 9]


def test_tokens_leave_before_the_next_step_is_sampled():
    sim = Simulation()
    stream, sample, unsent = sim.add([7], 5), sim.device.sample, []

    def note_unsent(step, hidden):
        unsent.append(len(stream.token_ids) - 1 - len(sim.tokens(stream)))
        return sample(step, hidden)

    sim.device.sample = note_unsent
    sim.settle()
    assert unsent == [0] * 5
