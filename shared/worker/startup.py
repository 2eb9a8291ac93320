"""Builds an engine: settles its settings, starts its ranks and its scheduler, and adds the features' hooks."""

import dataclasses
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.cache.manager import CacheManager
from kvrelay.shared.encoders.description import Description, describe
from kvrelay.shared.encoders.head import load_head
from kvrelay.shared.engine.execution.runner import Runner
from kvrelay.shared.engine.gauges import export_gauges
from kvrelay.shared.engine.loop import Engine
from kvrelay.shared.engine.sampling.grammar import MASK_PATIENCE_SECONDS
from kvrelay.shared.engine.sampling.logits_processors import InstalledProcessors
from kvrelay.shared.engine.sampling.sampler import Sampler
from kvrelay.shared.engine.settings import LoadFormat
from kvrelay.shared.lora.device import DeviceSlots
from kvrelay.shared.lora.slots import SlotAllocator
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.encoder_types import is_encoder
from kvrelay.shared.models.kind import ModelKind, read_kind
from kvrelay.shared.models.kv_fields import kv_fields
from kvrelay.shared.models.model import Model
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.models.weights.checkpoint import DUMMY_SEED
from kvrelay.shared.models.weights.digest import WeightsWatch
from kvrelay.shared.offload.offloader import Offloader
from kvrelay.shared.offload.prefetcher import Prefetcher
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.role import Role
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.store_client.client import StoreClient
from kvrelay.shared.worker import determinism, drafts, preflight, sizing
from kvrelay.shared.worker.encoder import LoadedEncoder, load_encoder
from kvrelay.shared.worker.expert_metrics import ExpertsCollector
from kvrelay.shared.worker.given_embeddings import GivenEmbeddings
from kvrelay.shared.worker.heads import reloadable_head
from kvrelay.shared.worker.live_weights import LiveWeights
from kvrelay.shared.worker.page_uses import PageUses
from kvrelay.shared.worker.pool_changes import PoolChanges
from kvrelay.shared.worker.ranks.leader import Followers
from kvrelay.shared.worker.ranks.rank import NoPeers, build_rank, load_weights
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.shared.worker.vision import Images, load_vision

log = Logger(__name__)


@dataclass(frozen=True)
class LoadedEngine:
    """A ready engine, its features and the facts about its model, which the step loop hands to the event loop."""

    engine: Engine
    store: StoreClient
    transfer: PageTransfer
    settings: WorkerSettings  # They have no `auto` left.
    config: ModelConfig
    kind: ModelKind
    description: Description
    pooling_head: torch.nn.Sequential  # It is on the host, and any thread may call it.
    offloader: Offloader
    prefetcher: Prefetcher
    images: Images
    given_embeddings: GivenEmbeddings
    logits_processors: InstalledProcessors
    page_uses: PageUses
    pool_changes: PoolChanges
    weights: LiveWeights
    deterministic_kind: str
    max_sequence_tokens: int
    can_generate: bool
    device_slots: DeviceSlots | None
    slot_allocator: SlotAllocator | None

    @property
    def model_digest(self) -> bytes:
        return self.weights.current.model_digest

    @property
    def key_space(self) -> bytes:
        """It changes with the weights."""
        return self.weights.current.key_space


def load_model(
    settings: WorkerSettings, role: Role, dialer: Dialer, registry: CollectorRegistry
) -> LoadedEngine | LoadedEncoder:
    """Call it on the thread that will run the model."""
    settings, described = _choose_device_and_describe(settings)
    if is_encoder(described):
        return load_encoder(settings, described, registry)
    return _load_decoder(settings, described, role, dialer, registry)


def load_engine(settings: WorkerSettings, role: Role, dialer: Dialer, registry: CollectorRegistry) -> LoadedEngine:
    """As `load_model`, for a model that must be a decoder."""
    return _load_decoder(*_choose_device_and_describe(settings), role, dialer, registry)


def _choose_device_and_describe(settings: WorkerSettings) -> tuple[WorkerSettings, Path]:
    """The folder has no weights yet, so that a model that cannot be served is refused before they are downloaded."""
    settings = dataclasses.replace(settings, device=preflight.choose_device(settings))
    return settings, resolve_model(settings.model, settings.revision, weights=False)


