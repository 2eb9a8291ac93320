"""From the times of tokens to a run's figures, and from several runs to their medians."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvrelay.bench.target import TIERS, Result

# Each value is a number, None for what could not be measured, or a group of those.
Figures = dict[str, Any]


def summarize(results: Sequence[Result], ttft_limit: float, itl_limit: float) -> Figures:
    """Failed requests add to the run's time, and to nothing else."""
    seconds = max(result.ended for result in results) - min(result.sent for result in results)
    done = [result for result in results if not result.error]
    input_tokens = sum(result.prompt_tokens for result in done)
    output_tokens = sum(result.output_tokens for result in done)
    pauses = np.concatenate([[], *(np.diff(result.times) for result in done)])
    counts = np.concatenate([[], *(result.counts[1:] for result in done)])
    timely = sum(_ttft(result) <= ttft_limit and _mean_itl(result) <= itl_limit for result in done)
    cached = [result.cached_tokens for result in done if result.cached_tokens is not None]
    tokens_by_tier = {tier: sum(result.sources.get(tier, 0) for result in done) for tier in TIERS}
    return {
        "requests": len(results),
        "failed": len(results) - len(done),
        "seconds": seconds,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "requests_per_second": len(done) / seconds,
        "input_tokens_per_second": input_tokens / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "goodput_requests_per_second": timely / seconds,
        "ttft_seconds": _distribution(np.array([_ttft(result) for result in done])),
        # A message of n tokens after a pause of t counts as n tokens that took t / n each.
        "itl_seconds": _distribution(pauses / counts, weights=counts),
        "pause_seconds": _distribution(pauses),
        "e2e_seconds": _distribution(np.array([result.ended - result.sent for result in done])),
        "hit_rate": sum(cached) / input_tokens if cached else None,
        "tokens_by_tier": tokens_by_tier if any(result.sources for result in done) else None,
    }


def median(runs: Sequence[Any]) -> Any:
    """The median of each figure, over the runs that have it."""
    known = [run for run in runs if run is not None]
    if not known:
        return None
    if isinstance(known[0], dict):
        return {name: median([run[name] for run in known]) for name in known[0]}
    return statistics.median(known)


def count_errors(results: Sequence[Result]) -> dict[str, int]:
    return dict(Counter(result.error for result in results if result.error).most_common())


def _ttft(result: Result) -> float:
    return result.times[0] - result.sent


def _mean_itl(result: Result) -> float:
    return (result.times[-1] - result.times[0]) / (sum(result.counts[1:]) or 1)


def _distribution(values: np.ndarray, weights: np.ndarray | None = None) -> dict[str, float] | None:
    if not len(values):
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99], weights=weights, method="inverted_cdf").tolist()
    mean = float(np.average(values, weights=weights))
    return {"mean": mean, "p50": p50, "p90": p90, "p99": p99, "max": float(values.max())}
