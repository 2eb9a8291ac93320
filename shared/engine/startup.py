"""Builds an engine: loads the model, sizes the pool, and compiles all that a step can need."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.allocator import PageAllocator
from kvrelay.shared.cache.copier import PageCopier
from kvrelay.shared.cache.keys import digest_fields, key_space
from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.cache.store_client import StoreClient
from kvrelay.shared.cache.transfer import PageTransfer
from kvrelay.shared.engine import sampler, sizing
from kvrelay.shared.engine.forward import Forward, activation_bytes
from kvrelay.shared.engine.loop import Engine
from kvrelay.shared.engine.runner import Runner
from kvrelay.shared.engine.settings import EngineSettings
from kvrelay.shared.logs import Logger
from kvrelay.shared.models.config import ModelConfig, load_config
from kvrelay.shared.models.digest import weights_digest
from kvrelay.shared.models.loading import DUMMY_SEED, Decoder, load_decoder
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.settings import format_size

log = Logger(__name__)

_STORE_WAIT_SECONDS = 2.0  # a store that is later than this is attached while serving


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    store: StoreClient
    settings: EngineSettings  # resolved
    config: ModelConfig
    page_format: PageFormat
    model_digest: bytes
    key_space: bytes
    max_sequence_tokens: int
    can_generate: bool


def load_engine(settings: EngineSettings, role: str, dialer: Dialer, registry: CollectorRegistry) -> LoadedEngine:
    """Call it on the thread that will run the step loop: torch's device and compute threads belong to a thread."""
    began = time.monotonic()
    dummy = settings.load_format == "dummy"
    device = sizing.resolve_device(settings.device)
    config = load_config(resolve_model(settings.model, settings.revision, weights=False))  # refuse before downloading
    settings = sizing.resolve_settings(settings, config, device)
    limits = sizing.step_limits(settings, device, role)
    folder = resolve_model(settings.model, settings.revision, weights=not dummy)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if settings.threads or device.type == "cuda":
        torch.set_num_threads(settings.threads or 1)
    torch.set_grad_enabled(False)

    log.info("loading the model", model=settings.model, device=device, dtype=settings.dtype)
    dtype = getattr(torch, settings.dtype)
    decoder = load_decoder(folder, config, device=device, dtype=dtype, dummy=dummy)
    digest = _model_digest(folder, config, decoder, settings)

    page_size = settings.page_size
    page_format = PageFormat(
        settings.kv_cache_dtype, config.num_kv_heads, config.num_layers, page_size, config.head_dim
    )
    working_bytes = activation_bytes(config, dtype, limits.max_batch_tokens, limits.max_rows)
    if device.type == "cuda":
        working_bytes += sampler.memory_bytes(config.vocab_size, limits.max_rows)
    num_pages = sizing.pool_pages(settings, device, config.num_kv_heads * page_format.head_bytes, working_bytes)
    kv = torch.empty(
        (num_pages, config.num_kv_heads, config.num_layers, 2, page_size, config.head_dim),
        dtype=torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else dtype,
        device=device,
    )
    max_sequence_tokens = min(settings.max_model_len or config.max_position, num_pages * page_size)
    log.info(
        "pool allocated", tokens=num_pages * page_size, size=format_size(kv.nbytes), max_sequence=max_sequence_tokens
    )

    forward = Forward(
        decoder,
        kv,
        page_size=page_size,
        max_rows=limits.max_rows,
        max_model_len=max_sequence_tokens,
        max_batch_tokens=limits.max_batch_tokens,
        graphs=settings.cuda_graphs,
    )
    forward.warm_up()
    token_sampler = sampler.Sampler(config.vocab_size, forward.last_tokens)
    token_sampler.warm_up(dtype)
    copier = PageCopier(kv, page_format)

    store = StoreClient(settings.store, dialer, on_map=copier.pin)
    if settings.store != "none":  # only now: pinning the arena would break the capture of a CUDA graph
        store.start(_STORE_WAIT_SECONDS)
    transfer = PageTransfer(store, copier, page_format, registry)
    runner = Runner(decoder, forward, token_sampler)
    engine = Engine(settings, limits, PageAllocator(num_pages, page_size), runner, transfer, registry)
    log.info("engine ready", seconds=time.monotonic() - began)
    space = key_space(digest, settings.dtype, settings.kv_cache_dtype, page_size)
    return LoadedEngine(
        engine, store, settings, config, page_format, digest, space, max_sequence_tokens, decoder.can_generate
    )


def _model_digest(folder: Path, config: ModelConfig, decoder: Decoder, settings: EngineSettings) -> bytes:
    weights: dict[str, bytes | str]
    if settings.load_format == "dummy":  # each kind of device draws other numbers from a seed
        weights = {"dummy": f"{DUMMY_SEED} {decoder.embedding.device.type}"}
    else:
        weights = {"weights": weights_digest(folder), "kv_scales": decoder.kv_scales_digest()}
    return digest_fields(weights | {f"config.{name}": value for name, value in config.kv_fields().items()})
