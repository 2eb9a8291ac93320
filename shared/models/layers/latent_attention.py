"""Multi-head latent attention (MLA): all heads' keys and values are made from one latent, which alone is cached."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.shared.cache.groups import EveryPage, LayerCache
from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import EXPANDED_KEYS, LatentArgs
from kvrelay.shared.models.layers.attention import MAX_HEAD_DIM, Rotary
from kvrelay.shared.models.layers.block import Mixer, MixerConfig
from kvrelay.shared.models.projection import Projection, Split
from kvrelay.shared.models.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import Batch, LayerKv
    from kvrelay.shared.kernels.step_input import StepInput
    from kvrelay.shared.models.weights.checkpoint import Checkpoint
    from kvrelay.shared.models.weights.loader import WeightLoader

_MAX_ROPE_DIM = 128
_NORM_EPS = 1e-6  # The two norms inside the block have this, whatever `rms_norm_eps` says.


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(MixerConfig):
    """One layer's attention, with the heads of all ranks."""

    num_heads: int
    query_latent_dim: int  # The queries pass through a normed latent of this size, unless it is 0.
    latent_dim: int
    key_dim: int  # The dimensions of a head's Q and K that are not rotated.
    rope_dim: int  # The dimensions that are rotated. All heads have the same K in these.
    value_dim: int
    scale: float
    rope: Rope
    interleaved: bool  # The members of a rotated pair are neighbours.
    bias: bool = False

    def __post_init__(self) -> None:
        if self.latent_dim > MAX_HEAD_DIM:
            raise StartupError(f"kv_lora_rank {self.latent_dim} is not supported; it must be at most {MAX_HEAD_DIM}")
        if self.rope_dim % 2 or self.rope_dim > _MAX_ROPE_DIM or self.rope.width(self.rope_dim) < self.rope_dim:
            raise StartupError(
                f"qk_rope_head_dim {self.rope_dim} is not supported; it must be even, at most {_MAX_ROPE_DIM}, "
                "and rotated whole"
            )

    @property
    def cache(self) -> LayerCache:
        return LayerCache(EveryPage(), num_heads=1, head_dim=self.latent_dim + self.rope_dim, parts=1)

    @property
    def up(self) -> Projection:
        """What makes K and V from the latent. The kernels take it apart by head, so adapters cannot change it."""
        width = self.num_heads * (self.key_dim + self.value_dim)
        return Projection(self.latent_dim, {"self_attn.kv_b_proj": width}, Split.OUTPUTS)

    def indivisible_heads(self, num_ranks: int) -> str | None:
        return f"{self.num_heads} attention heads" if self.num_heads % num_ranks else None

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        down = {"self_attn.kv_a_proj_with_mqa": self.latent_dim + self.rope_dim}
        q_width = self.num_heads * (self.key_dim + self.rope_dim)
        if self.query_latent_dim:
            down = {"self_attn.q_a_proj": self.query_latent_dim, **down}
            q = Projection(self.query_latent_dim, {"self_attn.q_b_proj": q_width}, Split.OUTPUTS)
        else:
            q = Projection(hidden_size, {"self_attn.q_proj": q_width}, Split.OUTPUTS)
        out = Projection(self.num_heads * self.value_dim, {"self_attn.o_proj": hidden_size}, Split.INPUTS, self.bias)
        return {"latents": Projection(hidden_size, down, Split.NONE, self.bias), "q": q, "out": out}

    def num_parameters(self, hidden_size: int) -> int:
        return super().num_parameters(hidden_size) + self.up.num_parameters

    def build(self, weights: WeightLoader, layer: int) -> LatentAttention:
        return LatentAttention(self, weights, layer)


class LatentAttention(Mixer):
    """Owns the weights of one rank's heads. Every rank computes the whole latent, and keeps it in its own pool."""

    def __init__(self, config: LatentAttentionConfig, weights: WeightLoader, layer: int) -> None:
        super().__init__(config, weights)
        self._config, self._layer = config, layer
        self._rotary = Rotary(config.rope, config.rope_dim, weights)
        self._queries_key = "latent attention", config.num_heads
        self.kv_scales = weights.kv_scale("self_attn", "k"), weights.kv_scale("self_attn", "v")
        query_dim = config.query_latent_dim
        self._args = LatentArgs(
            scale=config.scale,
            up=_load_up(config, weights),
            key_dim=config.key_dim,
            interleaved=config.interleaved,
            query_norm=weights.norm("self_attn.q_a_layernorm", query_dim) if query_dim else None,
            latent_norm=weights.norm("self_attn.kv_a_layernorm", config.latent_dim),
            norm_eps=_NORM_EPS,
            fp8_scale=self.kv_scales[0],
        )

    def mix(self, x: Tensor, batch: Batch, wanted: Tensor | None) -> Tensor:
        config, args, kv = self._config, self._args, batch.kv[self._layer]
        rotation, width = self._rotary.rotation(batch), len(args.up) * config.value_dim
        query_latent = self.kernels.store_latents(self.linears["latents"](x, batch), rotation, args, kv, batch)
        if wanted is not None and not len(wanted):
            return x.new_empty(0, width)
        q = self.linears["q"](query_latent if config.query_latent_dim else x, batch)
        queries = batch.inputs[self._queries_key]
        if wanted is None:
            return self.kernels.attend_latents(q, rotation, queries.all_tokens, args, kv)
        return self.kernels.attend_latents(q, rotation, queries.outputs, args, kv).index_select(0, wanted)

    def project(self, mixed: Tensor, batch: Batch) -> Tensor:
        return self.linears["out"](mixed, batch)

    def step_inputs(self, kv: LayerKv, max_rows: int) -> dict[Hashable, StepInput]:
        up = self._args.up
        return {self._queries_key: self.kernels.latent_input(len(up), up.dtype, kv, max_rows)}

    def scratch_bytes(self, num_tokens: int) -> int:
        config, up = self._config, self._args.up
        head_dim = config.key_dim + config.rope_dim
        per_head = 2 * head_dim + 2 * config.latent_dim + config.rope_dim + config.value_dim
        per_expanded_key = len(up) * (up.shape[1] + 2 * head_dim) + 2 * config.latent_dim
        return (num_tokens * len(up) * per_head + EXPANDED_KEYS * per_expanded_key) * up.element_size()


def _load_up(config: LatentAttentionConfig, weights: WeightLoader) -> Tensor:
    """This rank's heads of `config.up`, in the model's dtype whatever their format in the checkpoint."""
    up = weights.empty(weights.mesh.shard_size(config.num_heads), config.key_dim + config.value_dim, config.latent_dim)

    def load(checkpoint: Checkpoint) -> None:
        # This loader has lists of its own, so that nothing keeps the linear.
        temporary = dataclasses.replace(weights, checkpoint=checkpoint, loads=[], linears=[])
        linear = temporary.linear(config.up)
        for load_linear in temporary.loads:
            load_linear(checkpoint)
        up.copy_(linear.dequantized().view_as(up))

    weights.on_load(load)
    return up
