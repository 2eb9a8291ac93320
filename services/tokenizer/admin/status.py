"""One picture of the fleet, from the workers' heartbeats, the stores' statistics and the front door's own counts."""

from collections.abc import Iterable

from kvrelay.services.tokenizer.admin.sizing import Sizing
from kvrelay.services.tokenizer.admin.stores import FoundStore, MissingStore, Stores
from kvrelay.services.tokenizer.fleet import RemoteWorker, Role, State
from kvrelay.services.tokenizer.fleet.identity import fingerprint
from kvrelay.services.tokenizer.requests.deployment import Deployment
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import cache_store_pb2, worker_pb2

_STORE_SECONDS = 2.0


async def read_status(pipeline: Pipeline, stores: Stores, sizing: Sizing) -> pb.GetStatusResponse:
    survey = await stores.survey(_STORE_SECONDS)
    sizing.note_room(survey)
    stats = [store.stats for store in survey.found.values()]
    workers, sources = pipeline.fleet.workers(), pipeline.metrics.sources
    backends = {each.backend_url: each.backend for each in stats}  # Stores may share a backend.
    tiers = [
        _device_tier(workers),
        _store_tier("memory", [each.memory for each in stats]),
        _store_tier("backend", backends.values()),
    ]
    for tier in tiers:
        tier.hit_tokens = sources[tier.tier]
        tier.hit_ratio = tier.hit_tokens / max(1, sources.total())
    target = pipeline.fleet.target
    return pb.GetStatusResponse(
        model=pipeline.model.name,
        ready=pipeline.fleet.ready,
        workers=map(_worker, sorted(workers, key=lambda worker: (worker.role is not Role.PREFILL, worker.address))),
        stores=[*map(_found_store, survey.found.values()), *map(_missing_store, survey.missing)],
        tiers=tiers,
        queues={name: int(read()) for name, read in pipeline.fleet.queues.items()},
        prompt_tokens=sources.total(),
        sizing=await sizing.report(),
        extra_models=map(_extra_model, pipeline.extras),
        target_fingerprint=fingerprint(target.message.digest) if target.is_in_force else "",
    )


def _extra_model(extra: Deployment) -> pb.ModelStatus:
    workers = map(_worker, extra.fleet.workers())
    return pb.ModelStatus(name=extra.model.name, task=extra.model.task_name, ready=extra.fleet.ready, workers=workers)


def _load(worker: RemoteWorker) -> worker_pb2.WorkerLoad:
    return worker_pb2.WorkerLoad() if worker.state is State.DOWN else worker.load


def _worker(worker: RemoteWorker) -> pb.WorkerStatus:
    load = _load(worker)
    return pb.WorkerStatus(
        address=worker.address,
        role=worker.role,
        state=worker.state.value,
        reason=worker.reason,
        device=worker.info.device if worker.info else "",
        num_waiting=load.num_waiting,
        num_running=load.num_running,
        backlog_tokens=load.backlog_tokens,
        free_pages=load.free_pages,
        cached_pages=load.cached_pages,
        used_pages=load.used_pages,
        system_fingerprint=worker.identity.fingerprint if worker.identity else "",
        weights=worker.info.weights_location if worker.info else "",
        update=_update(worker),
        update_error=worker.update_error,
    )


def _update(worker: RemoteWorker) -> str:
    if stage := _load(worker).update.stage:
        return worker_pb2.UpdateStage.Name(stage).removeprefix("UPDATE_STAGE_").lower()
    if worker.update_error:
        return "failed"
    return "waiting" if worker.is_behind else ""


def _found_store(store: FoundStore) -> pb.StoreStatus:
    return pb.StoreStatus(
        address=store.address,
        via=store.via,
        backend=store.stats.backend_url,
        backend_available=store.stats.backend_available,
        backing_up_pages=store.stats.backing_up_pages,
        leased_pages=store.stats.leased_pages,
        pinned_pages=store.stats.pinned_pages,
        damaged_pages=store.stats.damaged_pages,
    )


def _missing_store(store: MissingStore) -> pb.StoreStatus:
    return pb.StoreStatus(address=store.address, via=store.via, error=store.error)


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
