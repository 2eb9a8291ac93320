import os
import random

import pytest

from kvrelay.shared.cache import checkpoints, manager
from kvrelay.shared.engine import loop
from kvrelay.shared.engine.scheduling import scheduler
from kvrelay.shared.engine.scheduling.plan import LAST_SAMPLED
from kvrelay.shared.engine.scheduling.sequence import Wait
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.offload import puller, writer
from kvrelay.shared.request import FinishReason
from tests.support.simulation import (
    EAGER_SHARING,
    PAGE,
    STATE,
    Simulation,
    SlowGrammar,
    expected_output,
    layout_of,
    prompt,
)

# Each layer's window: full attention alone, windows alone, and groups of equal and of unequal sizes.
LAYOUTS = [(0,), (0, 0), (9,), (6, 0), (9, 9, 9, 9, 0, 9, 0), (0, 5, 13)]
# Recurrent layers beside full attention, beside a window, and with all three kinds of group.
LAYOUTS += [(STATE, STATE, STATE, 0), (STATE, 0, 0, STATE, STATE), (STATE, 9), (STATE, 6, 0, STATE)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCHEDULER_SEEDS", 160))))
def test_random_traffic_ends_with_the_right_tokens_and_every_page_back(seed, monkeypatch):
    monkeypatch.setattr(loop, "_LONG_STEP_TOKENS", 8)
    rng, windows = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    monkeypatch.setattr(manager, "_NEAR_TOKENS", rng.choice([0, 8, 1024]))
    monkeypatch.setattr(checkpoints, "_TAIL_TOKENS", rng.choice([2, 16]))
    monkeypatch.setattr(checkpoints, "_INTERVAL_TOKENS", rng.choice([3 * PAGE, 8192]))
    for module in (writer, puller):
        monkeypatch.setattr(module, "_PATIENCE_SECONDS", rng.choice([0, 0.02]))
    monkeypatch.setattr(scheduler, "_MAX_ADMISSION_PAGES", rng.choice([1, 16384, 16384]))
    capacity, batch = rng.choice([6, 12, 40]) * PAGE, rng.choice([1, 5, 16, 64])
    sim = Simulation(
        int(layout_of(windows).slabs_for(capacity // PAGE)) + rng.choice([0, 0, 7]),
        windows=windows,
        asynchronous=rng.random() < 0.7,
        batch=batch,
        mixed=rng.choice([1, 8, 64]),
        rows=rng.choice([1, 3, 12]),
        schedule_policy=rng.choice(["fcfs", "longest_prefix", "priority"]),
        write_policy=rng.choice(["write_through", "write_through_selective", "write_back"]),
        prefetch_policy=rng.choice(["adaptive", "best_effort", "wait_complete", "timeout"]),
        prefetch_fraction=rng.choice([0, 0.3, 1]),
        speculative=rng.choice(["off", "ngram"]),
        sharing=EAGER_SHARING if seed % 3 else None,
    )
    sim.store.lease_pages = rng.choice([None, 1, 2])
    documents = [[rng.randrange(3) for _ in range(capacity)] for _ in range(3)]
    expected, aborted, held, handoffs = {}, set(), [], []
    for _ in range(30):
        tokens = rng.choice(documents)[: rng.randrange(1, capacity * 2 // 3)] + [rng.randrange(3)] * rng.randrange(2)
        max_tokens, stop = rng.randint(1, capacity - len(tokens)), rng.choice([(), (), (0,)])
        if rng.random() < 0.15 and len(tokens) >= PAGE:
            handoffs.append(sim.add(tokens[: len(tokens) // PAGE * PAGE], handoff=True))
        options = {"priority": rng.randrange(3), "cacheable": rng.random() < 0.9, "held": rng.random() < 0.2}
        seq = sim.add(tokens, max_tokens, stop=stop, tenant=rng.choice("aab"), job=rng.randrange(3), **options)
        if rng.random() < 0.2:
            seq.grammar = SlowGrammar(lambda: rng.choice([0, 0, 0, 1, 2, 5]))
        held = [each for each in (*held, seq) if Wait.PREFILL_WORKER in each.waits_for]
        for each in held:  # what a prefill worker reports need not be there
            sim.prefetcher.hint(each, rng.randint(0, len(each.keys)), 0, rng.random() < 0.4)
        expected[seq] = expected_output(tokens, max_tokens, stop)
        for _ in range(rng.choice([0, 0, 1, 6])):
            if not seq.ended:
                sim.turn()
        if rng.random() < 0.25 and not (victim := rng.choice(list(expected))).ended:
            sim.engine.remove(victim)
            aborted.add(victim)
        if rng.random() < 0.2 and sim.store.pages:
            sim.store.pages.pop(rng.choice(list(sim.store.pages)), None)
        if rng.random() < 0.2 and sim.store.pages:
            rng.choice(list(sim.store.pages.values()))[256] ^= 1
        sim.store.available = rng.random() < 0.9
    for seq in held:
        sim.prefetcher.hint(seq, 0, 0, True)
    sim.settle()
    assert all(seq in sim.finished for seq in handoffs)
    for seq, tokens in expected.items():
        assert sim.tokens(seq) == (tokens[: len(sim.tokens(seq))] if seq in aborted else tokens)
        assert sim.finished.count(seq) == (seq not in aborted)
    assert all(len(plan.token_ids) <= batch for plan in sim.device.plans)
    sim.assert_conserved()
    assert not sim.engine.cache.checkpoints or not sim.engine.cache.checkpoints._provisional


def test_a_long_prompt_delays_streams_by_a_bounded_page_aligned_chunk():
    sim = Simulation(batch=64, mixed=10)
    stream = sim.add(prompt(0, 3), 40)
    sim.run_until(lambda: sim.tokens(stream))
    sim.generate(prompt(1, 50))
    mixed = [plan for plan in sim.device.plans if len(plan.rows) == 2]
    assert [plan.counts for plan in mixed] == [[1, 8]] * 6 + [[1, 2]]


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fcfs", "plain urgent warm"), ("priority", "urgent plain warm"), ("longest_prefix", "warm plain urgent")],
)
def test_the_policy_orders_admission(policy, order):
    sim = Simulation(rows=1, schedule_policy=policy)
    sim.store.available = False
    sim.generate(prompt(2, 40))
    seqs = {
        "plain": sim.add(prompt(0, 9)),
        "urgent": sim.add(prompt(1, 9), priority=-1),
        "warm": sim.add(prompt(2, 41)),
    }
    sim.settle()
    assert sim.finished[1:] == [seqs[name] for name in order.split()]


def test_age_outweighs_any_prefix():
    sim = Simulation(rows=1, schedule_policy="longest_prefix")
    sim.store.available = False
    sim.generate(prompt(0, 200))
    old, warm = sim.add(prompt(1, 9)), sim.add(prompt(0, 201))
    old.arrival -= 10
    sim.settle()
    assert sim.finished[1:] == [old, warm]


def test_equal_prompts_compute_their_prefix_once_and_outlive_each_other():
    sim = Simulation(batch=128, mixed=128)
    first, second = sim.add(prompt(0, 41), 1), sim.add(prompt(0, 41), 20)
    sim.settle()
    assert sim.tokens(second) == expected_output(prompt(0, 41), 20)
    assert sorted([first.sources.computed, second.sources.computed]) == [1, 41]


def test_without_the_prefix_cache_nothing_is_kept():
    sim = Simulation()
    sim.generate(prompt(0, 20), cacheable=False)
    assert sim.generate(prompt(0, 20), cacheable=False).sources.computed == 20
    assert not sim.store.pages


def test_admission_does_not_reserve_all_of_max_tokens():
    sim = Simulation(num_slabs=32)
    for name in range(3):
        sim.add(prompt(name, 4), 100)
    sim.turn()
    assert len(sim.engine.scheduler.running) == 3


def test_the_youngest_is_preempted_and_resumes_from_the_store():
    sim = Simulation(num_slabs=16, write_policy="write_through_selective")
    old, young = sim.add(prompt(0, 4), 60), sim.add(prompt(1, 4), 60)
    sim.settle()
    assert sim.finished == [old, young]
    assert sim.tokens(young) == expected_output(prompt(1, 4), 60)
    assert sim.metric("kvrelay_retractions_total") == 1
    assert sim.metric("kvrelay_pages_pulled_total", result="memory") > 0
    assert sum(len(plan.token_ids) for plan in sim.device.plans) <= 2 * 63 + PAGE


@pytest.mark.parametrize(("code", "kept"), [(Code.INTERNAL, 0), (Code.INVALID_ARGUMENT, 20)], ids=["nan", "grammar"])
def test_a_prefix_that_led_to_nan_is_not_used_again(code, kept):
    sim = Simulation()
    sim.store.available = False
    sim.generate(prompt(0, 21))
    sim.device.errors[failed := sim.add(prompt(0, 21))] = RequestError(code, "")
    sim.settle()
    assert sim.outputs[failed][0].error.code == code
    assert sim.generate(prompt(0, 21)).sources.device == kept
    sim.assert_conserved()


def test_a_full_queue_refuses():
    sim = Simulation(max_waiting_requests=2)
    seqs = [sim.add(prompt(name, 3)) for name in range(3)]
    sim.settle()
    assert [sim.outputs[seq][0].error and sim.outputs[seq][0].error.code for seq in seqs] == [
        None,
        None,
        Code.RESOURCE_EXHAUSTED,
    ]


def test_drafts_save_steps_and_rejected_ones_never_reach_the_cache():
    tokens = [random.Random(index).randrange(3) for index in range(60)]
    sim = Simulation(num_slabs=128, speculative="ngram", batch=64)
    seq = sim.generate(tokens, 300)
    accepted = sim.metric("kvrelay_draft_tokens_total", result="accepted")
    assert accepted > 0 and sim.metric("kvrelay_draft_tokens_total", result="rejected") > 0
    assert len(sim.device.plans) == 300 - accepted
    assert sim.generate(seq.token_ids, 20).sources.device == 356


@pytest.mark.parametrize(("tokens", "overlaps"), [(prompt(0, 30), True), ([0, 0, 1, 1, 2, 2, 0, 2, 1, 0], False)])
def test_steps_overlap_while_no_draft_is_possible(tokens, overlaps):
    sim = Simulation(speculative="ngram")
    sim.generate(tokens, 4)
    assert (LAST_SAMPLED in sim.device.plans[2].token_ids) == overlaps


@pytest.mark.parametrize(("alone", "chunks"), [(True, [3332, 668]), (False, [4000])])
def test_a_hand_off_ends_with_a_short_chunk_unless_others_wait(alone, chunks):
    sim = Simulation(1100, batch=4096)
    sim.add(prompt(0, 4000), handoff=True)
    if not alone:
        sim.add(prompt(1, 8), handoff=True)
    sim.settle()
    assert [plan.counts[0] for plan in sim.device.plans] == chunks


def test_the_chunks_of_a_hand_off_that_may_cross_stores_are_short_and_halve():
    sim = Simulation(1600, batch=4096)
    sim.add(prompt(0, 6048), handoff=True, peers=("elsewhere:1",))
    sim.settle()
    assert [plan.counts[0] for plan in sim.device.plans] == [2048, 2000, 1000, 1000]


@pytest.mark.parametrize(("waiting", "largest"), [(2, 8), (3, 32)])
def test_a_backlog_lifts_the_bound_on_mixed_steps(waiting, largest):
    sim = Simulation(256, batch=32, mixed=8, backlog_requests=3)
    stream = sim.add([7], 100)
    sim.run_until(lambda: stream.has_output)
    for name in range(waiting):
        sim.add(prompt(name, 80), cacheable=False)
    sim.settle()
    assert largest - PAGE < max(len(plan.token_ids) for plan in sim.device.plans) <= largest


@pytest.mark.parametrize(("held", "largest"), [(True, 8), (False, 32)])
def test_requests_that_wait_for_a_prefill_worker_are_no_backlog(held, largest):
    sim = Simulation(256, batch=32, mixed=8, backlog_requests=3)
    sim.store.available = False
    stream = sim.add([7], 100)
    sim.run_until(lambda: stream.has_output)
    first = sim.add(prompt(0, 80), cacheable=False)
    for name in range(1, 4):
        sim.add(prompt(name, 80), cacheable=False, held=held)
    sim.run_until(lambda: first.ended)
    assert largest - PAGE < max(len(plan.token_ids) for plan in sim.device.plans) <= largest


@pytest.mark.parametrize(
    ("lengths", "cached", "largest"),
    [([32], 0, 16), ([16, 16], 0, 16), ([132], 100, 16), ([40], 0, 41), ([20, 20], 0, 41)],
)
def test_steps_are_small_while_little_is_left_to_compute(lengths, cached, largest):
    sim = Simulation(256, batch=128, mixed=64, light_mixed_tokens=16)
    sim.store.available = False
    sim.generate(prompt(0, cached + 1))
    stream = sim.add([7], 20)
    sim.run_until(lambda: stream.has_output)
    sim.device.plans.clear()
    seqs = [sim.add(prompt(name, length)) for name, length in enumerate(lengths)]
    sim.run_until(lambda: all(seq.ended for seq in seqs))
    assert largest - PAGE < max(len(plan.token_ids) for plan in sim.device.plans) <= largest


@pytest.mark.parametrize(("num_pages", "started"), [(2, 16), (2000, 9)])
def test_a_step_admits_only_so_many_cached_pages(num_pages, started):
    sim = Simulation(2100, batch=8192, mixed=8192, rows=16)
    sim.store.available = sim.device.checks_kv = False
    document = prompt(0, num_pages * PAGE + 1)
    first = sim.add(document)
    sim.run_until(lambda: first.ended)
    choices = [sim.add(document, 3) for _ in range(16)]
    sim.turn()
    assert len(sim.engine.scheduler.running) == started
    sim.settle()
    assert all(len(sim.tokens(seq)) == 3 for seq in choices)


def test_while_all_rows_are_taken_no_waiting_prompt_is_matched(monkeypatch):
    sim, matched = Simulation(rows=1), []
    sim.store.available = False
    stream, waiter = sim.add(prompt(0, 3), 20), sim.add(prompt(1, 40))
    sim.turn()
    match = sim.engine.cache.match
    monkeypatch.setattr(sim.engine.cache, "match", lambda keys: matched.append(keys) or match(keys))
    sim.run_until(lambda: len(sim.tokens(stream)) == 15)
    assert not matched
    sim.settle()
    assert matched and sim.tokens(waiter)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_sequence_sits_out_steps_while_its_mask_is_late(asynchronous):
    sim = Simulation(asynchronous=asynchronous)
    slow, other = sim.add(prompt(0, 5), 4), sim.add(prompt(1, 5), 20)
    slow.grammar = SlowGrammar(iter([10**9, 0, 0, 0]).__next__)
    sim.run_until(lambda: other in sim.finished)
    assert len(sim.tokens(slow)) == 1
    slow.grammar.looks_left = 0
    sim.settle()
    assert sim.tokens(slow) == expected_output(prompt(0, 5), 4)


def late_after_one_token(sim, tokens, max_tokens):
    seq = sim.add(tokens, max_tokens)
    seq.grammar = SlowGrammar(lambda: 10**9)
    sim.run_until(lambda: seq.grammar.looks_left > 0)
    sim.turn()
    return seq


def test_a_late_mask_may_end_a_sequence_that_has_drafts():
    sim, tokens = Simulation(speculative="ngram"), [0, 1, 2, 0, 1, 2, 0, 1, 0, 0, 1, 1, 0, 1]
    seq = late_after_one_token(sim, tokens, 20)
    seq.grammar.looks_left, seq.grammar.ended = 0, True
    sim.settle()
    assert sim.device.plans[-1].counts[0] > 1
    assert sim.tokens(seq) == expected_output(tokens, 1) and sim.outputs[seq][-1].finish_reason is FinishReason.STOP
    sim.assert_conserved()


@pytest.mark.parametrize(
    ("ended", "error", "reason"),
    [
        (False, None, FinishReason.LENGTH),
        (True, None, FinishReason.STOP),
        (False, RequestError(Code.INVALID_ARGUMENT, "too complex"), None),
    ],
)
def test_the_mask_after_the_last_token_decides_how_a_sequence_ends_even_if_it_is_late(ended, error, reason):
    sim = Simulation()
    seq = late_after_one_token(sim, prompt(0, 5), 1)
    seq.grammar.looks_left, seq.grammar.ended, seq.grammar.error = 0, ended, error
    sim.settle()
    [output] = sim.outputs[seq]
    assert (output.finish_reason, output.error) == (reason, error)
    assert sim.tokens(seq) == ([] if error else expected_output(prompt(0, 5), 1))


def test_a_drain_hands_back_a_sequence_whose_last_mask_is_late():
    sim, error = Simulation(), RequestError(Code.UNAVAILABLE, "draining")
    seq = late_after_one_token(sim, prompt(0, 5), 1)
    sim.engine.fail_all(error)
    sim.settle()
    assert [output.error for output in sim.outputs[seq]] == [error]
