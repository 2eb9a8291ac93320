"""The predicted hit rates, against the real memory tier."""

import itertools
import math
import random

import pytest

from benchmarks.store_policy import TOLERANCE, predict, replay
from kvrelay.bench.trace import BLOCK_TOKENS, TraceLine
from kvrelay.services.tokenizer.admin.reuse import ROOM_FACTORS, HitRatePredictor
from kvrelay.v1.worker_pb2 import LeafPages, PageUse
from tests.support.store import chain, keys_of


def chats(seed, num_requests):
    """Conversations that grow by turns after one of two system prompts. Recent ones go on more often."""
    rng, blocks, conversations, trace = random.Random(seed), itertools.count(4), [], []
    for _ in range(num_requests):
        age = int(rng.expovariate(1 / 150))
        is_new = rng.random() < 0.4 or age >= len(conversations)
        history = rng.choice(([0], [1, 2, 3])) if is_new else conversations.pop(-1 - age)
        conversations.append([*history, *itertools.islice(blocks, rng.randint(1, 5))])
        trace.append(TraceLine(0, len(conversations[-1]) * BLOCK_TOKENS, 1, conversations[-1]))
    return trace


def use_of(name, num_pages, page_bytes=1000, **fields):
    keys = b"".join(keys_of(chain(name, num_pages)))
    counts = {"prompt_tokens": num_pages, "num_reusable": num_pages}
    return PageUse(keys=keys, page_bytes=page_bytes, page_size=1, **counts | fields)


def hit_tokens(room_bytes, *uses):
    predictor = HitRatePredictor()
    predictor.set_room(room_bytes)
    for use in uses:
        predictor.observe(use)
    return [round(predictor.hit_ratio(factor) * predictor.prompt_tokens) for factor in (*ROOM_FACTORS, math.inf)]


def test_a_sample_predicts_the_memory_tiers_hit_rates():
    trace, base = chats(seed=0, num_requests=2500), 600
    predictor = predict(trace, base, seed=0, max_samples=8192)
    assert max(predictor.bounded.rate, predictor.unlimited.rate) < 0.25
    replayed = [replay(trace, int(factor * base)) for factor in (*ROOM_FACTORS, 16)]
    assert replayed[0] + 0.2 < replayed[-1]
    predicted = [predictor.hit_ratio(factor) for factor in (*ROOM_FACTORS, math.inf)]
    assert predicted == pytest.approx(replayed, abs=TOLERANCE)


def test_a_prompt_that_is_longer_than_the_room_keeps_its_head():
    assert hit_tokens(5200, use_of("a", 12), use_of("a", 12)) == [2, 5, 10, 12, 12]


def test_large_pages_beside_a_chain_take_their_room():
    snapshot = LeafPages(keys=chain("snapshot", 1)[0].key, page_bytes=15_000)
    assert hit_tokens(10_800, use_of("a", 4), use_of("b", 4), use_of("a", 4)) == [1, 4, 4, 4, 4]
    assert hit_tokens(10_800, use_of("a", 4), use_of("b", 4, leaves=[snapshot]), use_of("a", 4)) == [0, 0, 2, 4, 4]


def test_a_use_without_a_look_up_is_no_hit_but_its_pages_can_be_hit():
    output = use_of("a", 4, prompt_tokens=0, num_reusable=0)
    assert hit_tokens(99_000, output, output) == [0] * 5
    assert hit_tokens(99_000, output, use_of("a", 4)) == [4] * 5


def test_without_a_store_only_unlimited_room_has_hits():
    assert hit_tokens(0, use_of("a", 4), use_of("a", 4)) == [0, 0, 0, 0, 4]


def test_endless_new_pages_take_bounded_memory_and_leave_the_near_sizes_their_samples():
    predictor = HitRatePredictor(max_samples=512)
    predictor.set_room(50_000)
    for name in range(1500):
        for _ in range(2):
            predictor.observe(use_of(name, 10))
            assert max(len(predictor.bounded), len(predictor.unlimited)) <= 512
    assert predictor.unlimited.rate < 0.05
    assert (predictor.bounded.rate, predictor.hit_ratio(1)) == (1, 0.5)
