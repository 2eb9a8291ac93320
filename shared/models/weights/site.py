"""Where some of one rank's weights come from, and where they go."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvrelay.shared.kernels.protocol import Kernels
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.quantization.formats import Format, Fp8Format
from kvrelay.shared.models.quantization.rules import Quantization, is_gate
from kvrelay.shared.models.weights.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class WeightSite:
    """All that a format needs to build itself. Names are relative to `prefix`."""

    checkpoint: Checkpoint  # While the model is built, it is asked only for layouts and for single numbers.
    kernels: Kernels
    mesh: Mesh
    device: torch.device
    dtype: torch.dtype
    quantization: Quantization = field(default_factory=Quantization)
    prefix: str = ""
    loads: list[Callable[[Checkpoint], None]] = field(default_factory=list)  # All prefixes share the list.

    def has(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def format_of(self, module: str) -> Format | None:
        """The format of a module, or of a stack of experts. None stands for floats."""
        module = self.prefix + module
        described = self.quantization.format_of(module)
        if self.checkpoint.is_dummy or (isinstance(described, Fp8Format) and described.at_load):
            return None if is_gate(module) else described
        # Tools leave out more than their skip lists say, such as routers. Any scales of those would stay unread.
        is_float = self.checkpoint.holds_floats(f"{module}.weight") or self.checkpoint.holds_floats(module)
        return None if is_float else described

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype or self.dtype)

    def on_load(self, load: Callable[[Checkpoint], None]) -> None:
        self.loads.append(load)
