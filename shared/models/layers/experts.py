"""A mixture of experts: a router sends each token to its `top_k` best gated MLPs, and weighs their results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.models.layers.block import FeedForward, FeedForwardConfig
from kvrelay.shared.models.projection import Projection, Split

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import Batch
    from kvrelay.shared.models.weights.checkpoint import Checkpoint
    from kvrelay.shared.models.weights.loader import WeightLoader


class SeparateExperts(NamedTuple):
    """The names in a checkpoint that has tensors for each expert. `{}` stands for the expert's number."""

    router: str
    gate: str
    up: str
    down: str


class StackedExperts(NamedTuple):
    """The names in a checkpoint that holds [experts, gate and up, hidden] and [experts, hidden, inner]."""

    router: str
    gate_up: str
    down: str


TRANSFORMERS_LAYOUT = StackedExperts("mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
"""How transformers holds most families in memory, and saves them if told not to use their original format."""


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(FeedForwardConfig):
    """One layer's router and experts."""

    num_experts: int
    top_k: int
    inner_size: int  # This is the size of one expert.
    activation: Activation
    renormalize: bool  # The chosen experts' probabilities are scaled to sum to 1.
    layouts: tuple[SeparateExperts | StackedExperts, ...]  # The ways in which this family's checkpoints hold them.

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError(f"num_experts_per_tok is {self.top_k}, but there are {self.num_experts} experts")

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        return {}  # Adapters change neither the router nor the experts.

    def num_parameters(self, hidden_size: int) -> int:
        return self.num_experts * hidden_size * (3 * self.inner_size + 1)

    def build(self, weights: WeightLoader) -> Experts:
        return Experts(self, weights)


class Experts(FeedForward):
    """Owns one rank's weights: the whole router, and a shard of each expert's inner size."""

    def __init__(self, config: ExpertsConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        self._config, self._prefix = config, weights.prefix
        self._inner = weights.mesh.shard(config.inner_size)
        self._names = next((names for names in config.layouts if self._is_in(names, weights)), config.layouts[0])
        hidden, inner = weights.hidden_size, weights.mesh.shard_size(config.inner_size)
        self._router = weights.linear(Projection(hidden, {self._names.router: config.num_experts}, Split.NONE))
        self._gate_up = weights.empty(config.num_experts, 2 * inner, hidden)
        self._down = weights.empty(config.num_experts, hidden, inner)
        weights.on_load(self._load)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config = self._config
        rows = None if batch.has_outputs_only else batch.rows
        expert_ids, weights = self.kernels.route(self._router(x, batch), rows, config.top_k, config.renormalize)
        return self.kernels.run_experts(x, expert_ids, weights, self._gate_up, self._down, config.activation)

    def scratch_bytes(self, num_tokens: int) -> int:
        num_experts, hidden, inner = self._down.shape
        router_bytes = 4 * num_tokens * num_experts * 4  # Logits, probabilities and their ranking, in 32 bits.
        itemsize = self._down.element_size()
        return router_bytes + self.kernels.experts_scratch_bytes(
            num_tokens, self._config.top_k, hidden, inner, itemsize
        )

    @staticmethod
    def _is_in(names: SeparateExperts | StackedExperts, weights: WeightLoader) -> bool:
        return weights.has(names.down.format(0))

    def _load(self, checkpoint: Checkpoint) -> None:
        names, prefix, shard = self._names, self._prefix, self._inner
        num_experts, hidden, _ = self._down.shape
        inner, everything = self._config.inner_size, slice(None)
        gates, ups = self._gate_up.chunk(2, dim=1)
        if isinstance(names, StackedExperts):
            shape = num_experts, 2 * inner, hidden
            up_shard = slice(inner + shard.start, inner + shard.stop)
            gates.copy_(checkpoint.read(prefix + names.gate_up, shape, (everything, shard)))
            ups.copy_(checkpoint.read(prefix + names.gate_up, shape, (everything, up_shard)))
            shape = num_experts, hidden, inner
            self._down.copy_(checkpoint.read(prefix + names.down, shape, (everything, everything, shard)))
            return
        for expert in range(num_experts):
            gate, up, down = (prefix + name.format(expert) for name in (names.gate, names.up, names.down))
            gates[expert].copy_(checkpoint.read(gate, (inner, hidden), (shard,)))
            ups[expert].copy_(checkpoint.read(up, (inner, hidden), (shard,)))
            self._down[expert].copy_(checkpoint.read(down, (hidden, inner), (everything, shard)))
