"""What lives on one device: the weights, the pool, and the means to step and copy. Every rank builds it this way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from kvrelay.shared.engine.execution.forward import Forward, working_bytes
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.engine.execution.sampling_graphs import SamplingGraphs
from kvrelay.shared.engine.sampling import sampler
from kvrelay.shared.engine.scheduling.scheduler import Limits
from kvrelay.shared.engine.settings import LoadFormat
from kvrelay.shared.engine.speculation.passes import DraftPasses
from kvrelay.shared.kernels.choice import kernels_for
from kvrelay.shared.lora.device import DeviceSlots, add_slots
from kvrelay.shared.lora.linear import INPUT_KEY
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.decoder import Decoder, load_decoder
from kvrelay.shared.models.long_tail.config import LongTailConfig
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.model import Model
from kvrelay.shared.offload.copier import PageCopier, bounce_bytes
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.settings import format_size
from kvrelay.shared.store_client.client import StoreClient
from kvrelay.shared.worker import sizing
from kvrelay.shared.worker.drafts import DrafterBuilder
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.shared.worker.vision import RankVision

log = Logger(__name__)

_STORE_WAIT_SECONDS = 2.0  # A store that is later than this is attached while the worker serves.


class Peers(Protocol):
    """A worker's other ranks, while they all start. Each call returns once all ranks have made it."""

    @property
    def mesh(self) -> Mesh: ...

    def smallest(self, value: int) -> int:
        """The least of all ranks' values. It also serves as a barrier."""

    def connect(self, device: torch.device) -> None:
        """Joins the process group that the steps use."""


class NoPeers:
    """The Peers of a worker that has one rank."""

    mesh = Mesh()

    def smallest(self, value: int) -> int:
        return value

    def connect(self, device: torch.device) -> None:
        pass


@dataclass(frozen=True)
class Rank:
    """All that one process has built on its device, and its own client of the store."""

    decoder: Model
    pool: Pool
    forward: Forward
    copier: PageCopier
    store: StoreClient
    max_sequence_tokens: int
    device_slots: DeviceSlots | None
    draft_passes: DraftPasses | None  # Only rank 0 has a drafter.
    sampling_graphs: SamplingGraphs | None


def load_weights(settings: WorkerSettings, folder: Path, config: ModelConfig, peers: Peers) -> Model:
    """Call it on the thread that will run the steps: torch's device and compute threads belong to a thread."""
    device, dtype = _take_device(settings, peers.mesh), getattr(torch, settings.dtype)
    log.info("loading the model", model=settings.model, device=device, dtype=settings.dtype)
    dummy = settings.load_format == LoadFormat.DUMMY
    decoder: Model
    if isinstance(config, LongTailConfig):
        from kvrelay.shared.worker.long_tail import load_checked  # It imports transformers, which takes seconds.

        decoder = load_checked(None if dummy else folder, config, device, dtype, peers.mesh)
    else:
        decoder = load_decoder(
            folder,
            config,
            device=device,
            dtype=dtype,
            dummy=dummy,
            mesh=peers.mesh,
            kernels=kernels_for(device, deterministic=settings.deterministic),
            expert_parallel=settings.expert_parallel,
            takes_adapters=settings.num_adapter_slots(on_cuda=device.type == "cuda") > 0,
        )
    peers.smallest(0)  # Ranks on the CPU share its memory, so none may measure it before all have their weights.
    return decoder


def build_rank(
    settings: WorkerSettings,
    decoder: Model,
    vision: RankVision,
    limits: Limits,
    dialer: Dialer,
    peers: Peers,
    drafter: DrafterBuilder | None = None,
) -> Rank:
    config, device = decoder.config, decoder.device
    device_slots = add_slots(decoder, settings, limits.max_rows) if isinstance(decoder, Decoder) else None
    layout = config.cache_layout(settings.kv_cache_dtype, settings.page_size, peers.mesh.size)

    has_graphs = device.type == "cuda" and settings.cuda_graphs and decoder.can_capture
    graph_sets = (2 if device_slots else 1) if has_graphs else 0
    other_bytes = working_bytes(decoder, limits.max_step_tokens, limits.max_rows, graph_sets)
    other_bytes += 2 * bounce_bytes(layout) + vision.working_bytes
    if device.type == "cuda":
        other_bytes += sampler.memory_bytes(config.vocab_size, limits.max_rows)
    other_bytes += drafter.working_bytes if drafter else 0
    draft_slab_bytes = drafter.slab_bytes if drafter else 0
    with vision.sizing_pool():
        num_slabs = sizing.pool_slabs(settings, device, layout, other_bytes, draft_slab_bytes)
    num_slabs = peers.smallest(num_slabs)
    peers.connect(device)  # No StartupError may follow: the others would be left waiting in a collective.
    max_tokens = layout.longest_sequence(num_slabs, settings.max_model_len or config.max_position)
    pool = Pool(layout, peers.mesh, device, num_slabs=num_slabs, max_rows=limits.max_rows, max_tokens=max_tokens)
    num_tokens = num_slabs // layout.num_tables * layout.page_size
    log.info("pool allocated", tokens=num_tokens, size=format_size(pool.slabs.nbytes), max_sequence=max_tokens)

    inputs = vision.step_inputs()
    if device_slots:
        inputs[INPUT_KEY] = device_slots
    forward = Forward(decoder, pool, limits.max_step_tokens, inputs)
    forward.warm_up(graphs=has_graphs)
    if draft_passes := drafter.build(pool, max_tokens) if drafter else None:
        forward.drafts = draft_passes.drafts
    sampling_graphs = SamplingGraphs(decoder, forward.last_tokens) if has_graphs and decoder.can_generate else None
    copier = PageCopier(pool)
    store = StoreClient(settings.store, dialer, on_map=copier.pin if device.type == "cuda" else None)
    if store.is_wanted:  # It starts only now, since pinning the arena would break the capture of a CUDA graph.
        store.start(_STORE_WAIT_SECONDS)
    return Rank(decoder, pool, forward, copier, store, max_tokens, device_slots, draft_passes, sampling_graphs)


def _take_device(settings: WorkerSettings, mesh: Mesh) -> torch.device:
    torch.set_grad_enabled(False)
    device = torch.device(settings.device)
    if device.type == "cuda":
        device = torch.device("cuda", device.index + mesh.rank)
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, (settings.threads or 1) // mesh.size))
    return device
