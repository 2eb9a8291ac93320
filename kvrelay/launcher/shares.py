"""Divides a machine's GPUs, memory and cores among its workers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay.shared.engine.settings import GPU_MEMORY_FRACTION, Speculation
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.footprint import weight_bytes
from kvrelay.shared.models.source import resolve_model, split_revision
from kvrelay.shared.role import Role
from kvrelay.shared.runtime.memory import host_memory
from kvrelay.shared.worker.machine import Gpu
from kvrelay.shared.worker.settings import WorkerSettings

_SHARED_GPU_FRACTION = 0.9  # Workers that share a GPU take this much of its memory together.
_HOST_POOLS_FRACTION = 0.3  # All the pools on the CPU together take this much of the host's memory.
_CPU_WORKING_BYTES = 1 << 30  # This is roughly what torch and a step's activations take.
_GPU_WORKING_BYTES = 3 << 30  # This is roughly what a CUDA context, activations and graphs take.
_POOLING_POOL_FRACTION = 0.05  # A decoder that only embeds or reranks gets this much of its device for pages.
_POOL_WEIGHTS = {Role.PREFILL: 1, Role.DECODE: 3}  # Prefill holds a prompt only until it is stored.


@dataclass(frozen=True)
class Share:
    """What one worker gets: settings that replace the launcher's, and environment variables."""

    settings: dict[str, object] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PoolingWorker:
    """A worker that only embeds or reranks. It gets what it needs, and the workers that generate get the rest."""

    config: ModelConfig | None = None  # An encoder has none.
    encoder_bytes: int = 0  # An encoder takes this much of a GPU.
    replicas: int = 1  # This many workers run its model.


def divide(
    settings: WorkerSettings,
    config: ModelConfig | None,
    roles: list[Role],
    gpus: list[Gpu],
    cores: int,
    pooling: Sequence[PoolingWorker] = (),
    vision_bytes: int = 0,
) -> list[Share]:
    """One share for each of `roles`, which run the model of `config`, and then for each of `pooling`.

    `gpus` are those that --device offers; without any, workers use the CPU. On a GPU, each of `roles` needs
    `vision_bytes` for images.
    """
    if not gpus:
        num_workers = len(roles) + len(pooling)
        shares = [_cpu_share(settings, config, roles, role, cores, num_workers) for role in roles if config]
        return shares + [_pooling_cpu_share(settings, worker, cores, num_workers) for worker in pooling]
    if first := settings.device.partition(":")[2]:  # With `cuda:N`, all workers share the team that starts there.
        gpus = [gpu for gpu in gpus if gpu.index >= int(first)][: settings.tp_size]
    size = settings.tp_size
    if not (teams := [gpus[first : first + size] for first in range(0, len(gpus) - size + 1, size)]):
        raise StartupError(f"--tp-size {size} needs {size} GPUs, but --device {settings.device} has {len(gpus)}")
    reserved, pooling_shares = _place_pooling(pooling, gpus, teams, roles)
    return (_divide_gpus(settings, config, roles, teams, reserved, vision_bytes) if config else []) + pooling_shares


def _place_pooling(
    workers: Sequence[PoolingWorker], gpus: list[Gpu], teams: list[list[Gpu]], roles: list[Role]
) -> tuple[dict[int, float], list[Share]]:
    """The fraction that they take of each GPU, by its index, and their shares.

    Each takes an idle GPU if there is one, and otherwise one without a decode worker, whose streams it would pause.
    """
    burdens = {gpu.index: 0 for gpu in gpus}
    for number, role in enumerate(roles):
        for gpu in teams[number % len(teams)]:
            burdens[gpu.index] += _POOL_WEIGHTS[role]
    reserved = {gpu.index: 0.0 for gpu in gpus}
    shares = []
    for worker in workers:
        gpu = min(gpus, key=lambda each: (burdens[each.index], reserved[each.index]))
        fraction = worker.encoder_bytes / gpu.total_bytes
        if worker.config:
            fixed_bytes = _weight_bytes(worker.config, is_half=True, tp_size=1) + _GPU_WORKING_BYTES
            fraction = fixed_bytes / gpu.total_bytes + _POOLING_POOL_FRACTION
        reserved[gpu.index] += fraction
        if reserved[gpu.index] >= _SHARED_GPU_FRACTION and burdens[gpu.index]:
            raise StartupError(f"the embedding and rerank models leave no room for --model on GPU {gpu.index}")
        own = {"memory_fraction": round(min(fraction, GPU_MEMORY_FRACTION), 4)} if worker.config else {}
        shares.append(Share({"device": "cuda", **own}, {"CUDA_VISIBLE_DEVICES": _visible_name(gpu)}))
    return reserved, shares


