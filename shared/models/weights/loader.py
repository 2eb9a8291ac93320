"""How blocks get their weights: each takes empty tensors while the model is built, and says how to fill them.

Loading writes in place, so CUDA graphs that were captured over the tensors stay valid through a later load.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvrelay.shared.kernels.protocol import Kernels
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.projection import Projection
from kvrelay.shared.models.quantization.formats import Format, Fp8Format
from kvrelay.shared.models.quantization.rules import Quantization, is_gate
from kvrelay.shared.models.rope import Rope
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.frequencies import rope_frequencies
from kvrelay.shared.models.weights.linear import DenseLinear, Linear


@dataclass(frozen=True, kw_only=True)
class WeightLoader:
    """Makes one rank's tensors. Names are relative to `prefix`."""

    checkpoint: Checkpoint  # While the model is built, it is asked only which tensors it has, and for single numbers.
    kernels: Kernels
    mesh: Mesh
    device: torch.device
    dtype: torch.dtype
    hidden_size: int
    norm_eps: float
    norm_offset: float
    quantization: Quantization = field(default_factory=Quantization)
    prefix: str = ""
    loads: list[Callable[[Checkpoint], None]] = field(default_factory=list)  # All prefixes share the list.

    def within(self, name: str) -> "WeightLoader":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def in_float32(self) -> "WeightLoader":
        """A loader whose tensors are float32, whatever the model's dtype."""
        return dataclasses.replace(self, dtype=torch.float32)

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

    def rounded(self, scale: float) -> float:
        """An embedding's scale as it was in training, which is rounded to the model's dtype."""
        return torch.tensor(scale, dtype=self.dtype).item()

    def on_load(self, load: Callable[[Checkpoint], None]) -> None:
        self.loads.append(load)

    def linear(self, projection: Projection) -> Linear:
        linear = DenseLinear(projection, self)
        self.on_load(linear.load)
        return linear

    def whole(self, name: str, *shape: int) -> Tensor:
        """A tensor that is not sharded."""
        tensor = self.empty(*shape)

        def load(checkpoint: Checkpoint) -> None:
            tensor.copy_(checkpoint.read(self.prefix + name, shape))

        self.on_load(load)
        return tensor

    def norm(self, name: str, size: int) -> Tensor:
        """A norm's weight. It is float32, since adding the offset in half precision would round the weight away."""
        weight = torch.empty(size, device=self.device, dtype=torch.float32)

        def load(checkpoint: Checkpoint) -> None:
            weight.copy_(checkpoint.read(f"{self.prefix}{name}.weight", (size,))).add_(self.norm_offset)

        self.on_load(load)
        return weight

    def frequencies(self, rope: Rope, head_dim: int) -> Tensor:
        return rope_frequencies(rope, head_dim).to(self.device)

    def kv_scale(self, attention: str, which: str) -> float:
        """The scale of "k" or "v" in an fp8 pool. It is a constant of the kernels, and so is never loaded again."""
        names = (f"{attention}.{which}_scale", f"{attention}.kv_scale")
        return next((self.checkpoint.read_scale(self.prefix + name) for name in names if self.has(name)), 1.0)
