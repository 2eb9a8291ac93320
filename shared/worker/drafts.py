"""Sets up --speculative: checks the drafter against the target, loads it, and joins it to the engine and the store."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.groups import CacheLayout, PageKind, draft_layout
from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.cache.radix import Slabs
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.engine.sampling.sampler import Sampler
from kvrelay.shared.engine.scheduling.scheduler import Limits
from kvrelay.shared.engine.settings import LoadFormat, Speculation
from kvrelay.shared.engine.speculation.drafter import Drafter
from kvrelay.shared.engine.speculation.head_proposer import HeadProposer
from kvrelay.shared.engine.speculation.lengths import Costs, DraftLengths
from kvrelay.shared.engine.speculation.model_proposer import ModelProposer
from kvrelay.shared.engine.speculation.ngram import NgramProposer
from kvrelay.shared.engine.speculation.passes import DraftPasses, pass_bytes
from kvrelay.shared.engine.speculation.proposer import Proposer
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.decoder import load_decoder
from kvrelay.shared.models.kind import read_kind
from kvrelay.shared.models.kv_fields import kv_fields
from kvrelay.shared.models.long_tail.config import LongTailConfig
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.model import Model
from kvrelay.shared.models.source import resolve_model, split_revision
from kvrelay.shared.models.weights.checkpoint import DUMMY_SEED
from kvrelay.shared.models.weights.digest import WeightsWatch
from kvrelay.shared.offload.copier import PageCopier
from kvrelay.shared.offload.transfer import ArenaOffsets, Copier, PageTransfer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.store_client.client import StoreClient
from kvrelay.shared.worker.heads import HEADS, describe_head, load_head_drafter
from kvrelay.shared.worker.settings import WorkerSettings

log = Logger(__name__)

# The costs of drafts, as shares of a step of one token; see `Costs`.
_PASS_OVERHEAD = 0.02  # A pass's launch and its sampling.
_MAX_PASS_COST = 0.5  # A drafter that seems dearer is still used while nearly all of its drafts are accepted.
_CUDA_TOKEN_COST, _CPU_TOKEN_COST = 1 / 256, 1 / 16


def describe_drafter(settings: WorkerSettings, config: ModelConfig) -> ModelConfig | None:
    """The drafter's config, if there is a drafter. It refuses what cannot work, before any weights are downloaded."""
    if settings.speculative in (Speculation.OFF, Speculation.NGRAM):
        for flag, value in (("--draft-model", settings.draft_model), ("--draft-tokens", settings.draft_tokens)):
            if value:
                raise StartupError(f"{flag} has no use with --speculative {settings.speculative}")
        return None
    if config.cache_layout(settings.kv_cache_dtype, settings.page_size, settings.tp_size).chain is None:
        raise StartupError(
            f"--speculative {settings.speculative} needs a --model with a layer of full attention, "
            "and this one has only sliding windows; --speculative ngram works with it"
        )
    return describe_head(settings, config).model if settings.speculative in HEADS else _describe_model(settings, config)


def load_drafter(settings: WorkerSettings, folder: Path, target: Model, limits: Limits) -> Drafter | None:
    """Call it on rank 0, before the pool is sized. `folder` is the target's."""
    if settings.speculative in HEADS:
        return load_head_drafter(settings, folder, target, limits.max_step_tokens)
    if (config := describe_drafter(settings, target.config)) is None:
        return None
    return _load_model(settings, config, target)


def _draft_folder(settings: WorkerSettings, *, weights: bool) -> Path:
    if not settings.draft_model:
        raise StartupError(f"--speculative {settings.speculative} needs --draft-model")
    model, revision = split_revision(settings.draft_model)
    return resolve_model(model, revision, weights=weights and settings.load_format != LoadFormat.DUMMY)


def _describe_model(settings: WorkerSettings, target: ModelConfig) -> ModelConfig:
    folder = _draft_folder(settings, weights=False)
    config = load_config(folder)
    if isinstance(config, LongTailConfig):
        raise StartupError(f"--draft-model: a {config.model_type} model has no family of its own, and cannot draft")
    _layout(settings, config, digest=b"")  # It refuses layers that do not make one cache group.
    if config.overflows_float16 and settings.dtype == "float16":
        raise StartupError("--draft-model overflows float16; use --dtype bfloat16 or float32")

    target_folder = resolve_model(settings.model, settings.revision, weights=False)
    target_tokens = read_kind(target_folder, settings).tokenizer_digest
    draft_tokens = read_kind(folder, dataclasses.replace(settings, tokenizer=None)).tokenizer_digest
    if target_tokens and draft_tokens:  # Then the sizes can differ only by padding, as within the Qwen2.5 family.
        if draft_tokens != target_tokens:
            raise StartupError("--draft-model has another vocabulary than --model: their tokenizers' token ids differ")
    elif config.vocab_size != target.vocab_size:
        raise StartupError(
            f"--draft-model has another vocabulary than --model: {config.vocab_size} tokens, not {target.vocab_size}"
        )
    return config


