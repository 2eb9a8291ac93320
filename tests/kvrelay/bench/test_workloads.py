import numpy as np
import pytest

from kvrelay.bench.trace import TraceLine
from kvrelay.bench.workloads import Workloads


@pytest.fixture
def workloads():
    return Workloads(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "count", "tokens_in", "tokens_out", "temperature"),
    [
        ("single", 1, 128, 512, 0),
        ("mixed", 256, 142_827, 133_966, 0.6),
        ("prefill", 32, 32 * 8192, 32, 0),
        ("handoff", 1, 8192, 1, 0),
        ("reuse", 72, 72 * 8256, 72 * 16, 0),
        ("shared", 256, 256 * 8448, 256 * 128, 0),
        ("agent", 288, 48 * (6 * 12288 + 15 * 512), 288 * 100, 0),
    ],
)
def test_lengths(workloads, name, count, tokens_in, tokens_out, temperature):
    requests = getattr(workloads, name)().requests
    assert len(requests) == count
    assert sum(len(request.prompt) for request in requests) == tokens_in
    assert sum(request.output_tokens for request in requests) == tokens_out
    assert {request.temperature for request in requests} == {temperature}


def test_reuse_asks_new_questions_of_the_same_documents(workloads):
    workload = workloads.reuse()
    assert workload.concurrency == 8
    for first, second in zip(workload.untimed, workload.requests, strict=True):
        assert (first.prompt[:8192] == second.prompt[:8192]).all()
        assert (first.prompt[8192:] != second.prompt[8192:]).any()
    assert len({request.prompt[:16].tobytes() for request in workload.requests}) == 72


def test_shared_requests_have_only_their_prefix_in_common(workloads):
    prompts = [request.prompt for request in workloads.shared().requests]
    assert len({prompt[:8192].tobytes() for prompt in prompts}) == 1
    assert len({prompt[8192:8208].tobytes() for prompt in prompts}) == 256


def test_an_agents_turn_extends_its_last_and_shares_only_the_system_prompt_with_others(workloads):
    workload = workloads.agent()
    prompts = [request.prompt for request in workload.requests]
    assert workload.concurrency == 16
    for earlier, later in zip(prompts, prompts[48:], strict=False):
        assert (later[:-512] == earlier).all()
    assert len({prompt[:4096].tobytes() for prompt in prompts}) == 1
    assert len({prompt[4096:4112].tobytes() for prompt in prompts}) == 48


def test_poisson_arrivals_have_the_rate(workloads):
    requests = workloads.with_poisson_arrivals(workloads.single(2000), 50).requests
    gaps = np.diff([request.arrival for request in requests])
    assert requests[0].arrival == 0
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.1)


def test_a_scaled_trace_keeps_its_shared_prefixes():
    lines = [TraceLine(500, 1200, 40, [0, 1, 2]), TraceLine(2500, 2000, 0, [0, 1])]
    first, second = Workloads(np.random.default_rng(0), length_scale=0.25).trace(lines, 0.5).requests
    assert [(len(r.prompt), r.output_tokens, r.arrival) for r in (first, second)] == [(300, 10, 0), (500, 1, 1)]
    assert np.flatnonzero(first.prompt != second.prompt[:300])[0] == 256
