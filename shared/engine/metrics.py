"""What a worker's engine counts, and the gauges that are read from it at scrape time."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.shared.request import TokenSources
from kvrelay.shared.runtime.metrics import LATENCY_BUCKETS, gauge, queue_depths

if TYPE_CHECKING:
    from kvrelay.shared.engine.loop import Engine


class EngineMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"kvrelay_{name}", help, labels, registry=registry)

        sources = counter("prompt_tokens", "Prompt tokens, by where their KV came from.", "source")
        self._sources = {field.name: sources.labels(field.name) for field in dataclasses.fields(TokenSources)}
        self.generated = counter("generation_tokens", "Tokens generated.")
        self.retractions = counter("retractions", "Sequences set aside for lack of pages.")
        drafts = counter("draft_tokens", "Drafted tokens, by whether the model drew them too.", "result")
        self._accepted, self._rejected = drafts.labels("accepted"), drafts.labels("rejected")
        self._accepted_length = Histogram(
            "kvrelay_draft_accepted_length",
            "Tokens that a sequence gained from a step with drafts.",
            buckets=(1, 2, 3, 4, 6, 8, 12, 16),
            registry=registry,
        )
        self.queue_time = Histogram(
            "kvrelay_queue_time_seconds", "Time spent waiting for room.", buckets=LATENCY_BUCKETS, registry=registry
        )

    def count_sources(self, sources: TokenSources) -> None:
        for name, counter in self._sources.items():
            counter.inc(getattr(sources, name))

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self._accepted.inc(accepted)
        self._rejected.inc(drafted - accepted)
        self._accepted_length.observe(1 + accepted)


class ComputeRate:
    """How fast prompts are computed: a decaying average, in which large steps count for more."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._tokens = self._seconds = 0.0

    def observe(self, num_tokens: int, seconds: float) -> None:
        self._tokens = 0.9 * self._tokens + num_tokens
        self._seconds = 0.9 * self._seconds + seconds

    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0

    def seconds_per_page(self) -> float:
        return self._page_size * self._seconds / self._tokens if self._tokens else 0.0


class _PoolCollector(Collector):
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        pages = GaugeMetricFamily("kvrelay_kv_pages", "The pool's pages, by state.", labels=["state"])
        for state, count in self._engine.page_states().items():
            pages.add_metric([state], count)
        yield pages
        evicted = self._engine.allocator.num_evicted
        yield CounterMetricFamily("kvrelay_device_evictions", "Cached pages evicted from the pool.", value=evicted)


def export_gauges(registry: CollectorRegistry, engine: "Engine", *, vllm_names: bool) -> None:
    waiting, running = engine.scheduler.waiting, engine.scheduler.running

    def num_held() -> int:
        return sum(seq.held for seq in list(waiting))

    def num_ready() -> int:
        return sum(not seq.ready_at for seq in list(waiting))

    registry.register(_PoolCollector(engine))
    for prefix in ("kvrelay_", "vllm:") if vllm_names else ("kvrelay_",):
        gauge(registry, prefix + "num_requests_waiting", "Sequences accepted and not running.", waiting.__len__)
        gauge(registry, prefix + "num_requests_running", "Sequences in the batch.", running.__len__)
    if vllm_names:
        help = "The share of the pool in use, from 0 to 1."
        gauge(
            registry,
            "vllm:kv_cache_usage_perc",
            help,
            lambda: engine.page_states()["used"] / engine.allocator.num_pages,
        )
    queues = {
        "waiting_for_prefill": num_held,
        "pulling": lambda: engine.tiers.prefetcher.num_pulling,
        "waiting_for_memory": num_ready,
        "writing": lambda: engine.tiers.writer.num_queued,
    }
    queue_depths(registry, queues)