def _divide_gpus(
    settings: WorkerSettings,
    config: ModelConfig,
    roles: list[Role],
    teams: list[list[Gpu]],
    reserved: dict[int, float],
    vision_bytes: int,
) -> list[Share]:
    """Workers take teams of --tp-size GPUs in turn, and share them if there are too few."""
    rank_bytes = _weight_bytes(config, settings.dtype != "float32", settings.tp_size) + _GPU_WORKING_BYTES
    rank_bytes += _draft_model_bytes(settings, is_half=settings.dtype != "float32")
    rank_bytes += vision_bytes
    shares = []
    for number, role in enumerate(roles):
        team = teams[number % len(teams)]
        sharers = roles[number % len(teams) :: len(teams)]
        fixed = rank_bytes / min(gpu.total_bytes for gpu in team)
        taken = max(reserved[gpu.index] for gpu in team)
        whole = _SHARED_GPU_FRACTION - taken if len(sharers) > 1 or taken else GPU_MEMORY_FRACTION
        pools = whole - fixed * len(sharers)
        if settings.memory_fraction:
            fraction = _capped(settings.memory_fraction, len(sharers))
            if taken:
                fraction = min(fraction, whole / len(sharers))
        elif pools > 0:
            fraction = fixed + pools * _POOL_WEIGHTS[role] / sum(_POOL_WEIGHTS[sharer] for sharer in sharers)
        else:  # The model may still fit, and if it does not, the worker can say by how much.
            fraction = whole / len(sharers)
        names = ",".join(_visible_name(gpu) for gpu in team)
        shares.append(Share({"device": "cuda", "memory_fraction": round(fraction, 4)}, {"CUDA_VISIBLE_DEVICES": names}))
    return shares


def _visible_name(gpu: Gpu) -> str:
    """The GPU as CUDA_VISIBLE_DEVICES spells it. If the user has set that, `index` counts within the user's list."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[gpu.index].strip() if visible else str(gpu.index)


def _cpu_share(
    settings: WorkerSettings, config: ModelConfig, roles: list[Role], role: Role, cores: int, num_workers: int
) -> Share:
    """Each role gets all the cores, since a worker gives up half of its threads while another is busy."""
    fraction = settings.memory_fraction and _capped(settings.memory_fraction, len(roles))
    if not fraction and len(roles) > 2:  # A worker's own default leaves room for only one other.
        is_half, size = settings.dtype in ("bfloat16", "float16"), settings.tp_size
        fixed = size * (_weight_bytes(config, is_half, size) + _CPU_WORKING_BYTES)
        fixed += _draft_model_bytes(settings, is_half=is_half)
        fraction = round(min(1.0, fixed / host_memory().total_bytes + _HOST_POOLS_FRACTION / len(roles)), 4)
    threads = settings.threads or max(1, cores // roles.count(role))
    return Share(
        {"device": "cpu", "threads": threads, "memory_fraction": fraction}, _spinning(threads, num_workers, cores)
    )


def _pooling_cpu_share(settings: WorkerSettings, worker: PoolingWorker, cores: int, num_workers: int) -> Share:
    """Each model gets all the cores too: a request is embedded, reranked and answered in turn."""
    threads = settings.threads or max(1, cores // worker.replicas)
    own: dict[str, object] = {"device": "cpu", "threads": threads}
    if worker.config:
        fixed = _weight_bytes(worker.config, is_half=False, tp_size=1) + _CPU_WORKING_BYTES
        own["memory_fraction"] = round(min(1.0, fixed / host_memory().total_bytes + _POOLING_POOL_FRACTION), 4)
    return Share(own, _spinning(threads, num_workers, cores))


def _spinning(threads: int, num_workers: int, cores: int) -> dict[str, str]:
    """Idle threads that share cores spin just long enough to bridge the gap between two operations of a step."""
    return {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"} if threads * num_workers > cores else {}


def _capped(fraction: float, num_sharers: int) -> float:
    """--memory-fraction is each worker's, as far as that fits."""
    return min(fraction, max(fraction, _SHARED_GPU_FRACTION) / num_sharers)


def _draft_model_bytes(settings: WorkerSettings, *, is_half: bool) -> int:
    """A head is left out: it has one layer, which the allowance for working memory covers."""
    if settings.speculative != Speculation.DRAFT or not settings.draft_model:
        return 0
    config = load_config(resolve_model(*split_revision(settings.draft_model), weights=False))
    return _weight_bytes(config, is_half, tp_size=1)


def _weight_bytes(config: ModelConfig, is_half: bool, tp_size: int) -> int:
    """Of rank 0, which has the most."""
    return weight_bytes(config, 2 if is_half else 4, tp_size)
