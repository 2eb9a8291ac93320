"""Sliding windows under the real step loop, over a simulated device and store."""

import pytest

from kvrelay.shared.cache import manager
from kvrelay.shared.request import TokenSources
from tests.support.simulation import PAGE, Simulation, expected_output, prompt

GEMMA, MISTRAL = (8, 8, 8, 8, 8, 0), (8,)
both = pytest.mark.parametrize("windows", [GEMMA, MISTRAL], ids=["gemma", "mistral"])
SYSTEM = prompt(0, 100)


@pytest.fixture(autouse=True)
def short_distances(monkeypatch, request):
    if "real_sizes" not in request.node.name:
        monkeypatch.setattr(manager, "_NEAR_TOKENS", 4 * PAGE)
        monkeypatch.setattr(manager, "_MIN_INTERVAL_TOKENS", 1000 * PAGE)


def worker(windows, store=None, num_slabs=600, **options):
    return Simulation(num_slabs, store, windows=windows, **options)


def test_at_real_sizes_a_gemma_holds_four_times_the_sequences_of_32k_tokens():
    def most_at_once(windows):
        sim = Simulation(num_slabs[windows], windows=windows, page_size=64, batch=8192, mixed=8192, rows=32)
        sim.store.available, sim.device.checks_kv, most = False, False, 0
        seqs = [sim.add(prompt(name, 32768 - 200), 200) for name in range(12)]
        while not any(seq.ended for seq in seqs):
            sim.turn()
            most = max(most, sum(seq.has_output for seq in sim.engine.scheduler.running))
        assert not sim.metric("kvrelay_retractions_total")
        return most, sim.layout.slab_bytes * sim.allocator.num_slabs

    full, gemma = (0,) * 6, (1024, 1024, 1024, 1024, 1024, 0)
    num_slabs = {full: 1030, gemma: 6 * 1030}
    (without, size), (with_windows, same_size) = most_at_once(full), most_at_once(gemma)
    assert size == same_size
    assert (without, with_windows) == (2, 10)


@both
def test_a_sequence_longer_than_the_pool_would_hold_with_all_layers_runs(windows):
    sim = worker(windows, num_slabs=70 if windows == GEMMA else 3)
    sim.generate(prompt(0, 150), 50)
    sim.assert_conserved()


@both
def test_the_store_gets_only_the_windows_that_a_request_may_resume_from(windows):
    sim = worker(windows)
    seq = sim.generate(prompt(0, 40 * PAGE), 20 * PAGE + 1)
    [group] = sim.layout.windows
    stored = [index for index, key in enumerate(seq.keys) if group.stored_key(key) in sim.store.pages]
    assert stored == [*range(40 - 4 - 2, 40 + 4), 58, 59]
    assert len(sim.store.pages) == len(stored) + (60 if windows == GEMMA else 0)


@both
@pytest.mark.parametrize("where", ["device", "memory"])
@pytest.mark.parametrize(("kept_output", "cached"), [(61, 160), (0, 100)], ids=["whole", "thinking dropped"])
def test_a_chats_next_turn_hits(windows, where, kept_output, cached):
    sim = worker(windows)
    turn = sim.generate(SYSTEM, 61)
    if where == "memory":
        sim = worker(windows, sim.store)
    following = [*turn.token_ids[: 100 + kept_output], *prompt(1, 9)]
    assert sim.generate(following, 5).sources == TokenSources(**{where: cached}, computed=len(following) - cached)


@both
def test_a_system_prompt_before_a_short_question_hits_on_any_worker_at_its_second_use(windows):
    sim = worker(windows)
    sim.generate([*SYSTEM, *prompt(1, 15)])
    assert worker(windows, sim.store).generate([*SYSTEM, *prompt(2, 15)]).sources.memory == 100


@both
def test_a_system_prompt_before_a_long_question_hits_on_its_device_while_there_is_room(windows):
    sim = worker(windows)
    sim.generate([*SYSTEM, *prompt(1, 60)])
    assert sim.generate([*SYSTEM, *prompt(2, 60)]).sources.device == 100
    assert worker(windows, sim.store).generate([*SYSTEM, *prompt(3, 60)]).sources.memory == 100


@pytest.mark.parametrize(("windows", "restarts"), [(GEMMA, False), (GEMMA, True), (MISTRAL, False)])
def test_a_system_prompt_whose_window_is_gone_hits_at_its_third_use(windows, restarts):
    sim, cached = worker(windows, num_slabs=110 if windows == GEMMA else 24, batch=8), []
    if windows == MISTRAL:  # its first pages, which outlast the others, would make a short hit
        sim.generate(prompt(9, 96))
    for name in range(1, 5):
        sim = worker(windows, sim.store) if restarts else sim
        cached.append(sim.generate([*SYSTEM, *prompt(name, 60)]).sources.cached)
        if name == 2:
            assert sim.metric("kvrelay_state_miss_tokens_total") == 100 - cached[1]
    assert cached[1] < 100 and cached[2:] == [100, 100]


def test_a_branch_computes_again_no_more_than_the_interval(monkeypatch):
    monkeypatch.setattr(manager, "_MIN_INTERVAL_TOKENS", 0)
    sim = worker(GEMMA)
    sim.generate(prompt(0, 300))
    assert worker(GEMMA, sim.store).generate([*prompt(0, 150), *prompt(1, 9)]).sources.memory == 2 * 8 * 8


@both
@pytest.mark.parametrize("fault", ["lost", "damaged"])
def test_a_lost_or_damaged_window_gives_a_shorter_hit_and_is_written_afresh(windows, fault):
    first, document = worker(windows), prompt(0, 101)
    key = first.layout.windows[0].stored_key(first.generate(document).keys[23])
    if fault == "lost":
        del first.store.pages[key]
    else:
        first.store.pages[key][256] ^= 1
    assert worker(windows, first.store).generate(document, 3).sources.cached == 23 * PAGE
    assert worker(windows, first.store).generate(document, 3).sources.cached == 100


@both
def test_decode_pulls_only_the_last_window_of_a_hand_off(windows):
    prefill = worker(windows)
    handed = prefill.add(SYSTEM, handoff=True)
    prefill.settle()
    decode = worker(windows, prefill.store)
    seq = decode.add([*SYSTEM, 1], 5, held=True)
    decode.prefetcher.hint(seq, handed.handoff.stored_pages, handed.handoff.cached_pages, True)
    decode.settle()
    assert (seq.sources, decode.tokens(seq)) == (
        TokenSources(handoff=100, computed=1),
        expected_output([*SYSTEM, 1], 5),
    )
    assert decode.metric("kvrelay_pages_pulled_total", result="memory") == 2 + (25 if windows == GEMMA else 0)


@both
def test_prompts_that_arrive_together_hit_from_the_third_on_even_in_a_small_pool(windows):
    sim = worker(windows, num_slabs=150 if windows == GEMMA else 14, batch=16)
    sim.store.available = False
    seqs = [sim.add([*SYSTEM, *prompt(name, 40)]) for name in (1, 2, 3, 4)]
    sim.settle()
    assert [seq.sources.device for seq in seqs[2:]] == [100, 100]
