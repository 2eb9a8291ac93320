"""Fair shares under the real step loop. Progress is counted in steps and tokens, never in time."""

from collections import Counter

import pytest

from kvrelay.shared.errors import Code
from kvrelay.shared.offload import writer
from tests.support.simulation import Simulation, expected_output, prompt


def simulation(num_slabs=2000, **options):
    sim = Simulation(num_slabs, **options)
    sim.store.available = False
    return sim


def flood(sim, count=40, length=5, max_tokens=100, **owner):
    return [sim.add(prompt(len(sim.outputs), length), max_tokens, **owner) for _ in range(count)]


def steps_to_finish(sim, seq):
    before = len(sim.device.plans)
    sim.run_until(lambda: seq.ended)
    return len(sim.device.plans) - before


@pytest.mark.parametrize("owner", [{"tenant": "other"}, {"job": 1}], ids=["another tenant", "the same tenant"])
@pytest.mark.parametrize(("num_slabs", "rows"), [(2000, 4), (40, 32)], ids=["rows", "memory"])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_large_request_that_holds_everything_gives_way_to_a_small_one(owner, num_slabs, rows, asynchronous):
    sim = simulation(num_slabs, rows=rows, asynchronous=asynchronous)
    large = flood(sim, count=12, length=20, max_tokens=60)
    sim.run_until(lambda: len(sim.tokens(large[0])) == 12)
    assert steps_to_finish(sim, sim.add(prompt(99, 20), 2, **owner)) < 10
    sim.settle()
    assert all(sim.tokens(seq) == expected_output(seq.request.prompt.token_ids, 60) for seq in large)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_short_prompts_pass_a_long_one_of_their_tenant_which_keeps_half_of_each_step(asynchronous):
    sim = simulation(asynchronous=asynchronous, rows=32)
    long = sim.add(prompt(0, 1600), 2, job=1)
    sim.run_until(lambda: long.num_computed)
    assert steps_to_finish(sim, sim.add(prompt(1, 40), 2, job=2)) < 8
    shorts = [sim.add(prompt(job, 100), 1, job=job) for job in range(3, 33)]
    assert steps_to_finish(sim, long) <= 1600 // 12  # Half of a step is 16 tokens, and it is cut to whole pages.
    assert shorts[5].ended and not shorts[-1].ended
    sim.settle()
    assert sim.tokens(long) == expected_output(prompt(0, 1600), 2)


@pytest.mark.parametrize(("length", "priority"), [(800, 0), (40, 1)], ids=["nearly as long", "less urgent"])
def test_other_prompts_wait_for_a_long_one(length, priority):
    sim = simulation()
    long = sim.add(prompt(0, 1600), 1, job=1)
    sim.run_until(lambda: long.num_computed)
    other = sim.add(prompt(1, length), 1, job=2, priority=priority)
    sim.run_until(lambda: other.started_at)
    assert long.num_scheduled == 1600


def test_a_chats_next_turn_passes_a_long_prompt_however_much_of_it_is_cached():
    sim = simulation()
    sim.add(prompt(1, 600), 1)
    sim.settle()
    long = sim.add(prompt(0, 1600), 1, job=1)
    sim.run_until(lambda: long.num_computed)
    assert steps_to_finish(sim, sim.add(prompt(1, 600) + prompt(2, 8), 1, job=2)) < 5


def test_a_short_prompt_does_not_displace_the_long_one_that_it_would_pass():
    sim = simulation(rows=2)
    sim.add(prompt(1, 5), 200, job=1)
    long = sim.add(prompt(0, 1600), 1, job=1, cacheable=False)
    sim.run_until(lambda: long.num_computed > 100)
    sim.add(prompt(2, 8), 1, job=2)
    sim.run_until(lambda: long.num_scheduled > 1500)
    assert not sim.metric("kvrelay_retractions_total")


def test_another_tenants_short_prompts_get_no_more_than_its_weight_beside_a_long_one():
    sim = simulation(rows=32)
    long = sim.add(prompt(0, 3200), 1, tenant="heavy", weight=9)
    shorts = flood(sim, count=200, length=16, max_tokens=1, tenant="light")
    steps_to_finish(sim, long)
    assert 16 * sum(seq.ended for seq in shorts) == pytest.approx(3200 / 9, rel=0.15)


def test_streams_that_take_all_of_a_steps_tokens_give_way_too():
    sim = simulation(rows=4, batch=4)
    large = flood(sim, count=4, length=1)
    sim.run_until(lambda: sim.tokens(large[3]))
    assert steps_to_finish(sim, sim.add(prompt(99, 1), 2, tenant="other")) < 10


