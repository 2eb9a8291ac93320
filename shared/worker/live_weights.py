"""The weights that a worker serves, and how others take their place in the same tensors.

A checkpoint is first checked, which takes long but disturbs no step, and then loaded, which stops the steps. The files
are watched from before the check until after the load, so a digest always names what is in the tensors.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch

from kvrelay.shared.cache.keys import key_space
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.files import weight_files
from kvrelay.shared.models.kind import ModelKind, read_kind
from kvrelay.shared.models.model import Model
from kvrelay.shared.models.source import resolve_model, split_revision
from kvrelay.shared.models.weights.digest import WeightsWatch
from kvrelay.shared.models.weights.finite import check_finite
from kvrelay.shared.models.weights.inventory import Inventory
from kvrelay.shared.models.weights.reloadable import Reloadable
from kvrelay.shared.worker.settings import WorkerSettings

_DUMMY_DIGEST = sha256(b"dummy").digest()
_FREE_FIELDS = {"dtype", "tensor_names"}  # These say only how a checkpoint stores its tensors.
_FIELD_NAMES = {"max_position": "context length", "tied_embeddings": "tie_word_embeddings"}  # As users know them.


class TornWeights(Exception):
    """A load failed midway, and the earlier weights could not be read again. The tensors hold no model."""


@dataclass(frozen=True)
class Weights:
    """One checkpoint's content, and the names that it has on this worker."""

    location: str
    folder: Path
    watch: WeightsWatch | None  # Dummy weights have no files.
    digest: bytes  # Of the files alone.
    model_digest: bytes  # Of all that decides the KV.
    key_space: bytes


class LiveWeights:
    """Owns `current`, which any thread may read. `check` is for a helper thread, and `load` for the step loop."""

    def __init__(
        self,
        settings: WorkerSettings,
        model: Model,
        folder: Path,
        kind: ModelKind,
        watch: WeightsWatch | None,
        model_digest: Callable[[bytes | None], bytes],
    ) -> None:
        """Make it once all ranks have loaded. `model_digest` takes the files' digest, or None for dummy weights."""
        self.parts: list[Reloadable] = []  # Start-up adds the model, and all else that holds weights of the checkpoint.
        self.refusal = ""  # Why no update is possible, if start-up knows a reason.
        self._settings, self._model, self._kind, self._model_digest = settings, model, kind, model_digest
        self._inventory = Inventory.of(folder, model.tensor_names) if watch else None
        self.current = self._identify(settings.model, folder, watch)
        self.first_digest = self.current.digest

    def check(self, location: str, allowed_folders: Sequence[str] = ()) -> Weights:
        """Raises StartupError unless the checkpoint can take the place of the current one. It may download it."""
        if self._inventory is None:
            raise StartupError("the worker runs with --load-format dummy; start it on a checkpoint")
        if self.refusal:
            raise StartupError(self.refusal)
        model, revision = split_revision(location)
        is_from_hub = not Path(model).is_dir()
        try:
            folder = resolve_model(model, revision, weights=False)
            if allowed_folders and not is_from_hub:
                _check_confined(folder, allowed_folders)
            self._check_description(folder)
            folder = resolve_model(model, revision, weights=True)
            if allowed_folders and is_from_hub:
                _check_index_stays_inside(folder)
            watch = WeightsWatch.once_settled(folder)
            if allowed_folders and not is_from_hub:
                _check_confined(folder, allowed_folders)  # From here on, the watch notices a link that moves.
            names, is_tied = self._model.tensor_names, self._model.config.tied_embeddings
            Inventory.of(folder, names).check_replaces(self._inventory, is_head_optional=is_tied)
            check_finite(folder, names)
            for part in self.parts:
                part.check_weights(folder)
        except OSError as error:
            raise StartupError(f"cannot read {location}: {error}") from error
        return self._identify(location, folder, watch)

    def load(self, checked: Weights) -> None:
        """No sequence may be in the engine. After a StartupError the tensors hold the weights that they held."""
        assert checked.watch and self.current.watch
        checked.watch.check_unchanged()
        try:
            self._fill(checked.folder)
            checked.watch.check_unchanged()
        except Exception as error:  # Whatever has failed, some of the tensors may have been written.
            self._restore(error)
            raise StartupError(str(error)) from error
        self.current = checked

    def _restore(self, cause: Exception) -> None:
        assert self.current.watch
        try:
            self._fill(self.current.folder)
            self.current.watch.digest()
        except Exception as error:
            raise TornWeights(f"{cause}; and the earlier weights cannot be read again: {error}") from error

    def _fill(self, folder: Path) -> None:
        for part in self.parts:
            part.reload_weights(folder)
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)

    def _check_description(self, folder: Path) -> None:
        """A trainer need not save the tokenizer, but one that it saves must be the same."""
        config, ours = load_config(folder, self._settings.quantization), self._model.config
        kind = read_kind(folder, self._settings)
        if difference := kind.architecture_difference(self._kind, "the loaded checkpoint"):
            raise StartupError(f"it has {difference}")
        has_both_tokenizers = kind.tokenizer_digest and self._kind.tokenizer_digest
        if has_both_tokenizers and kind.tokenizer_digest != self._kind.tokenizer_digest:
            raise StartupError(
                "it has another tokenizer, whose tokens or their ids differ from the loaded one's; "
                "if the model was not trained on the difference, leave the tokenizer's files out"
            )
        for field in dataclasses.fields(ours):
            new, loaded = getattr(config, field.name), getattr(ours, field.name)
            if field.name not in _FREE_FIELDS and new != loaded:
                values = f": {new}, not {loaded}" if isinstance(new, int | float) else ""
                name = _FIELD_NAMES.get(field.name, field.name)
                raise StartupError(f"its config.json differs from the loaded checkpoint's in its {name}{values}")

    def _identify(self, location: str, folder: Path, watch: WeightsWatch | None) -> Weights:
        settings, digest = self._settings, watch.digest() if watch else None
        model_digest = self._model_digest(digest)
        return Weights(
            location=location,
            folder=folder,
            watch=watch,
            digest=digest or _DUMMY_DIGEST,
            model_digest=model_digest,
            key_space=key_space(model_digest, settings.dtype, settings.kv_cache_dtype, settings.page_size),
        )


def _check_confined(folder: Path, allowed_folders: Sequence[str]) -> None:
    """A link or an index could lead out of the folder. The index is itself checked before it is read."""

    def check(paths: list[Path]) -> None:
        for path in paths:
            if not any(map(path.resolve().is_relative_to, allowed_folders)):
                raise StartupError(f"its {path.name} lies outside the folders that weights may be loaded from")

    check([folder, *folder.iterdir()])
    check(weight_files(folder))


def _check_index_stays_inside(snapshot: Path) -> None:
    """The hub's cache makes a snapshot's links, but the repository's author writes the names in its index."""
    for path in weight_files(snapshot):
        if not Path(os.path.normpath(path)).is_relative_to(os.path.normpath(snapshot)):
            raise StartupError(f"its {path.name} lies outside the repository")
