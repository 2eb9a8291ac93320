"""A mixture of experts: a router sends each token to its `top_k` best gated MLPs, and weighs their results."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.routing import ExpertGroups, RouterArgs, Scoring, SwigluClamp
from kvrelay.shared.models.expert_projection import ExpertProjection
from kvrelay.shared.models.layers.block import FeedForward, FeedForwardConfig
from kvrelay.shared.models.layers.expert_layouts import ExpertShard, Layout, SeparateExperts, StackedExperts, mlp_pieces
from kvrelay.shared.models.layers.mlp import MlpConfig, run_mlp
from kvrelay.shared.models.projection import Projection, Split
from kvrelay.shared.models.quantization.formats import Format, Int4Format, block_size

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import Batch
    from kvrelay.shared.kernels.expert_formats.matrices import ExpertWeights
    from kvrelay.shared.models.weights.checkpoint import Checkpoint
    from kvrelay.shared.models.weights.loader import WeightLoader

_ALIGNED_LOGITS = 16  # cuBLAS is slow with an odd number of outputs.


@dataclass(frozen=True, kw_only=True)
class SharedExpertConfig:
    """An MLP that every token goes through, besides its chosen experts."""

    name: str  # This is its module's name within the layer.
    inner_size: int
    gate: str | None = None  # If given, the sigmoid of this module's one output weighs the result.

    @property
    def modules(self) -> tuple[str, str, str]:
        return f"{self.name}.gate_proj", f"{self.name}.up_proj", f"{self.name}.down_proj"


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
    bias: bool = False  # The routed experts' projections have biases.
    clamp: SwigluClamp | None = None  # If given, it takes the place of the activation.

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError(f"num_experts_per_tok is {self.top_k}, but there are {self.num_experts} experts")
        if self.logit_bias and self.shared and self.shared.gate:
            raise ValueError("a router with a bias cannot also gate a shared expert")
        if groups := self.groups:
            size, remainder = divmod(self.num_experts, groups.number)
            if remainder or size < groups.ranked_by:
                raise ValueError(f"n_group is {groups.number}, which does not suit {self.num_experts} experts")
            if groups.kept > groups.number or groups.kept * size < self.top_k:
                raise ValueError(f"topk_group is {groups.kept}, of {groups.number} groups of {size} experts")

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        """Only the shared expert's. Adapters change neither the router nor the routed experts."""
        if self.shared is None:
            return {}
        mlp = MlpConfig(inner_size=self.shared.inner_size, activation=self.activation, name=self.shared.name)
        return mlp.projections(hidden_size)

    def num_parameters(self, hidden_size: int) -> int:
        shared = 3 * self.shared.inner_size if self.shared else 0
        return hidden_size * (self.num_experts * (3 * self.inner_size + 1) + shared)

    def build(self, weights: WeightLoader) -> Experts:
        return Experts(self, weights)


class _Formats(NamedTuple):
    """The formats of the routed experts' two projections. None stands for floats."""

    gate_up: Format | None
    down: Format | None


