"""Multi-head latent attention (MLA): all heads' keys and values are made from one latent, which alone is cached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.shared.cache.groups import EveryPage, LayerCache
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.layers.attention import MAX_HEAD_DIM
from kvrelay.shared.models.layers.block import Mixer, MixerConfig
from kvrelay.shared.models.projection import Projection, Split
from kvrelay.shared.models.rope import Rope

if TYPE_CHECKING:
    from kvrelay.shared.models.weights.loader import WeightLoader

_MAX_ROPE_DIM = 128


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(MixerConfig):
    """One layer's attention, with the heads of all ranks."""

    num_heads: int
    query_latent_dim: int  # The queries pass through a normed latent of this size, unless it is 0.
    latent_dim: int
    key_dim: int  # The dimensions of a head's Q and K that are not rotated.
    rope_dim: int  # Those that are. All heads have the same K in these.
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

    def build(self, weights: WeightLoader, layer: int) -> Mixer:
        from kvrelay.shared.models.layers.latent_mixer import LatentAttention  # It needs torch.

        return LatentAttention(self, weights, layer)
