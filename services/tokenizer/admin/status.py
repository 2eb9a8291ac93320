"""One picture of the fleet, from the workers' heartbeats, the stores' statistics and the front door's own counts."""

from collections.abc import Iterable
from typing import Any

from kvrelay.services.tokenizer.admin.stores import Stores
from kvrelay.services.tokenizer.fleet import RemoteWorker, State
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.shared.errors import RequestError
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import cache_store_pb2, worker_pb2

_STORE_SECONDS = 2.0


async def read_status(pipeline: Pipeline, stores: Stores) -> pb.GetStatusResponse:
    replies = await stores.ask("GetStoreStats", cache_store_pb2.GetStoreStatsRequest(), _STORE_SECONDS)
    stats = [reply for reply in replies.values() if not isinstance(reply, RequestError)]
    workers, sources = pipeline.fleet.workers(), pipeline.metrics.sources
    backends = {each.backend_url: each.backend for each in stats}  # stores may share one
    tiers = [
        _device_tier(workers),
        _store_tier("memory", [each.memory for each in stats]),
        _store_tier("backend", backends.values()),
    ]
    for tier in tiers:
        tier.hit_tokens = sources[tier.tier]
        tier.hit_ratio = tier.hit_tokens / max(1, sources.total())
    return pb.GetStatusResponse(
        model=pipeline.model.name,
        ready=pipeline.fleet.ready,
        workers=map(_worker, sorted(workers, key=lambda worker: (worker.role != "prefill", worker.address))),
        stores=[_store(address, reply) for address, reply in replies.items()],
        tiers=tiers,
        queues={name: int(read()) for name, read in pipeline.fleet.queues.items()},
        prompt_tokens=sources.total(),
    )


def _load(worker: RemoteWorker) -> worker_pb2.WorkerLoad:
    return worker_pb2.WorkerLoad() if worker.state is State.DOWN else worker.load


def _worker(worker: RemoteWorker) -> pb.WorkerStatus:
    load = _load(worker)
    counts = ("num_waiting", "num_running", "backlog_tokens", "free_pages", "cached_pages", "used_pages")
    return pb.WorkerStatus(
        address=worker.address,
        role=worker.role,
        state=worker.state.value,
        reason=worker.reason,
        device=worker.info.device if worker.info else "",
        **{name: getattr(load, name) for name in counts},
    )


def _store(address: str, stats: Any) -> pb.StoreStatus:
    if isinstance(stats, RequestError):
        return pb.StoreStatus(address=address, error=stats.message)
    same = ("backend_available", "backing_up_pages", "leased_pages", "pinned_pages", "damaged_pages")
    return pb.StoreStatus(address=address, backend=stats.backend_url, **{name: getattr(stats, name) for name in same})


def _device_tier(workers: list[RemoteWorker]) -> pb.TierStatus:
    tier = pb.TierStatus(tier="device")
    for worker in workers:
        load, page_bytes = _load(worker), worker.info.page_bytes if worker.info else 0
        held = load.cached_pages + load.used_pages
        tier.pages += held
        tier.used_bytes += held * page_bytes
        tier.capacity_bytes += (held + load.free_pages) * page_bytes
    return tier


def _store_tier(name: str, parts: Iterable[cache_store_pb2.StoreTierStats]) -> pb.TierStatus:
    tier = pb.TierStatus(tier=name)
    for part in parts:
        tier.pages += part.pages
        tier.used_bytes += part.used_bytes
        tier.capacity_bytes += part.capacity_bytes
    return tier