@pytest.mark.parametrize("policy", ["write_through_selective", "write_back"])
def test_no_more_give_way_while_the_pages_of_the_first_are_being_written(policy, monkeypatch):
    monkeypatch.setattr(writer, "_PATIENCE_SECONDS", 60)
    sim = Simulation(90, batch=256, mixed=256, write_policy=policy, prefetch_policy="best_effort")
    large = flood(sim, count=6, length=41, max_tokens=40)
    sim.store.writes.clear()
    sim.run_until(lambda: sim.tokens(large[5]))
    small = sim.add(prompt(99, 41), 2, tenant="other")
    for _ in range(8):
        sim.turn()
    assert sim.metric("kvrelay_retractions_total") == 1
    sim.store.writes.set()
    sim.settle()
    assert sim.tokens(small) == expected_output(prompt(99, 41), 2)


def test_requests_of_one_sequence_each_keep_their_order_and_displace_nobody():
    sim = simulation(rows=2)
    seqs = [sim.add(prompt(job, 5), 20, job=job, priority=-1 if job == 4 else 0) for job in range(2)]
    sim.run_until(lambda: sim.tokens(seqs[1]))
    seqs += [sim.add(prompt(job, 5), 20, job=job, priority=-1 if job == 4 else 0) for job in range(2, 6)]
    sim.settle()
    assert sorted(seqs, key=lambda seq: seq.started_at) == [seqs[job] for job in (0, 1, 4, 2, 3, 5)]
    assert not sim.metric("kvrelay_retractions_total")


def test_a_less_urgent_request_displaces_none_of_its_own_tenant():
    sim = simulation(rows=4)
    large = flood(sim, count=4, max_tokens=30)
    sim.run_until(lambda: sim.tokens(large[3]))
    assert steps_to_finish(sim, sim.add(prompt(99, 5), 2, job=1, priority=1)) > 25


def test_priority_does_not_reach_across_tenants():
    sim = simulation(rows=4)
    urgent = flood(sim, priority=-100)
    sim.run_until(lambda: sim.tokens(urgent[0]))
    assert steps_to_finish(sim, sim.add(prompt(99, 5), 2, tenant="other", priority=100)) < 10


@pytest.mark.parametrize("weight", [1, 3])
@pytest.mark.parametrize(("length", "max_tokens"), [(5, 20), (100, 2)], ids=["alike", "long prompts"])
def test_backlogged_tenants_get_tokens_in_proportion_to_their_weights(weight, length, max_tokens):
    sim = simulation(rows=8, batch=32)
    flood(sim, 400, 5, 20, tenant="a", weight=weight)
    flood(sim, 400, length, max_tokens, tenant="b")
    served, plan = Counter(), sim.engine.scheduler.plan

    def counting_plan():
        if step := plan():
            for seq, count in zip(step.seqs, step.plan.counts, strict=True):
                served[seq.request.owner.tenant] += count
        return step

    sim.engine.scheduler.plan = counting_plan
    sim.run_until(lambda: served.total() > 6000)
    assert served["a"] / served["b"] == pytest.approx(weight, rel=0.2)
    assert sim.metric("kvrelay_retractions_total") < 30


def test_another_tenants_long_prompt_does_not_hold_up_a_short_one():
    sim = simulation(batch=16)
    sim.add(prompt(0, 1000))
    sim.turn()
    assert steps_to_finish(sim, sim.add(prompt(1, 5), 2, tenant="other")) < 8


@pytest.mark.parametrize("owner", [{"tenant": "other"}, {"job": 1}])
def test_a_request_that_fills_the_queue_shuts_out_only_itself(owner):
    sim = simulation(max_waiting_requests=10)
    large, others = flood(sim, 11, max_tokens=1), flood(sim, 6, max_tokens=1, **owner)
    sim.settle()
    refused = [seq for seq in large + others if sim.outputs[seq][0].error]
    assert refused == [large[10], others[5]]
    assert sim.outputs[large[10]][0].error.code == Code.RESOURCE_EXHAUSTED


def test_no_account_outlives_its_sequences():
    sim = simulation(rows=2)
    for tenant in "abc":
        sim.engine.remove(flood(sim, 3, max_tokens=3, tenant=tenant)[1])
    sim.settle()
    assert not sim.engine.scheduler._shares.tenants and not sim.engine.scheduler._shares.job_of


@pytest.mark.parametrize("owner", [{"tenant": "other"}, {"job": 1}])
def test_a_prompt_that_needs_most_of_the_pool_pushes_out_no_stream(owner):
    sim = simulation(100, rows=16)
    streams = flood(sim, count=8, length=20, max_tokens=20)
    sim.run_until(lambda: sim.tokens(streams[-1]))
    huge = sim.add(prompt(99, 360), 2, **owner)
    sim.settle()
    assert sim.finished[-1] is huge and not sim.metric("kvrelay_retractions_total")


def test_a_request_of_a_few_choices_keeps_them_under_a_backlog():
    sim = simulation(rows=32)
    choices = flood(sim, count=4, max_tokens=60)
    sim.run_until(lambda: sim.tokens(choices[-1]))
    for job in range(1, 100):
        flood(sim, count=1, max_tokens=20, job=job)
    sim.settle()
    assert not sim.metric("kvrelay_retractions_total")
