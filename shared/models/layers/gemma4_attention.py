"""Gemma 4's attention: V is normed too, K's projection may serve for V, and the last layers may keep no KV at all."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.shared.cache.groups import CacheSpec, SharedCache
from kvrelay.shared.kernels.batch import AttentionArgs
from kvrelay.shared.models.layers.attention import Attention, AttentionConfig
from kvrelay.shared.models.projection import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import Batch
    from kvrelay.shared.models.weights.loader import WeightLoader


@dataclass(frozen=True, kw_only=True)
class NormedValueAttentionConfig(AttentionConfig):
    """Each head of V is normed as those of Q and K are, but without a weight."""

    # There is no `v_proj`. K and V still differ by K's weight and rotation, so pages hold both.
    values_from_keys: bool = False

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        projections = super().projections(hidden_size)
        return _without(projections, "v_proj") if self.values_from_keys else projections

    def build(self, weights: WeightLoader, layer: int) -> Attention:
        return NormedValueAttention(self, weights, layer)


class NormedValueAttention(Attention):
    _config: NormedValueAttentionConfig

    def _load_args(self, weights: WeightLoader) -> AttentionArgs:
        return dataclasses.replace(super()._load_args(weights), norms_values=True)

    def _project_qkv(self, x: Tensor, batch: Batch) -> Tensor:
        parts = super()._project_qkv(x, batch)
        if not self._config.values_from_keys:
            return parts
        k_width = self._mesh.num_heads(self._config.num_kv_heads) * self._config.head_dim
        qkv = parts.new_empty(*parts.shape[:2], parts.shape[2] + k_width)
        qkv[..., :-k_width], qkv[..., -k_width:] = parts, parts[..., -k_width:]
        return qkv


@dataclass(frozen=True, kw_only=True)
class SharedKvAttentionConfig(AttentionConfig):
    """Has only queries, which attend to the KV of an earlier layer with the same heads and window."""

    source: int  # This is the index of that earlier layer.

    @property
    def cache(self) -> CacheSpec:
        return SharedCache(self.source)

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        return _without(super().projections(hidden_size), "k_proj", "v_proj")

    def build(self, weights: WeightLoader, layer: int) -> Attention:
        return SharedKvAttention(self, weights, layer)


class SharedKvAttention(Attention):
    """It writes nothing, so the layer loop may give it only the tokens whose hidden states are wanted."""

    _config: SharedKvAttentionConfig

    def mix(self, x: Tensor, batch: Batch, wanted: Tensor | None) -> Tensor:
        return super().mix(x, batch, batch.outputs if batch.has_outputs_only else wanted)

    def _load_args(self, weights: WeightLoader) -> AttentionArgs:
        q_norm = weights.norm("self_attn.q_norm", self._config.head_dim)
        source = dataclasses.replace(weights, prefix=f"layers.{self._config.source}.")
        return AttentionArgs(
            scale=self._config.scale,
            window=self._config.window,
            q_norm=q_norm,
            k_norm=q_norm,  # The kernels norm Q only if they have both weights. There is no K for this one to change.
            norm_eps=weights.norm_eps,
            has_kv=False,
            fp8_scales=(source.kv_scale("self_attn", "k"), source.kv_scale("self_attn", "v")),
        )

    def _project_qkv(self, x: Tensor, batch: Batch) -> Tensor:
        parts = super()._project_qkv(x, batch)
        # The kernels find a query by its place among all of the step's tokens.
        return parts.index_select(1, _places_among_outputs(batch)) if batch.has_outputs_only else parts


def _places_among_outputs(batch: Batch) -> Tensor:
    """For each token, its first place in `batch.outputs`, whose padding repeats a token. Other tokens get any place."""
    if (key := "places among outputs") not in batch.shared:
        assert batch.outputs is not None
        order = batch.outputs.new_ones(len(batch.outputs)).cumsum(0) - 1  # It is `arange`, without importing torch.
        places = order.new_full(batch.rows.shape, len(order) - 1)
        batch.shared[key] = places.scatter_reduce_(0, batch.outputs.long(), order, "amin")
    return batch.shared[key]


def _without(projections: dict[str, Projection], *names: str) -> dict[str, Projection]:
    qkv = projections["qkv"]
    segments = {name: width for name, width in qkv.segments.items() if name.removeprefix("self_attn.") not in names}
    return projections | {"qkv": qkv._replace(segments=segments)}
