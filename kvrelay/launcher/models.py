"""Fetches the models. Children get folders, so that they download nothing, and a restarted one cannot get a newer
revision."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.launcher.plan import extra_workers, worker_roles
from kvrelay.launcher.settings import UpSettings
from kvrelay.launcher.shares import PoolingWorker, Share, divide
from kvrelay.shared.encoders.description import describe
from kvrelay.shared.encoders.memory import device_bytes
from kvrelay.shared.engine.settings import LoadFormat
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.encoder_types import is_encoder
from kvrelay.shared.models.files import weight_files
from kvrelay.shared.models.source import resolve_model, split_revision
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.vision.footprint import vision_bytes
from kvrelay.shared.worker.machine import Gpu

log = Logger(__name__)


@dataclass(frozen=True)
class Fetched:
    settings: UpSettings  # These name folders, and give each model the name that the user gave it.
    config: ModelConfig | None  # It is None if --model is an encoder.

    def shares(self, gpus: list[Gpu], cores: int) -> list[Share]:
        """One for each of `worker_roles`, and then for each of `extra_workers`."""
        settings, roles = self.settings, worker_roles(self.settings)
        extras = extra_workers(settings)
        pooling = [_pooling_worker(Path(extra.model), extras.count(extra)) for extra in extras]
        if not self.config:
            pooling = [_pooling_worker(Path(settings.model), len(roles)) for _ in roles] + pooling
            roles = []
        return divide(settings, self.config, roles, gpus, cores, pooling, self._vision_bytes())

    def _vision_bytes(self) -> int:
        settings = self.settings
        if not self.config or not settings.images:
            return 0
        return vision_bytes(
            Path(settings.model),
            hidden_size=self.config.hidden_size,
            itemsize=4 if settings.dtype == "float32" else 2,
            cache_tokens=settings.image_cache_tokens,
            max_image_tokens=settings.max_image_tokens,
        )


def fetch_models(settings: UpSettings) -> Fetched:
    has_weights = settings.load_format != LoadFormat.DUMMY
    log.info("fetching the model", model=settings.model)
    folder = resolve_model(settings.model, settings.revision, weights=False)
    config = None if is_encoder(folder) else load_config(folder, settings.quantization)
    if has_weights and worker_roles(settings):
        weight_files(folder := resolve_model(settings.model, settings.revision, weights=True))
    changes: dict[str, Any] = {
        "model": str(folder),
        "tokenizer": settings.tokenizer and str(resolve_model(settings.tokenizer, None, weights=False)),
        "served_model_name": settings.served_model_name or settings.model,
    }
    if not config:  # An encoder has no pages to hand over or to store.
        changes |= {"prefill_workers": 0, "store": settings.store or "none"}
    if settings.draft_model and worker_roles(settings):
        changes["draft_model"] = _fetch_drafter(settings.draft_model, has_weights=has_weights)
    running_here = extra_workers(settings)
    for extra in settings.extra_models():
        log.info(f"fetching the {extra.purpose} model", model=extra.model)
        try:
            folder = resolve_model(extra.model, extra.revision, weights=False)
            _check_servable(folder)
            if has_weights and extra in running_here:
                weight_files(folder := resolve_model(extra.model, extra.revision, weights=True))
        except StartupError as error:
            raise StartupError(f"--{extra.purpose}-model: {error}") from None
        changes |= {f"{extra.purpose}_model": str(folder), f"{extra.purpose}_model_name": extra.name}
    return Fetched(dataclasses.replace(settings, **changes), config)


def _check_servable(folder: Path) -> None:
    """Reads the model's JSON files as its worker will, so that it is refused before its weights are fetched."""
    if not is_encoder(folder):
        load_config(folder)
    describe(folder)


def _fetch_drafter(name: str, *, has_weights: bool) -> str:
    """Its folder. One without safetensors keeps its name, with which the worker says how to convert it."""
    log.info("fetching the drafter", model=name)
    try:
        folder = resolve_model(*split_revision(name), weights=has_weights)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from None
    return name if has_weights and not any(folder.glob("*.safetensors")) else str(folder)


def _pooling_worker(folder: Path, replicas: int) -> PoolingWorker:
    if is_encoder(folder):
        return PoolingWorker(encoder_bytes=device_bytes(folder), replicas=replicas)
    return PoolingWorker(config=load_config(folder), replicas=replicas)
