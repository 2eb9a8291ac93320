"""Snapshots of recurrent state under the real step loop, over a simulated device and store."""

import pytest

from kvrelay.shared.cache import checkpoints
from kvrelay.shared.request import TokenSources
from tests.support.simulation import PAGE, STATE, Simulation, SlowGrammar, expected_output, prompt

QWEN = (*[STATE] * 10, 0)  # A state takes the slabs of ten pages.
STATE_SLABS = 10
SYSTEM = prompt(0, 25 * PAGE)


@pytest.fixture(autouse=True)
def short_tails(monkeypatch):
    monkeypatch.setattr(checkpoints, "_TAIL_TOKENS", 3)


def worker(store=None, num_slabs=600, **options):
    return Simulation(num_slabs, store, windows=QWEN, **options)


def stored_edges(sim, seq):
    return [edge for edge, key in enumerate(seq.keys, 1) if sim.layout.checkpoint.stored_key(key) in sim.store.pages]


def hand_over(store, tokens):
    """Serves a prompt through a new prefill worker and a new decode worker. Returns its tokens' sources."""
    prefill, decode = worker(store), worker(store)
    handed = prefill.add(tokens[: (len(tokens) - 1) // PAGE * PAGE], handoff=True)
    handed.handoff.num_prompt_tokens = len(tokens)
    prefill.settle()
    seq = decode.add(tokens, 5, held=True)
    decode.prefetcher.hint(seq, handed.handoff.stored_pages, handed.handoff.cached_pages, True)
    decode.settle()
    assert decode.tokens(seq) == expected_output(tokens, 5)
    assert decode.metric("kvrelay_pages_pulled_total", result="memory") == len(handed.keys) + 1
    return seq.sources


def test_a_request_stores_two_snapshots_and_takes_no_step_for_them():
    hybrid, plain = worker(batch=256, mixed=256), Simulation(600, batch=256, mixed=256)
    seq = hybrid.generate(prompt(0, 10 * PAGE + 3), 20 * PAGE + 1)
    plain.generate(prompt(0, 10 * PAGE + 3), 20 * PAGE + 1)
    assert stored_edges(hybrid, seq) == [10, 30]
    assert hybrid.metric("kvrelay_pages_written_total", result="stored") == 30 + 2
    assert [plan.counts for plan in hybrid.device.plans] == [plan.counts for plan in plain.device.plans]


def test_a_long_output_pushes_nothing_out_of_the_cache_with_its_passing_snapshots():
    sim = worker(num_slabs=150)
    sim.store.available = False
    sim.generate(prompt(1, 23))
    sim.generate(prompt(0, 7), 60 * PAGE)
    assert sim.generate(prompt(1, 23)).sources.device == 20


@pytest.mark.parametrize("length", range(100, 100 + PAGE))
@pytest.mark.parametrize("where", ["device", "memory", "prefill worker"])
@pytest.mark.parametrize("dropped", [0, 4, 61 + 3], ids=["whole", "stop string dropped", "thinking dropped"])
def test_a_chats_next_turn_computes_again_no_more_than_two_pages(length, where, dropped):
    sim = worker(speculative="ngram")
    if where == "prefill worker":
        hand_over(sim.store, prompt(0, length))
    turn = sim.generate(prompt(0, length), 61)
    history = turn.token_ids[: length + 61 - dropped]  # With the thinking goes its opening, which ended the prompt.
    following = [*history, *prompt(1, 9)]
    if where == "prefill worker":
        cached = hand_over(sim.store, following).cached
    else:
        cached = getattr((sim if where == "device" else worker(sim.store)).generate(following, 5).sources, where)
    assert len(history) - 2 * PAGE <= cached <= len(history)


@pytest.mark.parametrize("past_edge", [0, 1, 2, 4, 5, 16, 17, 63])
def test_a_next_turn_hits_at_the_default_sizes_when_qwens_template_drops_its_opening(past_edge, monkeypatch):
    """`<think>\\n` is two tokens, and the empty block of a turn without thinking is four."""
    monkeypatch.undo()
    sim, tokens = worker(page_size=64, batch=256), prompt(0, 128 + past_edge)
    sim.generate(tokens, 3)
    for opening in (2, 4):
        next_turn = [*tokens[:-opening], *prompt(opening, 30)]
        cached = worker(sim.store, page_size=64).generate(next_turn).sources.memory
        assert cached == (len(tokens) - opening) // 64 * 64


@pytest.mark.parametrize("length", [PAGE, 3 * PAGE + 1, 100, 403])
@pytest.mark.parametrize("where", ["one worker", "a new worker each", "prefill workers"])
def test_a_shared_system_prompt_hits_from_its_third_use(length, where):
    sim, cached = worker(), []
    for name in range(1, 5):
        tokens = [*prompt(0, length), *prompt(name, 60)]
        sim = worker(sim.store) if where == "a new worker each" else sim
        if where == "prefill workers":
            cached.append(hand_over(sim.store, tokens).cached)
            continue
        cached.append(sim.generate(tokens).sources.cached)
        if name == 2:
            assert sim.metric("kvrelay_state_miss_tokens_total") == length // PAGE * PAGE
    assert cached == [0, 0, *[length // PAGE * PAGE] * 2]


@pytest.mark.parametrize("batch", [16, 512])
def test_prompts_that_arrive_together_hit_from_the_third_on(batch):
    sim = worker(batch=batch, mixed=batch)
    seqs = [sim.add([*SYSTEM, *prompt(name, 40)]) for name in range(1, 7)]
    sim.settle()
    assert sorted(seq.sources.cached for seq in seqs)[2:] == [100] * 4


@pytest.mark.parametrize("delay", range(1, 12))
def test_a_third_use_hits_also_while_the_second_is_still_being_computed(delay):
    sim = worker(batch=16)
    sim.generate([*SYSTEM, *prompt(1, 40)])
    sim.add([*SYSTEM, *prompt(2, 40)], tenant="second")
    sim.run_until(lambda: sim.engine.scheduler.running)
    for _ in range(delay):
        sim.turn()
    assert sim.generate([*SYSTEM, *prompt(3, 40)], tenant="third").sources.cached == 100


def test_the_choices_of_a_prompt_share_its_snapshot():
    sim = worker()
    seqs = [sim.add([*SYSTEM, 1, 2], 9) for _ in range(4)]
    sim.settle()
    assert sorted(seq.sources.computed for seq in seqs) == [2, 2, 2, 102]
    assert all(sim.tokens(seq) == expected_output([*SYSTEM, 1, 2], 9) for seq in seqs)


def test_a_branch_computes_again_no_more_than_the_interval(monkeypatch):
    monkeypatch.setattr(checkpoints, "_INTERVAL_TOKENS", 64)
    sim = worker()
    sim.generate(prompt(0, 300))
    assert worker(sim.store).generate([*prompt(0, 150), *prompt(1, 9)]).sources.memory == 128


@pytest.mark.parametrize("fault", ["lost", "damaged"])
def test_a_lost_or_damaged_snapshot_gives_a_shorter_hit_and_is_written_afresh(fault):
    first = worker()
    turn = first.generate(prompt(0, 43), 61)
    assert stored_edges(first, turn) == [10, 25]
    key = first.layout.checkpoint.stored_key(turn.keys[24])
    if fault == "lost":
        del first.store.pages[key]
    else:
        first.store.pages[key][256] ^= 1
    second = worker(first.store)
    assert second.generate(turn.token_ids, 3).sources.cached == 40
    assert second.metric("kvrelay_state_miss_tokens_total") == 60
    assert worker(first.store).generate(turn.token_ids, 3).sources.cached == 100


def test_a_snapshot_alone_is_worth_pulling_for_the_pages_that_it_saves():
    sim = worker(prefetch_threshold=8)
    sim.generate([*SYSTEM, 1, 2, 3])
    sim.allocator.free(sim.allocator.tree.evict())  # The snapshot goes first.
    assert sim.generate([*SYSTEM, 1, 2, 3]).sources.memory == 100
    assert sim.metric("kvrelay_pages_pulled_total", result="memory") == 1


def test_a_snapshot_is_evicted_after_the_kv_that_follows_it_and_just_before_its_own():
    sim = worker()
    sim.store.available = False
    sim.generate(prompt(1, 2 * PAGE + 3))
    long = sim.add(prompt(0, 2 * PAGE + 3), 3 * PAGE + 1)
    sim.run_until(lambda: len(sim.tokens(long)) > 2)
    sim.generate(prompt(2, PAGE + 3))  # It is younger than the long one's first snapshot, and ends before it.
    order = [(node.depth, len(node.slabs) > 1) for node in sim.allocator.tree.coldest() if not node.is_spare]
    snapshot, kv = True, False
    assert order == [
        *[(2, snapshot), (2, kv), (1, kv)],
        *[(1, snapshot), (1, kv)],
        *[(5, snapshot), (5, kv), (4, kv), (3, kv), (2, snapshot), (2, kv), (1, kv)],
    ]


@pytest.mark.parametrize("num_states", [4, 9])
def test_the_number_of_running_sequences_follows_from_the_pools_size(num_states):
    sim, most = worker(num_slabs=num_states * (STATE_SLABS + 3), rows=32, batch=64, mixed=64), 0
    seqs = [sim.add(prompt(name, 3), 8) for name in range(20)]
    while not all(seq.ended for seq in seqs):
        sim.turn()
        most = max(most, len(sim.engine.scheduler.running))
    assert num_states - 1 <= most <= num_states + 1
    assert not sim.metric("kvrelay_retractions_total")


def test_accepted_drafts_save_steps_although_the_state_sees_them_a_step_later(monkeypatch):
    sim, output = worker(speculative="ngram"), expected_output(prompt(0, 9), 101)

    def four_right_and_one_wrong(streams):
        return [[*output[len(seq.token_ids) - 9 :][:4], 7] for seq in streams]

    monkeypatch.setattr(sim.engine._proposer, "may_propose", lambda running: True)
    monkeypatch.setattr(sim.engine._proposer, "propose", four_right_and_one_wrong)
    sim.generate(prompt(0, 9), 101)
    assert len(sim.device.plans) == 1 + 100 // 5


def test_a_span_that_is_taken_back_for_a_late_mask_leaves_the_state_as_it_was():
    sim = worker()
    seq = sim.add(prompt(0, 9), 30)
    seq.grammar = SlowGrammar(lambda: 1)
    sim.settle()
    assert sim.tokens(seq) == expected_output(prompt(0, 9), 30)
    assert len(sim.device.plans) > 50
    sim.assert_conserved()


def test_a_hand_off_that_fills_the_pool_still_stores_its_last_snapshot(monkeypatch):
    monkeypatch.setattr(checkpoints, "_INTERVAL_TOKENS", PAGE)  # Those before it take all the room.
    prefill = worker(num_slabs=25 + 3 * STATE_SLABS, batch=128)
    prefill.add(SYSTEM, handoff=True)
    prefill.settle()
    assert worker(prefill.store).generate([*SYSTEM, 1]).sources == TokenSources(memory=100, computed=1)


def test_a_stream_that_replays_its_drafts_is_delayed_by_prompts_no_more_than_any_other(monkeypatch):
    sim, output = worker(speculative="ngram", batch=64, mixed=16), expected_output(prompt(0, 9), 101)
    monkeypatch.setattr(sim.engine._proposer, "may_propose", lambda running: True)
    monkeypatch.setattr(
        sim.engine._proposer, "propose", lambda streams: [output[len(seq.token_ids) - 9 :][:2] for seq in streams]
    )
    stream = sim.add(prompt(0, 9), 101, tenant="streaming")
    sim.run_until(lambda: len(sim.tokens(stream)) > 20)
    sim.device.plans.clear()
    sim.generate(prompt(1, 200), tenant="newcomer")
    assert sim.tokens(stream) == output
    assert all(stream.row in plan.rows for plan in sim.device.plans)
    assert max(len(plan.token_ids) for plan in sim.device.plans) <= 16 + 4


def test_write_back_stores_none_of_an_outputs_passing_snapshots():
    sim = worker(num_slabs=4 * STATE_SLABS + 30, write_policy="write_back")
    seqs = [sim.add(prompt(name, 2 * PAGE + 3), 10 * PAGE) for name in range(2)]
    sim.settle()
    assert all(sim.tokens(seq) == expected_output(seq.request.prompt.token_ids, 10 * PAGE) for seq in seqs)
    assert {edge for seq in seqs for edge in stored_edges(sim, seq)} - {12} == {2}


def test_write_back_stores_old_snapshots_before_those_of_many_outputs_take_their_room():
    sim = worker(num_slabs=30 * STATE_SLABS, write_policy="write_back", batch=64, mixed=64)
    old = [sim.generate(prompt(name, PAGE + 3)) for name in range(20)]
    streams = [sim.add(prompt(name, 1), 3 * PAGE) for name in range(20, 28)]  # They all end a page in the same step.
    while not all(seq.ended for seq in streams):
        sim.turn()
        while sim.offloader.writer.num_queued:  # The store is quick.
            sim.offloader.writer.dispatch(may_gather=False)
            sim.engine.inbox.drain(0.01)
    evicted = [seq for seq in old if not sim.engine.cache.match(seq.keys).edge]
    assert len(evicted) > 8 and all(stored_edges(sim, seq) == [1] for seq in evicted)
