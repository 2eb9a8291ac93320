"""Builds an engine: settles its settings, starts its ranks, and puts the scheduler in charge of them."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.allocator import PageAllocator
from kvrelay.shared.cache.keys import digest_fields, key_space
from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.engine.execution.runner import Runner
from kvrelay.shared.engine.loop import Engine
from kvrelay.shared.engine.sampling.sampler import Sampler
from kvrelay.shared.lora.device import DeviceSlots
from kvrelay.shared.lora.slots import Slots
from kvrelay.shared.models.config import ModelConfig, load_config
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.kind import ModelKind, read_kind
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.models.weights.checkpoint import DUMMY_SEED
from kvrelay.shared.models.weights.digest import weights_digest
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.store_client.client import StoreClient
from kvrelay.shared.worker import preflight, sizing
from kvrelay.shared.worker.ranks.leader import Followers
from kvrelay.shared.worker.ranks.rank import NoPeers, build_rank
from kvrelay.shared.worker.settings import WorkerSettings

log = Logger(__name__)


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    store: StoreClient
    settings: WorkerSettings  # resolved
    config: ModelConfig
    kind: ModelKind
    page_format: PageFormat
    model_digest: bytes
    key_space: bytes
    max_sequence_tokens: int
    can_generate: bool
    adapters: DeviceSlots | None


def load_engine(settings: WorkerSettings, role: str, dialer: Dialer, registry: CollectorRegistry) -> LoadedEngine:
    """Call it on the thread that will run the step loop."""
    began = time.monotonic()
    device = torch.device(preflight.choose_device(settings))
    config = load_config(resolve_model(settings.model, settings.revision, weights=False))  # refuse before downloading
    settings = sizing.resolve_settings(settings, config, device)
    limits = sizing.step_limits(settings, device, role)
    folder = resolve_model(settings.model, settings.revision, weights=settings.load_format != "dummy")
    kind = read_kind(folder, settings)

    followers = Followers(settings, role, folder) if settings.tp_size > 1 else None
    rank = build_rank(settings, folder, config, limits, dialer, followers or NoPeers())
    digest = _model_digest(folder, config, rank.decoder, settings)
    forward, copier = followers.lead(rank) if followers else (rank.forward, rank.copier)

    sampler = Sampler(config.vocab_size, forward.last_tokens)
    sampler.warm_up(rank.decoder.dtype)
    runner = Runner(rank.decoder, forward, sampler)
    transfer = PageTransfer(rank.store, copier, rank.page_format, registry, on_cuda=device.type == "cuda")
    slots = None
    if rank.adapters:
        slots = Slots(followers.lead_slots(rank.adapters) if followers else rank.adapters, registry)
    allocator = PageAllocator(rank.num_pages, settings.page_size)
    engine = Engine(settings, limits, allocator, runner, transfer, registry, slots)
    sample_tokens = 1024 if device.type == "cuda" else 64  # enough to be bound by arithmetic, as prompts are
    engine.measure_rate(min(sample_tokens, limits.max_batch_tokens, rank.max_sequence_tokens))
    log.info("engine ready", seconds=time.monotonic() - began)
    return LoadedEngine(
        engine=engine,
        store=rank.store,
        settings=settings,
        config=config,
        kind=kind,
        page_format=rank.page_format,
        model_digest=digest,
        key_space=key_space(digest, settings.dtype, settings.kv_cache_dtype, settings.page_size),
        max_sequence_tokens=rank.max_sequence_tokens,
        can_generate=rank.decoder.can_generate,
        adapters=rank.adapters,
    )


def _model_digest(folder: Path, config: ModelConfig, decoder: Decoder, settings: WorkerSettings) -> bytes:
    weights: dict[str, bytes | str]
    if settings.load_format == "dummy":
        weights = {"dummy": str(DUMMY_SEED)}
    else:
        weights = {"weights": weights_digest(folder), "kv_scales": decoder.kv_scales_digest()}
    return digest_fields(weights | {f"config.{name}": value for name, value in config.kv_fields().items()})