def _load_decoder(
    settings: WorkerSettings, described: Path, role: Role, dialer: Dialer, registry: CollectorRegistry
) -> LoadedEngine:
    began, device = time.monotonic(), torch.device(settings.device)
    config, description = load_config(described, settings.quantization), describe(described)
    settings = sizing.resolve_settings(settings, config, device)
    if settings.deterministic:
        settings = determinism.resolve_settings(settings, config, device)
    drafts.describe_drafter(settings, config)
    logits_processors = InstalledProcessors()
    limits = sizing.step_limits(settings, config, device, role)
    is_dummy = settings.load_format == LoadFormat.DUMMY
    folder = resolve_model(settings.model, settings.revision, weights=not is_dummy)
    kind = read_kind(folder, settings)
    pooling_head = load_head(folder, description, is_dummy=is_dummy)

    watch = None if is_dummy else WeightsWatch(folder)
    followers = Followers(settings, role, folder) if settings.tp_size > 1 else None
    peers = followers or NoPeers()
    decoder = load_weights(settings, folder, config, peers)
    vision = load_vision(settings, folder, decoder, limits)
    drafter = drafts.load_drafter(settings, folder, decoder, limits)
    model_digest = partial(_model_digest, decoder, is_deterministic=settings.deterministic)
    live = LiveWeights(settings, decoder, folder, kind, watch, model_digest)
    builder = drafts.DrafterBuilder(settings, drafter, decoder, limits) if drafter else None
    rank = build_rank(settings, decoder, vision, limits, dialer, peers, builder)
    forward, copier = followers.lead(rank) if followers else (rank.forward, rank.copier)

    sampler = Sampler(config.vocab_size, forward.last_tokens, MASK_PATIENCE_SECONDS)
    sampler.warm_up(decoder.dtype)
    cache = CacheManager(rank.pool.layout, len(rank.pool.slabs))
    proposer = drafts.make_proposer(settings, rank.draft_passes, decoder, sampler)
    limits = dataclasses.replace(limits, prefix_sharing=rank.forward.prefix_sharing)
    runner = Runner(decoder, forward, sampler, rank.sampling_graphs)
    engine = Engine(settings, limits, cache, runner, registry, proposer)

    slot_allocator = None
    if rank.device_slots:
        weights = followers.lead_slots(rank.device_slots) if followers else rank.device_slots
        slot_allocator = SlotAllocator(weights, engine.scheduler.waiting, registry)
        engine.hooks.append(slot_allocator)
    transfer = drafts.make_transfer(rank.store, copier, rank.pool, rank.draft_passes, registry)
    offloader = Offloader(settings, transfer, engine)
    prefetcher = Prefetcher(settings, transfer, engine, offloader.may_evict)
    engine.hooks += offloader, prefetcher
    features, grids = followers.lead_vision(vision) if followers else (vision.features, vision.mrope)
    given_embeddings = GivenEmbeddings(decoder, features, vision.features.width if vision.features else 0)
    engine.hooks.append(given_embeddings)
    images = Images(vision, registry)
    images.start(
        settings,
        engine,
        rank.store,
        lambda: live.current.key_space,
        features=features,
        grids=grids,
        adapters=rank.device_slots,
    )
    live.parts += followers.lead_weights(decoder) if followers else decoder, images
    live.parts += reloadable_head(settings, folder, drafter)
    if any(True for _ in pooling_head.parameters()):
        live.refusal = "the model has layers after its pooling, which an update does not replace"
    page_uses = PageUses(cache)
    engine.hooks.append(page_uses)
    export_gauges(registry, engine, vllm_names=settings.vllm_metrics)

    timed_tokens = 1024 if device.type == "cuda" else 64  # So many are bound by arithmetic, as prompts are.
    engine.measure_rate(min(timed_tokens, limits.max_batch_tokens, rank.max_sequence_tokens))
    if isinstance(decoder, Decoder) and decoder.expert_usage:
        registry.register(ExpertsCollector(decoder.expert_usage))
    log.info("engine ready", seconds=time.monotonic() - began)
    return LoadedEngine(
        engine=engine,
        transfer=transfer,
        store=rank.store,
        settings=settings,
        config=config,
        kind=kind,
        description=description,
        pooling_head=pooling_head,
        offloader=offloader,
        prefetcher=prefetcher,
        images=images,
        given_embeddings=given_embeddings,
        logits_processors=logits_processors,
        page_uses=page_uses,
        pool_changes=PoolChanges(cache),
        weights=live,
        deterministic_kind=determinism.worker_kind(decoder.device) if settings.deterministic else "",
        max_sequence_tokens=rank.max_sequence_tokens,
        can_generate=rank.decoder.can_generate,
        device_slots=rank.device_slots,
        slot_allocator=slot_allocator,
    )


def _model_digest(decoder: Model, files_digest: bytes | None, *, is_deterministic: bool) -> bytes:
    weights: dict[str, bytes | str] = {"dummy": str(DUMMY_SEED)}
    if files_digest:
        weights = {"weights": files_digest, "kv_scales": decoder.kv_scales_digest()}
    weights |= decoder.key_fields()
    if is_deterministic:
        weights["deterministic"] = determinism.worker_kind(decoder.device)
    return digest_fields(weights | {f"config.{name}": value for name, value in kv_fields(decoder.config).items()})