class Experts(FeedForward):
    """Owns one rank's weights: the whole router, and either a shard of each expert's inner size or some whole experts.

    Every rank routes every token, and makes the same choices. Where it can, the shared expert is cut into pieces of a
    routed expert's size, which every token chooses. It then costs no kernels of its own. Otherwise it is the block's
    `linears`.
    """

    def __init__(self, config: ExpertsConfig, weights: WeightLoader) -> None:
        self._config, self._itemsize = config, weights.dtype.itemsize
        layout = _find_layout(config, weights)
        formats = _formats_of(layout, weights)
        shard = _choose_shard(config, weights, formats.down)
        num_shared = _count_shared(config, weights, shard, formats)
        self._experts = _build_experts(config, weights, layout, shard, formats, num_shared)
        super().__init__(dataclasses.replace(config, shared=None) if num_shared else config, weights)

        in_float32 = weights.in_float32()
        routing = in_float32 if config.float32_logits else weights
        self._router_weight = _build_router_weight(config, layout.router, routing)
        self._router_bias = routing.whole(f"{layout.router}.bias", config.num_experts) if config.logit_bias else None
        self._router = RouterArgs(
            num_experts=config.num_experts,
            top_k=config.top_k,
            renormalize=config.renormalize,
            scoring=config.scoring,
            groups=config.groups,
            choice_bias=in_float32.whole(config.choice_bias, config.num_experts) if config.choice_bias else None,
            scale=config.routed_scale,
            expert_scales=in_float32.whole(config.expert_scales, config.num_experts) if config.expert_scales else None,
            num_shared=num_shared,
            gates_shared=bool(config.shared and config.shared.gate),
            part=shard.experts if len(shard.experts) < config.num_experts else None,
            usage=weights.expert_usage(len(shard.experts)),
        )

    def forward(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        """The experts are chosen by `router_input`, if it is given, and otherwise by x."""
        rows = None if batch.has_outputs_only else batch.rows
        routed_on = x if router_input is None else router_input
        logits = self.kernels.router_logits(routed_on, self._router_weight, self._router_bias)
        parts = self.kernels.run_experts(x, logits, rows, self._router, self._experts)
        if self.linears:
            shared = run_mlp(self.linears, x, self._config.activation, batch).sum(0)
            if self._router.gates_shared:
                # The CPU would vectorize all of a contiguous column except its tail, which rounds differently.
                shared *= logits.sum(0)[:, self._config.num_experts, None].sigmoid()
            parts[0] += shared
        return parts

    def scratch_bytes(self, num_tokens: int) -> int:
        routed = self.kernels.experts_scratch_bytes(num_tokens, self._itemsize, self._router, self._experts)
        config, hidden = self._config, self._router_weight.shape[1]
        widened = 4 * hidden if config.float32_logits else 0
        shared = (3 * config.shared.inner_size + 2 * hidden) * self._itemsize if config.shared and self.linears else 0
        return routed + num_tokens * (widened + shared)


def _find_layout(config: ExpertsConfig, weights: WeightLoader) -> Layout:
    first = config.layouts[0]
    if not weights.checkpoint.is_dummy:
        return next((layout for layout in config.layouts if _is_stored_as(layout, config, weights)), first)
    # Dummy stacks are made in far fewer calls, but only separate experts can be int4.
    formats = _formats_of(first, weights)
    kind = SeparateExperts if any(isinstance(each, Int4Format) for each in formats) else StackedExperts
    suitable = (each for each in config.layouts if isinstance(each, kind) and _formats_of(each, weights) == formats)
    return next(suitable, first)


def _is_stored_as(layout: Layout, config: ExpertsConfig, weights: WeightLoader) -> bool:
    """Where a family has a stack both as it is and transposed, the shapes tell the two apart."""
    if not any(map(weights.has, layout.identifying_tensors)):
        return False
    if isinstance(layout, StackedExperts) and layout._replace(is_transposed=not layout.is_transposed) in config.layouts:
        hidden, inner = weights.hidden_size, config.inner_size
        expected = [(2 * inner, hidden), (hidden, inner)]
        stored = [weights.checkpoint.shape(weights.prefix + name)[1:] for name in layout.modules()]
        return (stored == expected) != layout.is_transposed
    return True


def _formats_of(layout: Layout, weights: WeightLoader) -> _Formats:
    gate_up, down = layout.modules()
    return _Formats(weights.format_of(gate_up), weights.format_of(down))


def _choose_shard(config: ExpertsConfig, weights: WeightLoader, down: Format | None) -> ExpertShard:
    """Experts stay whole if that was asked for, or if shards of them would cut the blocks that share a scale."""
    mesh, experts, inner = weights.mesh, range(config.num_experts), range(config.inner_size)
    block_inputs = block_size(down, config.inner_size) if down else 1
    cuts_blocks = any(config.inner_size * rank // mesh.size % block_inputs for rank in range(mesh.size))
    cuts_blocks |= config.inner_size < mesh.size
    if not (weights.keeps_experts_whole or cuts_blocks):
        inner = inner[mesh.shard(config.inner_size)]
    elif config.num_experts >= mesh.size:
        experts = experts[mesh.shard(config.num_experts)]
    else:
        raise StartupError(f"the model's {config.num_experts} experts cannot be divided whole among {mesh.size} ranks")
    return ExpertShard(config.num_experts, weights.hidden_size, config.inner_size, experts, inner)


def _count_shared(config: ExpertsConfig, weights: WeightLoader, shard: ExpertShard, formats: _Formats) -> int:
    """How many routed experts the shared one amounts to, or 0 if it cannot run as they do."""
    if config.shared is None or config.bias or config.clamp or weights.takes_adapters:
        return 0
    count, remainder = divmod(config.shared.inner_size, config.inner_size)
    gate, up, down = map(weights.format_of, config.shared.modules)
    has_their_formats = gate == up == formats.gate_up and down == formats.down
    if remainder or not has_their_formats or len(shard.experts) < config.num_experts:
        return 0
    blocks = [block_size(each, config.shared.inner_size) for each in formats if each]
    return 0 if count > 1 and any(config.inner_size % block for block in blocks) else count


def _build_experts(
    config: ExpertsConfig,
    weights: WeightLoader,
    layout: Layout,
    shard: ExpertShard,
    formats: _Formats,
    num_shared: int,
) -> ExpertWeights:
    gate_up, down = layout.pieces(shard)
    hidden, inner, num_own = weights.hidden_size, len(shard.inner), len(shard.experts)
    if config.shared is not None:
        for index in range(num_shared):
            own = range(index * config.inner_size, config.shared.inner_size)[shard.inner.start : shard.inner.stop]
            pieces = mlp_pieces(config.shared.modules, hidden, config.shared.inner_size, own, num_own + index)
            gate_up += pieces.gate_up
            down += pieces.down
    if num_own < config.num_experts:
        everything = layout.pieces(shard._replace(experts=range(config.num_experts)))
        others = {piece.name for pieces in everything for piece in pieces} - {piece.name for piece in gate_up + down}
        weights.leave_to_other_ranks(others)
    count, adds_bias = num_own + num_shared, shard.inner.start == 0
    return weights.experts(
        ExpertProjection(
            experts=count, outputs=2 * inner, inputs=hidden, format=formats.gate_up, pieces=gate_up, bias=config.bias
        ),
        ExpertProjection(
            experts=count,
            outputs=hidden,
            inputs=inner,
            format=formats.down,
            pieces=down,
            bias=config.bias,
            adds_bias=adds_bias,
        ),
        config.activation,
        config.clamp,
    )


def _build_router_weight(config: ExpertsConfig, router: str, weights: WeightLoader) -> Tensor:
    """A row for each expert, and then one for the shared expert's gate, if it has one."""
    modules, rows = {router: config.num_experts}, config.num_experts
    if config.shared and config.shared.gate:
        modules[config.shared.gate] = 1
        rows += _ALIGNED_LOGITS - rows % _ALIGNED_LOGITS
    weight = weights.empty(rows, weights.hidden_size).zero_()
    first = 0
    for module, outputs in modules.items():
        _load_as_floats(weight[first : first + outputs], module, weights)
        first += outputs
    return weight


def _load_as_floats(target: Tensor, module: str, weights: WeightLoader) -> None:
    """A few tools quantize routers too."""
    (outputs, inputs), name = target.shape, f"{weights.prefix}{module}.weight"
    packed = weights.linear(Projection(inputs, {module: outputs}, Split.NONE)) if weights.format_of(module) else None

    def load(checkpoint: Checkpoint) -> None:
        target.copy_(packed.dequantized() if packed else checkpoint.read(name, (outputs, inputs)))

    weights.on_load(load)