def _load_model(settings: WorkerSettings, config: ModelConfig, target: Model) -> Drafter:
    log.info("loading the draft model", model=settings.draft_model)
    folder, is_dummy = _draft_folder(settings, weights=True), settings.load_format == LoadFormat.DUMMY
    watch = None if is_dummy else WeightsWatch(folder)
    model = load_decoder(folder, config, device=target.device, dtype=target.dtype, dummy=is_dummy)
    if not model.can_generate:
        raise StartupError("--draft-model has no output layer, so it cannot draft")
    fields: dict[str, bytes | str] = {"weights": watch.digest() if watch else str(DUMMY_SEED)}
    fields |= {"kv_scales": model.kv_scales_digest(), **model.key_fields()}
    fields |= {f"config.{name}": value for name, value in kv_fields(config).items()}
    return Drafter(model, digest=digest_fields(fields), num_parameters=_parameters_read(config))


def _layout(settings: WorkerSettings, config: ModelConfig, digest: bytes) -> CacheLayout:
    caches = [layer.mixer.cache for layer in config.layers]
    return draft_layout(caches, settings.kv_cache_dtype, settings.page_size, digest)


def _parameters_read(config: ModelConfig) -> int:
    """Those that one token's step reads: all but an embedding of its own."""
    return config.num_parameters() - (0 if config.tied_embeddings else config.vocab_size * config.hidden_size)


class DrafterBuilder:
    """Says what memory a loaded drafter needs, and builds its passes once the target's pool has its size."""

    def __init__(self, settings: WorkerSettings, drafter: Drafter, target: Model, limits: Limits) -> None:
        self._drafter, self._target = drafter, target
        self._layout = _layout(settings, drafter.network.config, drafter.digest)
        self._has_graphs = target.device.type == "cuda" and settings.cuda_graphs
        # A head's passes repeat the target's steps. A model catches up by whole pages.
        self._max_tokens = max(limits.max_step_tokens, 0 if drafter.is_head else 2 * settings.page_size)
        self.slab_bytes = self._layout.slab_bytes  # What it adds to each slab of the target's pool.
        self.working_bytes = pass_bytes(drafter, target, self._max_tokens, has_graphs=self._has_graphs)

    def build(self, target_pool: Pool, max_sequence_tokens: int) -> DraftPasses:
        assert target_pool.layout.chain
        pool = Pool(
            self._layout,
            Mesh(),
            target_pool.device,
            num_slabs=len(target_pool.slabs),
            max_rows=target_pool.page_tables.shape[1],
            max_tokens=max_sequence_tokens,
        )
        passes = DraftPasses(self._drafter, self._target, pool, target_pool.layout.chain, self._max_tokens)
        passes.warm_up(graphs=self._has_graphs)
        return passes


def make_proposer(
    settings: WorkerSettings, passes: DraftPasses | None, target: Model, sampler: Sampler
) -> Proposer | None:
    if passes is None:
        return NgramProposer() if settings.speculative == Speculation.NGRAM else None
    lengths = DraftLengths(_costs(passes.drafter, target), settings.draft_tokens)
    kind = HeadProposer if passes.drafter.is_head else ModelProposer
    return kind(passes, sampler, lengths, has_followers=settings.tp_size > 1)


def _costs(drafter: Drafter, target: Model) -> Costs:
    """A small step is bound by reading weights. On a GPU, thin layers are bound by their number of kernels instead."""
    share = drafter.num_parameters * target.mesh.size / _parameters_read(target.config)
    on_cuda = target.device.type == "cuda"
    if on_cuda:
        share = max(share, drafter.network.config.num_layers / target.config.num_layers / 2)
    draft = min(share + _PASS_OVERHEAD, _MAX_PASS_COST)
    return Costs(draft=draft, token=_CUDA_TOKEN_COST if on_cuda else _CPU_TOKEN_COST)


def make_transfer(
    store: StoreClient, copier: Copier, pool: Pool, passes: DraftPasses | None, registry: CollectorRegistry
) -> PageTransfer:
    """What moves the pages of the target's pool, and with them those of the drafter, if there is one."""
    return PageTransfer(
        store,
        _CopierWithDrafts(copier, passes) if passes else copier,
        pool.layout,
        registry,
        on_cuda=pool.device.type == "cuda",
        draft_group=passes.pool.layout.chain if passes else None,
    )


class _CopierWithDrafts:
    """Copies the drafter's pages, which rank 0 alone has, and leaves all others to the target's copier.

    Any thread may call it.
    """

    def __init__(self, target: Copier, passes: DraftPasses) -> None:
        self._target, self._passes = target, passes
        self._own = PageCopier(passes.pool)
        self._layout: CacheLayout = passes.pool.layout

    def save(
        self, kind: PageKind, pages: Sequence[Slabs], buffers: Sequence[memoryview], arena: ArenaOffsets
    ) -> list[list[int] | None]:
        return self._ready_copier(kind).save(kind, pages, buffers, arena)

    def load(
        self, kind: PageKind, pages: Sequence[Slabs], buffers: Sequence[memoryview], arena: ArenaOffsets
    ) -> list[list[int]]:
        return self._ready_copier(kind).load(kind, pages, buffers, arena)

    def _ready_copier(self, kind: PageKind) -> Copier:
        if kind is not self._layout.chain:
            return self._target
        if fence := self._passes.fence:
            fence.synchronize()
        return self._own
