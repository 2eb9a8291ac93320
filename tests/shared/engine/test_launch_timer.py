import random
import time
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


@pytest.mark.parametrize(("prompt_seconds", "wait"), [(0.004, 0.005), (0.020, 0.014)])
def test_a_step_with_prompts_lasts_as_long_as_they_or_its_streams_do(prompt_seconds, wait):
    assert timer_after(1, 1.008).launch_at(prompt_seconds) == pytest.approx(1.008 + wait)


@pytest.mark.parametrize("last", [{"was_awaited": False}, {"has_successor": False}, {"only_decoded": False}])
def test_without_a_known_start_and_duration_it_is_planned_at_once(last):
    assert timer_after(1, 1.008, **last).launch_at() == 0


def test_a_step_with_prompts_leaves_the_prediction_as_it_was():
    assert timer_after(1, 1.008, 1.030, only_decoded=False).launch_at() == pytest.approx(1.035)


def run_steps(durations, launch_seconds=0.001):
    """Models the loop over steps of these lengths. Gives how long the device idled before each but the first."""
    timer, now, end, idle = LaunchTimer(), 0.0, durations[0], []
    for duration in durations[1:]:
        launched = max(now, min(timer.launch_at(), end)) + launch_seconds
        timer.step_launched(launch_seconds, only_decodes=True)
        now = max(launched, end)
        timer.step_ended(now, was_awaited=launched < end, has_successor=True, only_decoded=True)
        idle.append(now - end)
        end = now + duration
    return idle


def test_the_device_idles_once_when_steps_become_shorter():
    idle = run_steps([0.030] * 10 + [0.005] * 100)
    assert idle == pytest.approx([0] * 10 + [0.001] + [0] * 98)


@pytest.mark.parametrize("launch_seconds", [0.004, 0.007, 0.015, 0.019])
def test_a_slow_host_keeps_the_device_busy_if_it_launches_faster_than_steps_run(launch_seconds):
    assert run_steps([0.020] * 30, launch_seconds) == [0] * 29


@pytest.mark.parametrize(("only_decodes", "wait"), [(True, 0.005), (False, 0.014)])
def test_only_a_slow_launch_without_prompts_brings_the_next_forward(only_decodes, wait):
    timer = timer_after(1, 1.020)
    timer.step_launched(0.010, only_decodes=only_decodes)
    assert timer.launch_at() == pytest.approx(1.020 + wait)


def test_the_loop_times_its_launches(monkeypatch):
    sim, launches = Simulation(), []
    sim.store.available = False
    forward = sim.device.forward
    sim.device.forward = lambda plan: time.sleep(0.01) or forward(plan)
    monkeypatch.setattr(
        LaunchTimer, "step_launched", lambda _, seconds, only_decodes: launches.append((seconds >= 0.01, only_decodes))
    )
    sim.add(prompt(0, 9), 3)
    sim.settle()
    assert launches == [(True, False), (True, True), (True, True)]


@pytest.mark.parametrize("seed", range(20))
def test_the_device_idles_at_most_once_for_each_change_of_load(seed):
    rng = random.Random(seed)
    loads = [[rng.uniform(0.002, 0.040)] * rng.randint(1, 30) for _ in range(10)]
    idle = run_steps([duration for load in loads for duration in load])
    assert sum(seconds > 0 for seconds in idle) < len(loads)


@pytest.mark.parametrize("interruption", [{"was_awaited": False}, {"has_successor": False}])
def test_steps_from_before_the_device_ran_dry_predict_nothing(interruption):
    timer = timer_after(1, 1.030, 1.060, **interruption)
    timer.step_ended(2, was_awaited=True, has_successor=True, only_decoded=True)
    assert timer.launch_at() == 0
    timer.step_ended(2.008, was_awaited=True, has_successor=True, only_decoded=True)
    assert timer.launch_at() == pytest.approx(2.013)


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

    monkeypatch.setattr(LaunchTimer, "launch_at", lambda *_, **__: float("inf"))
    sim.engine._in_flight.pending.is_done = is_done
    sim.turn()
    assert sim.device.plans[-1].counts == [1, 9]


@pytest.mark.parametrize(("running_tokens", "num_joining"), [(9, 1), (16, 3)])
def test_a_few_requests_gather_during_a_long_step(monkeypatch, running_tokens, num_joining):
    monkeypatch.setattr("kvrelay.shared.engine.loop._LONG_STEP_TOKENS", 16)
    sim = Simulation()
    sim.store.available = False
    sim.add(prompt(9, running_tokens), 20)
    sim.turn()
    arrivals = [prompt(number, 2) for number in range(5)]

    def is_done():
        if arrivals:
            sim.engine.inbox.post(partial(sim.add, arrivals.pop()))
        return not arrivals

    monkeypatch.setattr(LaunchTimer, "launch_at", lambda *_, **__: float("inf"))
    sim.engine._in_flight.pending.is_done = is_done
    sim.turn()
    assert sim.device.plans[-1].counts == [1] + [2] * num_joining


def test_tokens_leave_before_the_next_step_is_sampled():
    sim = Simulation()
    stream, sample, unsent = sim.add([7], 5), sim.device.sample, []

    def note_unsent(step, hidden):
        unsent.append(len(stream.token_ids) - 1 - len(sim.tokens(stream)))
        return sample(step, hidden)

    sim.device.sample = note_unsent
    sim.settle()
    assert unsent == [0] * 5
