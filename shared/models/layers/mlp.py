"""The gated MLP: down(activation(gate(x)) × up(x))."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.models.layers.block import FeedForward, FeedForwardConfig
from kvrelay.shared.models.projection import Projection, Split

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import Batch
    from kvrelay.shared.models.weights.linear import Linear
    from kvrelay.shared.models.weights.loader import WeightLoader


@dataclass(frozen=True, kw_only=True)
class MlpConfig(FeedForwardConfig):
    """One layer's MLP, with the inner size of all ranks."""

    inner_size: int
    activation: Activation
    bias: bool = False
    name: str = "mlp"  # This is its module's name within the layer.

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        segments = {f"{self.name}.gate_proj": self.inner_size, f"{self.name}.up_proj": self.inner_size}
        return {
            "gate_up": Projection(hidden_size, segments, Split.OUTPUTS, self.bias),
            "down": Projection(self.inner_size, {f"{self.name}.down_proj": hidden_size}, Split.INPUTS, self.bias),
        }

    def build(self, weights: WeightLoader) -> Mlp:
        return Mlp(self, weights)


class Mlp(FeedForward):
    """Owns one rank's shard of the fused gate and up projection, and of the down projection."""

    def __init__(self, config: MlpConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        self._config, self._itemsize = config, weights.dtype.itemsize

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return run_mlp(self.linears, x, self._config.activation, batch)

    def scratch_bytes(self, num_tokens: int) -> int:
        return 3 * num_tokens * self._config.inner_size * self._itemsize


def run_mlp(linears: dict[str, Linear], x: Tensor, activation: Activation, batch: Batch) -> Tensor:
    """`linears` are those of `MlpConfig.projections`."""
    return linears["down"](linears["gate_up"].gated(x, activation, batch), batch)
