"""The gauges that are read from a worker's engine at scrape time, on the thread that serves /metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.shared.cache.allocator import SlabAllocator
from kvrelay.shared.engine.loop import Engine
from kvrelay.shared.engine.scheduling.sequence import Wait
from kvrelay.shared.runtime.metrics import gauge, queue_depths


class _PoolCollector(Collector):
    def __init__(self, allocator: SlabAllocator) -> None:
        self._allocator = allocator

    def collect(self) -> Iterator[Metric]:
        pages = GaugeMetricFamily("kvrelay_kv_pages", "The pool's pages, by state.", labels=["state"])
        for state, count in self._allocator.states().items():
            pages.add_metric([state], count)
        yield pages
        evicted = self._allocator.num_evicted
        yield CounterMetricFamily("kvrelay_device_evictions", "Cached pages evicted from the pool.", value=evicted)


def export_gauges(registry: CollectorRegistry, engine: Engine, *, vllm_names: bool) -> None:
    """Call it once the engine has all its hooks."""
    waiting, running, allocator = engine.scheduler.waiting, engine.scheduler.running, engine.cache.allocator
    registry.register(_PoolCollector(allocator))
    for prefix in ("kvrelay_", "vllm:") if vllm_names else ("kvrelay_",):
        gauge(registry, prefix + "num_requests_waiting", "Sequences accepted and not running.", waiting.__len__)
        gauge(registry, prefix + "num_requests_running", "Sequences in the batch.", running.__len__)
    if vllm_names:
        help = "The share of the pool in use, from 0 to 1."
        gauge(registry, "vllm:kv_cache_usage_perc", help, lambda: allocator.states()["used"] / allocator.num_slabs)
    other_services = {Wait.PREFILL_WORKER, Wait.STORE}
    queues: dict[str, Callable[[], int]] = {
        "waiting_for_prefill": lambda: sum(Wait.PREFILL_WORKER in seq.waits_for for seq in waiting.snapshot()),
        "waiting_for_memory": lambda: sum(other_services.isdisjoint(seq.waits_for) for seq in waiting.snapshot()),
    }
    for hook in engine.hooks:
        queues |= hook.queue_depths()
    queue_depths(registry, queues)
