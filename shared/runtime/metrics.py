"""Metrics that more than one service exports, and gauges that are read at scrape time."""

from collections import deque
from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Gauge, disable_created_metrics

disable_created_metrics()

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

Reader = Callable[[], float]


def gauge(registry: CollectorRegistry, name: str, help: str, read: Reader) -> None:
    Gauge(name, help, registry=registry).set_function(read)


def labelled_gauge(
    registry: CollectorRegistry, name: str, help: str, label: str, readers: Mapping[str, Reader]
) -> None:
    family = Gauge(name, help, [label], registry=registry)
    for value, read in readers.items():
        family.labels(value).set_function(read)


def queue_depths(registry: CollectorRegistry, queues: Mapping[str, Reader]) -> None:
    labelled_gauge(registry, "kvrelay_queue_depth", "Items in each named queue.", "queue", queues)


class HitRatio:
    """Exports `kvrelay_cache_hit_ratio` over the most recent observations."""

    def __init__(self, registry: CollectorRegistry, window: int = 1000) -> None:
        self._recent: deque[tuple[int, int]] = deque(maxlen=window)
        gauge(registry, "kvrelay_cache_hit_ratio", "The share of recent look-ups that the cache served.", self.value)

    def observe(self, hits: int, total: int) -> None:
        self._recent.append((hits, total))

    def value(self) -> float:
        recent = list(self._recent)
        return sum(hits for hits, _ in recent) / max(1, sum(total for _, total in recent))
