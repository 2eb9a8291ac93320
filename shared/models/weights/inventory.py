"""What a checkpoint must have in common with the loaded one, so that it fits the same tensors and the same graphs."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.tensor_names import TensorNames
from kvrelay.shared.models.weights.checkpoint import FLOAT_TYPES, Checkpoint

_HEAD = "lm_head.weight"
_KV_SCALE = re.compile(r"\.self_attn\.(k|v|kv)_scale$")
_MAX_NAMED = 3


class _Layout(NamedTuple):
    storage: str  # All types of floats are one, since loading converts them.
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.storage} of shape {list(self.shape)}"


@dataclass(frozen=True)
class Inventory:
    """The tensors that the text model reads, by their names in the base model, and the values that kernels bake in."""

    layouts: dict[str, _Layout]
    kv_scales: dict[str, float]

    @classmethod
    def of(cls, folder: Path, names: TensorNames) -> "Inventory":
        checkpoint = Checkpoint(folder, names)
        layouts = {
            name: _Layout("floats" if entry.dtype in FLOAT_TYPES else entry.dtype, entry.shape)
            for name, entry in checkpoint.entries().items()
        }
        return cls(layouts, {name: checkpoint.read_scale(name) for name in layouts if _KV_SCALE.search(name)})

    def check_replaces(self, loaded: "Inventory", *, is_head_optional: bool) -> None:
        """A model with tied embeddings may be saved with or without its output layer."""
        optional = {_HEAD} if is_head_optional else set()
        extra = self.layouts.keys() - loaded.layouts.keys() - optional
        if missing := loaded.layouts.keys() - self.layouts.keys() - optional:
            instead = f"; instead it has {_some(extra)}" if extra else ""
            raise StartupError(f"it lacks tensors that the loaded checkpoint has: {_some(missing)}{instead}")
        if extra:
            raise StartupError(f"it has tensors that the loaded checkpoint lacks: {_some(extra)}")
        for name, layout in self.layouts.items():
            if layout != loaded.layouts.get(name, layout):
                raise StartupError(f"its {name} is {layout}, but the loaded one is {loaded.layouts[name]}")
        if changed := {name for name, scale in self.kv_scales.items() if scale != loaded.kv_scales[name]}:
            raise StartupError(f"it has other KV scales, which are constants of the kernels: {_some(changed)}")


def _some(names: set[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(sorted(names)[:_MAX_NAMED]) + more
