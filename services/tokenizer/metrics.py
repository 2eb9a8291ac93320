"""What the front door exports about its requests."""

import collections
import platform
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from kvrelay import __version__
from kvrelay.services.tokenizer.ignored import Ignored, Reason
from kvrelay.services.tokenizer.job import Finish
from kvrelay.shared.request import MissReason
from kvrelay.shared.runtime.metrics import LATENCY_BUCKETS, HitRatio

ABORTED, FAILED = "abort", "error"  # A choice that has no Finish ends in one of these ways.


def export_build_info(registry: CollectorRegistry, model_name: str) -> None:
    labels = {"version": __version__, "python": platform.python_version(), "model": model_name}
    info = Gauge("kvrelay_build_info", "Always 1. The labels say what runs.", labels, registry=registry)
    info.labels(**labels).set(1)


class Latency(Collector):
    """A histogram that takes many equal observations in one step, which tokens that arrive together need."""

    def __init__(self, registry: CollectorRegistry, name: str, help: str) -> None:
        self._name, self._help = name, help
        self._counts = [0] * (len(LATENCY_BUCKETS) + 1)
        self._sum = 0.0
        registry.register(self)

    def observe(self, total_seconds: float, count: int = 1) -> None:
        self._counts[bisect_left(LATENCY_BUCKETS, total_seconds / count)] += count
        self._sum += total_seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        bounds = [*(str(float(bound)) for bound in LATENCY_BUCKETS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._help, buckets=buckets, sum_value=self._sum)


class DoorMetrics:
    """The totals over all tenants. Only the event loop may change them."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, registry=registry)

        self.first_token = Latency(registry, "kvrelay_time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = Latency(registry, "kvrelay_inter_token_latency_seconds", "From one token to the next.")
        self.end_to_end = Latency(registry, "kvrelay_e2e_request_latency_seconds", "From arrival to the last token.")
        self.hit_ratio = HitRatio(registry)
        # The status reports these prompt tokens by tier.
        self.sources: collections.Counter[str] = collections.Counter()
        self.prompt_tokens = counter("kvrelay_usage_prompt_tokens_total", "Prompt tokens, as usage counts them.")
        self.cached_tokens = counter("kvrelay_usage_cached_tokens_total", "Prompt tokens that the cache served.")
        self.completion_tokens = counter("kvrelay_usage_completion_tokens_total", "Generated tokens.")
        self.embedded_tokens = counter("kvrelay_usage_embedded_tokens_total", "Tokens of inputs that were embedded.")
        self.requests = counter("kvrelay_requests_total", "Requests that ended, by gRPC status.", "status")
        self.requests.labels("ok")
        finishes = counter("kvrelay_finished_total", "Choices that have ended, by why.", "reason")
        self.finished = {reason: finishes.labels(reason) for reason in (*Finish, ABORTED, FAILED)}
        misses = counter("kvrelay_cache_misses_total", "Prompts whose hit ended early, by why.", "reason")
        self.misses = {reason: misses.labels(reason) for reason in MissReason}
        ignored = counter("kvrelay_ignored_total", "Requests of which something was ignored, by why.", "reason")
        self._ignored = {reason: ignored.labels(reason) for reason in Reason}

    def count_ignored(self, ignored: Ignored) -> None:
        for reason in ignored.reasons():
            self._ignored[reason].inc()
