"""Puts together what a worker needs for images: each rank's step inputs, and on rank 0 the tower and its hook."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry

from kvrelay.shared.engine.loop import Engine
from kvrelay.shared.engine.scheduling.scheduler import Limits
from kvrelay.shared.engine.settings import LoadFormat
from kvrelay.shared.errors import StartupError, invalid
from kvrelay.shared.images.families import read_placeholders
from kvrelay.shared.images.placeholders import Placeholders
from kvrelay.shared.images.qwen_vl import QwenPlaceholders
from kvrelay.shared.kernels.batch import FEATURES
from kvrelay.shared.kernels.step_input import StepInput
from kvrelay.shared.lora.device import DeviceSlots
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.features import FeatureInput
from kvrelay.shared.models.files import read_json
from kvrelay.shared.models.layers.attention import AttentionConfig
from kvrelay.shared.models.model import Model
from kvrelay.shared.models.mrope import MropeInput
from kvrelay.shared.models.rope import ROPE_POSITIONS
from kvrelay.shared.request import Adapter, Prompt
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.settings import format_size
from kvrelay.shared.store_client.client import StoreClient
from kvrelay.shared.vision.encoder import ImageEncoder
from kvrelay.shared.vision.hook import ImageHook, RowFeatures, RowGrids, image_files
from kvrelay.shared.vision.metrics import ImageMetrics
from kvrelay.shared.vision.registry import build_tower
from kvrelay.shared.vision.tails import StoredTails
from kvrelay.shared.vision.tower import Tower, TowerSource
from kvrelay.shared.worker.settings import WorkerSettings

log = Logger(__name__)


@dataclass
class RankVision:
    """What one rank has for images. Without them it has only `features`, for prompts that are given as embeddings."""

    refusal: str = ""  # Why images are refused, if they are.
    features: FeatureInput | None = None
    mrope: MropeInput | None = None
    # Only rank 0 has the rest.
    source: TowerSource | None = None
    tower: Tower | None = None
    working_bytes: int = 0  # What the tower's activations and the features may take, beside the weights.

    @contextlib.contextmanager
    def sizing_pool(self) -> Iterator[None]:
        """Adds the remedies that images offer to an error inside."""
        try:
            yield
        except StartupError as error:
            if not self.tower:
                raise
            flags = "--max-image-tokens and --image-cache-tokens lower that, and --no-images frees it with the tower"
            raise StartupError(f"{error}. Images reserve {format_size(self.working_bytes)}: {flags}") from error

    def step_inputs(self) -> dict[Hashable, StepInput]:
        inputs = {FEATURES: self.features, ROPE_POSITIONS: self.mrope}
        return {key: each for key, each in inputs.items() if each}


def load_vision(settings: WorkerSettings, folder: Path, decoder: Model, limits: Limits) -> RankVision:
    """A checkpoint whose tower cannot be loaded is still served for text. Call it before the pool is sized."""
    vision = _load_tower(settings, folder, decoder, limits)
    if vision.features is None and isinstance(decoder, Decoder):
        vision.features = FeatureInput(decoder.config.hidden_size, depth=0, mesh=decoder.mesh)
    return vision


def _load_tower(settings: WorkerSettings, folder: Path, decoder: Model, limits: Limits) -> RankVision:
    if not settings.images:
        return RankVision(refusal="the worker runs with --no-images")
    vision = RankVision()
    try:
        model_type = read_json(folder / "config.json").get("model_type", "")
        placeholders = read_placeholders(folder, model_type, settings.max_image_tokens)
        if placeholders is None:
            return RankVision(refusal="the model takes none")
        if not isinstance(decoder, Decoder):
            return RankVision(refusal="its text model has no family in kvrelay")
        _add_step_inputs(vision, placeholders, decoder, limits.max_rows)
        assert vision.features
        token_bytes = vision.features.width * decoder.dtype.itemsize
        vision.working_bytes = limits.max_step_tokens * token_bytes  # A step gathers its features.
        if decoder.mesh.rank == 0:
            is_dummy = settings.load_format == LoadFormat.DUMMY
            with TowerSource(folder, placeholders, decoder.device, decoder.dtype, dummy=is_dummy) as source:
                vision.source, vision.tower = source, build_tower(source)
            max_tokens = min(settings.image_cache_tokens, settings.max_model_len or decoder.config.max_position)
            vision.working_bytes += settings.image_cache_tokens * token_bytes + vision.tower.scratch_bytes(max_tokens)
            log.info("vision tower loaded", reserved=format_size(vision.working_bytes))
    except torch.OutOfMemoryError:
        raise StartupError(
            f"the vision tower does not fit on {decoder.device}; --no-images serves text alone"
        ) from None
    except Exception as error:  # transformers raises errors of many types for a config that it cannot follow.
        log.warning("images are off, since the vision tower cannot be loaded", reason=repr(error))
        refusal = "the worker could not load the model's vision tower; its log says why"
        # The other ranks load no tower and so cannot fail here, and a step broadcasts features as wide as theirs.
        return RankVision(refusal=refusal, features=vision.features)
    return vision


def _add_step_inputs(vision: RankVision, placeholders: Placeholders, decoder: Model, max_rows: int) -> None:
    config, depth = decoder.config, 0
    if isinstance(placeholders, QwenPlaceholders):
        attention = next(layer.mixer for layer in config.layers if isinstance(layer.mixer, AttentionConfig))
        num_frequencies = attention.rope.width(attention.head_dim) // 2
        if len(axes := placeholders.axes(num_frequencies)) != num_frequencies:
            raise StartupError(f"mrope_section does not add up to the RoPE's {num_frequencies} frequencies")
        if (depth := placeholders.depth) >= config.num_layers:
            raise StartupError(f"{depth} deepstack features need more than {config.num_layers} layers")
        vision.mrope = MropeInput(axes, max_rows, decoder.device)
    vision.features = FeatureInput(config.hidden_size, depth, decoder.mesh)


def _adapt_tower(
    adapters: DeviceSlots, source: TowerSource, adapter: Adapter
) -> contextlib.AbstractContextManager[None]:
    """The request holds its adapter in memory, so no file is read."""
    return adapters.read(adapter.id, adapter.path).tower.applied_to(source.modules)


class Images:
    """A worker's images, as its servicers and its live updates see them."""

    def __init__(self, vision: RankVision, registry: CollectorRegistry) -> None:
        self._vision, self._metrics = vision, ImageMetrics(registry)
        self._encoder: ImageEncoder | None = None
        self._hook: ImageHook | None = None

    def start(
        self,
        settings: WorkerSettings,
        engine: Engine,
        store: StoreClient,
        key_space: Callable[[], bytes],
        *,
        features: RowFeatures | None,
        grids: RowGrids | None,
        adapters: DeviceSlots | None,
    ) -> None:
        """Adds the hook, if there is a tower. It must come after the prefetcher, which decides a sequence's hit."""
        source, tower = self._vision.source, self._vision.tower
        if source is None or tower is None:
            return
        assert features and self._vision.features
        tails = None
        if settings.prefix_cache and store.is_wanted:
            tails = StoredTails(store, key_space, settings.page_size, self._vision.features.width, source.dtype)
        adapt = partial(_adapt_tower, adapters, source) if adapters else None
        self._encoder = ImageEncoder(tower, source.placeholders, tails, source.device, self._metrics, adapt)
        self._hook = ImageHook(
            engine,
            self._encoder,
            source.placeholders,
            features=features,
            grids=grids,
            cache_tokens=settings.image_cache_tokens,
            metrics=self._metrics,
        )
        engine.hooks.append(self._hook)

    def check(self, prompt: Prompt) -> None:
        """Any thread may call it."""
        if self._hook:
            self._hook.check(prompt)
        elif image_files(prompt):
            raise invalid(f"images are refused: {self._vision.refusal}")

    @property
    def tower_progress(self) -> int:
        """It rises while the tower runs. Any thread may read it."""
        return self._vision.source.num_matmuls if self._vision.source else 0

    def flush(self) -> None:
        """Forgets the features that are not in use. Call it on the step loop."""
        if self._hook:
            self._hook.cache.flush()

    def check_weights(self, folder: Path) -> None:
        if self._vision.source:
            self._vision.source.check_weights(folder)

    def reload_weights(self, folder: Path) -> None:
        if self._vision.source and self._encoder and self._hook:
            with self._encoder.changing_weights():
                self._vision.source.reload_weights(folder)
            self._hook.cache.forget_all()
