"""The gauges by which the Kubernetes inference gateway picks a server. It reads them where it sends requests."""

from prometheus_client import CollectorRegistry

from kvrelay.services.tokenizer.fleet import Fleet, Role
from kvrelay.shared.runtime.metrics import gauge


def export_gateway_gauges(registry: CollectorRegistry, fleet: Fleet) -> None:
    """Every sequence has its place on a decode worker, even while it is prefilled, so only those are counted."""

    def total(*counts: str) -> int:
        loads = [worker.load for worker in fleet.workers() if worker.role == Role.DECODE and worker.is_usable]
        return sum(getattr(load, count) for load in loads for count in counts)

    def waiting() -> float:
        return total("num_waiting") + fleet.queues["no_worker"]()

    def usage() -> float:
        pool = total("free_pages", "cached_pages", "used_pages")
        return total("used_pages") / pool if pool else 1.0

    gauge(registry, "vllm:num_requests_waiting", "Sequences accepted and not running.", waiting)
    gauge(registry, "vllm:num_requests_running", "Sequences in a batch.", lambda: total("num_running"))
    gauge(registry, "vllm:kv_cache_usage_perc", "The share of the decode pools in use, from 0 to 1.", usage)
