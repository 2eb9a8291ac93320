"""How blocks get their weights: each takes empty tensors while the model is built, and says how to fill them.

Loading writes in place, so CUDA graphs that were captured over the tensors stay valid through a later load.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.expert_formats.matrices import ExpertWeights
from kvrelay.shared.kernels.expert_usage import new_usage
from kvrelay.shared.kernels.routing import SwigluClamp
from kvrelay.shared.models.expert_projection import ExpertProjection
from kvrelay.shared.models.projection import Projection
from kvrelay.shared.models.rope import Rope
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.experts import build_matrices
from kvrelay.shared.models.weights.frequencies import rope_frequencies
from kvrelay.shared.models.weights.linear import Linear
from kvrelay.shared.models.weights.linear_choice import build_linear
from kvrelay.shared.models.weights.site import WeightSite


@dataclass(frozen=True, kw_only=True)
class WeightLoader(WeightSite):
    """Makes one rank's tensors. Names are relative to `prefix`."""

    hidden_size: int
    norm_eps: float
    norm_offset: float
    linears: list[Linear] = field(default_factory=list)  # All prefixes share the list.
    takes_adapters: bool = False  # Every projection must then be a `Linear`, for adapters to wrap.
    keeps_experts_whole: bool = False  # Each rank has some of the experts, and not a shard of each.
    usage_by_layer: dict[int, Tensor] = field(default_factory=dict)  # All prefixes share it; see `expert_usage`.

    def within(self, name: str) -> "WeightLoader":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def in_float32(self) -> "WeightLoader":
        """A loader whose tensors are float32, whatever the model's dtype."""
        return dataclasses.replace(self, dtype=torch.float32)

    def rounded(self, scale: float) -> float:
        """An embedding's scale as it was in training, which is rounded to the model's dtype."""
        return torch.tensor(scale, dtype=self.dtype).item()

    def linear(self, projection: Projection) -> Linear:
        self.linears.append(build_linear(projection, self))
        return self.linears[-1]

    def experts(
        self, gate_up: ExpertProjection, down: ExpertProjection, activation: Activation, clamp: SwigluClamp | None
    ) -> ExpertWeights:
        return ExpertWeights(
            gate_up=build_matrices(gate_up, self), down=build_matrices(down, self), activation=activation, clamp=clamp
        )

    def expert_usage(self, num_experts: int) -> Tensor:
        """New counts for the experts of the layer that the prefix names."""
        layer = int(self.prefix.split(".")[-2])  # The prefix ends like `layers.3.`.
        self.usage_by_layer[layer] = new_usage(num_experts, self.device)
        return self.usage_by_layer[layer]

    def leave_to_other_ranks(self, modules: set[str]) -> None:
        names = {self.prefix + module for module in modules}
        self.on_load(lambda checkpoint: checkpoint.skip_modules(names))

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

    def int32_table(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Constants that come from the config, and not from the checkpoint."""
        return torch.tensor(rows, device=self.device, dtype=torch.int32)

    def frequencies(self, rope: Rope, head_dim: int) -> Tensor:
        return rope_frequencies(rope, head_dim).to(self.device)

    def kv_scale(self, attention: str, which: str) -> float:
        """The scale of "k" or "v" in an fp8 pool. It is a constant of the kernels, and so is never loaded again."""
        names = (f"{attention}.{which}_scale", f"{attention}.kv_scale")
        return next((self.checkpoint.read_scale(self.prefix + name) for name in names if self.has(name)), 1.0)
