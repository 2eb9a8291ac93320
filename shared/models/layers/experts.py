"""A mixture of experts: a router sends each token to its `top_k` best gated MLPs, and weighs their results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.routing import ExpertGroups, RouterArgs, Scoring
from kvrelay.shared.models.layers.block import FeedForward, FeedForwardConfig
from kvrelay.shared.models.layers.expert_layouts import Layout, StackedExperts
from kvrelay.shared.models.layers.mlp import MlpConfig
from kvrelay.shared.models.projection import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import Batch
    from kvrelay.shared.models.weights.checkpoint import Checkpoint
    from kvrelay.shared.models.weights.loader import WeightLoader


@dataclass(frozen=True, kw_only=True)
class SharedExpertConfig:
    """An MLP that every token goes through, besides its chosen experts."""

    name: str  # This is its module's name within the layer.
    inner_size: int
    gate: str | None = None  # If given, the sigmoid of this module's one output weighs the result.


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(FeedForwardConfig):
    """One layer's router and experts."""

    num_experts: int
    top_k: int
    inner_size: int  # This is the size of one expert.
    activation: Activation
    renormalize: bool  # The chosen experts' scores are scaled to sum to 1.
    layouts: tuple[Layout, ...]  # The ways in which this family's checkpoints hold them.
    scoring: Scoring = Scoring.SOFTMAX
    float32_logits: bool = False  # The router keeps its weight and computes in float32, whatever the model's dtype.
    logit_bias: bool = False
    choice_bias: str | None = None  # The name of a tensor that is added to the scores for the choice alone.
    groups: ExpertGroups | None = None
    routed_scale: float = 1.0  # It multiplies the chosen experts' weights, after any renormalizing.
    expert_scales: str | None = None  # The name of a tensor that does the same, with a number for each expert.
    shared: SharedExpertConfig | None = None

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError(f"num_experts_per_tok is {self.top_k}, but there are {self.num_experts} experts")
        if groups := self.groups:
            size, remainder = divmod(self.num_experts, groups.count)
            if remainder or size < groups.ranked_by:
                raise ValueError(f"n_group is {groups.count}, which does not suit {self.num_experts} experts")
            if groups.kept > groups.count or groups.kept * size < self.top_k:
                raise ValueError(f"topk_group is {groups.kept}, of {groups.count} groups of {size} experts")

    @property
    def shared_mlp(self) -> MlpConfig | None:
        if self.shared is None:
            return None
        return MlpConfig(inner_size=self.shared.inner_size, activation=self.activation, name=self.shared.name)

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        return {}  # Adapters change neither the router nor the experts.

    def num_parameters(self, hidden_size: int) -> int:
        shared = 3 * self.shared.inner_size if self.shared else 0
        return hidden_size * (self.num_experts * (3 * self.inner_size + 1) + shared)

    def build(self, weights: WeightLoader) -> Experts:
        return Experts(self, weights)


class Router:
    """Owns the router's tensors. Every rank has all of them, and so makes the same choices."""

    def __init__(self, config: ExpertsConfig, name: str, weights: WeightLoader) -> None:
        self._kernels, experts = weights.kernels, config.num_experts
        exact = weights.in_float32()
        own = exact if config.float32_logits else weights
        self._weight = own.whole(f"{name}.weight", experts, weights.hidden_size)
        self._bias = own.whole(f"{name}.bias", experts) if config.logit_bias else None
        self.args = RouterArgs(
            top_k=config.top_k,
            renormalize=config.renormalize,
            scoring=config.scoring,
            groups=config.groups,
            choice_bias=exact.whole(config.choice_bias, experts) if config.choice_bias else None,
            scale=config.routed_scale,
            expert_scales=exact.whole(config.expert_scales, experts) if config.expert_scales else None,
        )

    def logits(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x.to(self._weight.dtype), self._weight, self._bias)


class Experts(FeedForward):
    """Owns one rank's weights: the whole router, and a shard of each expert's inner size."""

    def __init__(self, config: ExpertsConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights)
        self._config, self._prefix = config, weights.prefix
        self._inner = weights.mesh.shard(config.inner_size)
        self._names = next((names for names in config.layouts if self._is_in(names, weights)), config.layouts[0])
        hidden, inner = weights.hidden_size, weights.mesh.shard_size(config.inner_size)
        self._router = Router(config, self._names.router, weights)
        self._gate_up = weights.empty(config.num_experts, 2 * inner, hidden)
        self._down = weights.empty(config.num_experts, hidden, inner)
        weights.on_load(self._load)
        self._shared = config.shared_mlp.build(weights) if config.shared_mlp else None
        gate = config.shared.gate if config.shared else None
        self._shared_gate = weights.whole(f"{gate}.weight", 1, hidden) if gate else None

    def forward(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        """The experts are chosen by `router_input`, if it is given, and otherwise by x."""
        rows = None if batch.has_outputs_only else batch.rows
        logits = self._router.logits(x if router_input is None else router_input)
        expert_ids, weights = self.kernels.route(logits, rows, self._router.args)
        parts = self.kernels.run_experts(x, expert_ids, weights, self._gate_up, self._down, self._config.activation)
        if self._shared is not None:
            shared = self._shared.forward(x, batch).sum(0)
            parts[0] += shared if self._shared_gate is None else shared * (x @ self._shared_gate.T).sigmoid()
        return parts

    def scratch_bytes(self, num_tokens: int) -> int:
        num_experts, hidden, inner = self._down.shape
        router_bytes = 4 * num_tokens * num_experts * 4  # Logits, probabilities and their ranking, in 32 bits.
        shared_bytes = self._shared.scratch_bytes(num_tokens) if self._shared else 0
        itemsize = self._down.element_size()
        routed_bytes = self.kernels.experts_scratch_bytes(num_tokens, self._config.top_k, hidden, inner, itemsize)
        return router_bytes + shared_bytes + routed_bytes

    @staticmethod
    def _is_in(names: Layout, weights: WeightLoader) -> bool:
        return weights.has(names.down if isinstance(names, StackedExperts) else f"{names.down.format(0)}.weight")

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
            gate, up, down = (f"{prefix}{name.format(expert)}.weight" for name in (names.gate, names.up, names.down))
            gates[expert].copy_(checkpoint.read(gate, (inner, hidden), (shard,)))
            ups[expert].copy_(checkpoint.read(up, (inner, hidden), (shard,)))
            self._down[expert].copy_(checkpoint.read(down, (hidden, inner), (everything, shard)))
