import pytest

from kvrelay.bench.summary import median, summarize
from kvrelay.bench.target import Result


def result(times, counts, **fields):
    return Result(100, sum(counts), sent=0, ended=times[-1], times=times, counts=counts, **fields)


def test_a_message_of_several_tokens_shares_its_pause_among_them():
    figures = summarize([result([1, 1.9, 2.4], [2, 9, 1])], 10, 10)
    assert figures["itl_seconds"] == pytest.approx({"mean": 0.14, "p50": 0.1, "p90": 0.1, "p99": 0.5, "max": 0.5})
    assert figures["pause_seconds"]["max"] == pytest.approx(0.9)
    assert figures["ttft_seconds"]["p50"] == 1
    assert figures["output_tokens_per_second"] == pytest.approx(5)


def test_goodput_leaves_out_the_late_the_slow_and_the_failed():
    timely, late, slow = result([1, 1.1], [1, 1]), result([3, 3.1], [1, 1]), result([1, 2], [1, 1])
    figures = summarize([timely, late, slow, result([1, 4], [1, 99], error="broke")], ttft_limit=2, itl_limit=0.5)
    assert (figures["goodput_requests_per_second"], figures["requests_per_second"]) == (1 / 4, 3 / 4)
    assert (figures["failed"], figures["output_tokens"]) == (1, 6)


def test_the_median_skips_runs_that_measured_nothing():
    failed = summarize([result([1], [1], error="broke")], 1, 1)
    runs = [summarize([result([seconds], [1])], 1, 1) for seconds in (2, 9, 3)]
    figures = median([failed, *runs])
    assert (figures["ttft_seconds"]["p50"], figures["itl_seconds"]) == (3, None)
