"""What lives on one device: the weights, the pool, and the means to step and copy. Every rank builds it this way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.engine.execution.forward import Forward, activation_bytes
from kvrelay.shared.engine.execution.graphs import MIXED_TOKENS
from kvrelay.shared.engine.sampling import sampler
from kvrelay.shared.engine.scheduling.scheduler import Limits
from kvrelay.shared.lora.device import DeviceSlots, make_slots
from kvrelay.shared.models.config import ModelConfig
from kvrelay.shared.models.decoder import Decoder, Shard
from kvrelay.shared.models.weights.loading import load_decoder
from kvrelay.shared.offload.copier import PageCopier
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.settings import format_size
from kvrelay.shared.store_client.client import StoreClient
from kvrelay.shared.worker import sizing
from kvrelay.shared.worker.settings import WorkerSettings

log = Logger(__name__)

_STORE_WAIT_SECONDS = 2.0  # a store that is later than this is attached while serving


class Peers(Protocol):
    """A worker's other ranks, while they all start. Each call returns once all ranks have made it."""

    @property
    def shard(self) -> Shard: ...
    def smallest(self, value: int) -> int: ...
    def connect(self, device: torch.device) -> None: ...


class NoPeers:
    shard = Shard()

    def smallest(self, value: int) -> int:
        return value

    def connect(self, device: torch.device) -> None:
        pass


@dataclass(frozen=True)
class Rank:
    decoder: Decoder
    forward: Forward
    copier: PageCopier
    store: StoreClient
    page_format: PageFormat
    num_pages: int
    max_sequence_tokens: int
    adapters: DeviceSlots | None


def build_rank(
    settings: WorkerSettings, folder: Path, config: ModelConfig, limits: Limits, dialer: Dialer, peers: Peers
) -> Rank:
    """Call it on the thread that will run the steps: torch's device and compute threads belong to a thread."""
    shard, page_size, dtype = peers.shard, settings.page_size, getattr(torch, settings.dtype)
    device = _take_device(settings, shard)
    log.info("loading the model", model=settings.model, device=device, dtype=settings.dtype)
    dummy = settings.load_format == "dummy"
    decoder = load_decoder(folder, config, device=device, dtype=dtype, dummy=dummy, shard=shard)
    adapters = make_slots(decoder, settings, max(limits.max_batch_tokens, MIXED_TOKENS[-1]))

    page_format = PageFormat(
        settings.kv_cache_dtype, config.num_kv_heads, config.num_layers, page_size, config.head_dim
    )
    num_heads = config.num_kv_heads // shard.size
    graph_sets = (2 if adapters else 1) if device.type == "cuda" and settings.cuda_graphs else 0
    working_bytes = activation_bytes(config, dtype, limits.max_batch_tokens, limits.max_rows, graph_sets)
    if device.type == "cuda":
        working_bytes += sampler.memory_bytes(config.vocab_size, limits.max_rows)
    peers.smallest(0)  # ranks on the CPU share its memory, so none may measure it before all have their weights
    num_pages = peers.smallest(sizing.pool_pages(settings, device, num_heads * page_format.head_bytes, working_bytes))
    peers.connect(device)  # no StartupError may follow: the others would be left waiting in a collective
    kv = torch.empty(
        (num_pages, num_heads, config.num_layers, 2, page_size, config.head_dim),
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
        slots=adapters,
    )
    forward.warm_up()
    copier = PageCopier(kv, page_format, first_head=shard.rank * num_heads)
    store = StoreClient(settings.store, dialer, on_map=copier.pin if kv.is_cuda else None)
    if store.is_wanted:  # only now: pinning the arena would break the capture of a CUDA graph
        store.start(_STORE_WAIT_SECONDS)
    return Rank(decoder, forward, copier, store, page_format, num_pages, max_sequence_tokens, adapters)


def _take_device(settings: WorkerSettings, shard: Shard) -> torch.device:
    torch.set_grad_enabled(False)
    device = torch.device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", device.index + shard.rank))
    torch.set_num_threads(max(1, (settings.threads or 1) // shard.size))
    return device
