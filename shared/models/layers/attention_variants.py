"""Grouped-query attention with one step changed: gated results, norms over all heads, or queries scaled by position."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvrelay.shared.models.layers.attention import Attention, AttentionConfig
from kvrelay.shared.models.projection import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import AttentionArgs, Batch
    from kvrelay.shared.models.weights.loader import WeightLoader


@dataclass(frozen=True, kw_only=True)
class GatedAttentionConfig(AttentionConfig):
    """Each head's result is multiplied by the sigmoid of a gate, which follows that head's query in `q_proj`."""

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        projections = super().projections(hidden_size)
        qkv = projections["qkv"]
        segments = qkv.segments | {"self_attn.q_proj": 2 * self.num_heads * self.head_dim}
        return projections | {"qkv": qkv._replace(segments=segments)}

    def build(self, weights: WeightLoader, layer: int) -> Attention:
        return GatedAttention(self, weights, layer)


class GatedAttention(Attention):
    def _load_args(self, weights: WeightLoader) -> AttentionArgs:
        return dataclasses.replace(super()._load_args(weights), has_gates=True)

    def _attend(self, q: Tensor, queries: Any, parts: Tensor, batch: Batch) -> Tensor:
        return self.kernels.gate_heads(super()._attend(q, queries, parts, batch), parts, self._config.head_dim)


@dataclass(frozen=True, kw_only=True)
class WideNormAttentionConfig(AttentionConfig):
    """Q and K are each normed over all of their heads together, before they are rotated. `qk_norm` stays off."""

    def build(self, weights: WeightLoader, layer: int) -> Attention:
        return WideNormAttention(self, weights, layer)


class WideNormAttention(Attention):
    """Its norms span the ranks, which costs one more all-reduce, of two numbers a token."""

    def __init__(self, config: WideNormAttentionConfig, weights: WeightLoader, layer: int) -> None:
        super().__init__(config, weights, layer)
        self._gains = []
        for name, num_heads in (("q_norm", config.num_heads), ("k_norm", config.num_kv_heads)):
            whole = weights.norm(f"self_attn.{name}", num_heads * config.head_dim)
            self._gains.append(whole.view(num_heads, -1)[self._mesh.heads(num_heads)].view(-1))

    def _store(self, parts: Tensor, rotation: Tensor, batch: Batch) -> Tensor:
        qkv = parts.float().sum(0)
        q_width, k_width = map(len, self._gains)
        q, k, _ = qkv.split([q_width, k_width, k_width], 1)
        squares = qkv.new_empty(2, len(qkv), 1)
        squares[0], squares[1] = q.square().mean(1, keepdim=True), k.square().mean(1, keepdim=True)
        if self._mesh.size > 1:  # The mean of the ranks' means is right also where they hold copies of a KV head.
            self._mesh.all_reduce(squares.div_(self._mesh.size))
        for vectors, inverse, gain in zip((q, k), squares.add_(self._args.norm_eps).rsqrt_(), self._gains, strict=True):
            vectors.mul_(inverse).mul_(gain)
        return super()._store(qkv[None], rotation, batch)


@dataclass(frozen=True, kw_only=True)
class ScaledQueryAttentionConfig(AttentionConfig):
    """Q is multiplied by 1 + growth × ln(1 + position // period), which keeps attention sharp in long contexts."""

    growth: float
    period: int

    def build(self, weights: WeightLoader, layer: int) -> Attention:
        return ScaledQueryAttention(self, weights, layer)


class ScaledQueryAttention(Attention):
    _config: ScaledQueryAttentionConfig

    def _store(self, parts: Tensor, rotation: Tensor, batch: Batch) -> Tensor:
        growth, period = self._config.growth, self._config.period
        if (key := ("query scale", growth, period)) not in batch.shared:
            batch.shared[key] = 1 + growth * (batch.positions // period).float().log1p()[:, None, None]
        return super()._store(parts, rotation, batch).mul_(batch.shared[key])
