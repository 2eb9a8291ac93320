"""The gated delta net: linear attention whose whole past is one matrix for each value head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.shared.cache.groups import LayerCheckpoint
from kvrelay.shared.kernels.batch import STATE_STEPS, DeltaArgs
from kvrelay.shared.models.layers.block import Mixer, MixerConfig
from kvrelay.shared.models.projection import Projection, Split

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import Batch
    from kvrelay.shared.models.weights.checkpoint import Checkpoint
    from kvrelay.shared.models.weights.loader import WeightLoader


class HeadColumns(NamedTuple):
    """Where one value head's q, k, v and z begin in the result of `qkvz`, and where its b and a are in that of `ba`."""

    q: int
    k: int
    v: int
    z: int
    b: int
    a: int


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(MixerConfig):
    """One layer's delta net, with the heads of all ranks. Neighbouring value heads share a key head."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    # Qwen3-Next has one tensor for q, k, v and z and one for b and a, each in the order of the key heads. Qwen3.5 has
    # all of q, then all of k, and so on.
    is_interleaved: bool = False

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(f"{self.num_value_heads} value heads cannot share {self.num_key_heads} linear key heads")

    @property
    def num_channels(self) -> int:
        """The convolution's channels that one value head sees: its q, k and v."""
        return 2 * self.key_dim + self.value_dim

    @property
    def cache(self) -> LayerCheckpoint:
        cell_size = self.key_dim * self.value_dim + (self.conv_taps - 1) * self.num_channels
        return LayerCheckpoint(self.num_value_heads, cell_size)

    def indivisible_heads(self, num_ranks: int) -> str | None:
        return f"{self.num_key_heads} linear key heads" if self.num_key_heads % num_ranks else None

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        heads = self.num_value_heads
        keys, values = self.num_key_heads * self.key_dim, heads * self.value_dim
        if self.is_interleaved:
            qkvz, ba = {"linear_attn.in_proj_qkvz": 2 * keys + 2 * values}, {"linear_attn.in_proj_ba": 2 * heads}
        else:
            qkvz = {"linear_attn.in_proj_qkv": 2 * keys + values, "linear_attn.in_proj_z": values}
            ba = {"linear_attn.in_proj_b": heads, "linear_attn.in_proj_a": heads}
        sections = {"linear_attn.in_proj_qkv": (keys, keys, values)}
        return {
            "qkvz": Projection(hidden_size, qkvz, Split.OUTPUTS, sections=sections),
            "ba": Projection(hidden_size, ba, Split.OUTPUTS),
            "delta_out": Projection(values, {"linear_attn.out_proj": hidden_size}, Split.INPUTS),
        }

    def columns(self, num_ranks: int) -> list[HeadColumns]:
        """The columns of each of one rank's value heads."""
        key_dim, value_dim = self.key_dim, self.value_dim
        heads, group = self.num_value_heads // num_ranks, self.num_value_heads // self.num_key_heads
        keys = heads // group * key_dim
        columns = []
        for head in range(heads):
            key_head, member = divmod(head, group)
            if self.is_interleaved:
                q = key_head * 2 * (key_dim + group * value_dim)
                v, b = q + 2 * key_dim + member * value_dim, 2 * key_head * group + member
                columns.append(HeadColumns(q=q, k=q + key_dim, v=v, z=v + group * value_dim, b=b, a=b + group))
            else:
                q, v = key_head * key_dim, 2 * keys + head * value_dim
                columns.append(HeadColumns(q=q, k=q + keys, v=v, z=v + heads * value_dim, b=head, a=head + heads))
        return columns

    def build(self, weights: WeightLoader, layer: int) -> DeltaNet:
        return DeltaNet(self, weights, layer)


class DeltaNet(Mixer):
    """Owns the weights of one rank's value heads, and of their key heads. The states are the pool's."""

    def __init__(self, config: DeltaNetConfig, weights: WeightLoader, layer: int) -> None:
        super().__init__(config, weights)
        self._config, self._layer, self._dtype = config, layer, weights.dtype
        self._prefix, self._norm_offset = f"{weights.prefix}linear_attn.", weights.norm_offset
        self._heads = weights.mesh.shard(config.num_value_heads)
        in_float32, num_heads = weights.in_float32(), weights.mesh.shard_size(config.num_value_heads)
        self._args = DeltaArgs(
            key_dim=config.key_dim,
            value_dim=config.value_dim,
            columns=weights.int32_table(config.columns(weights.mesh.size)),
            conv=in_float32.empty(num_heads, config.conv_taps, config.num_channels),
            decay_rate=in_float32.empty(num_heads),
            dt_bias=in_float32.empty(num_heads),
            norm=in_float32.empty(config.value_dim),
            norm_eps=weights.norm_eps,
        )
        weights.on_load(self._load)

    def mix(self, x: Tensor, batch: Batch, wanted: Tensor | None) -> Tensor:
        qkvz, ba = self.linears["qkvz"](x, batch), self.linears["ba"](x, batch)
        steps, state = batch.input(STATE_STEPS), batch.states[self._layer]
        mixed = self.kernels.gated_delta(qkvz, ba, steps, self._args, state, self._dtype)
        return mixed if wanted is None else mixed.index_select(0, wanted)

    def project(self, mixed: Tensor, batch: Batch) -> Tensor:
        return self.linears["delta_out"](mixed, batch)

    def scratch_bytes(self, num_tokens: int) -> int:
        # For each head, the projection's result and the chunked kernel's intermediates take less than this.
        values = 4 * self._config.num_channels + 64
        return num_tokens * len(self._args.columns) * values * self._dtype.itemsize

    def _load(self, checkpoint: Checkpoint) -> None:
        config, args, prefix = self._config, self._args, self._prefix
        num_heads, group = config.num_value_heads, config.num_value_heads // config.num_key_heads
        args.decay_rate.copy_(checkpoint.read(f"{prefix}A_log", (num_heads,), (self._heads,))).exp_().neg_()
        args.dt_bias.copy_(checkpoint.read(f"{prefix}dt_bias", (num_heads,), (self._heads,)))
        args.norm.copy_(checkpoint.read(f"{prefix}norm.weight", (config.value_dim,)))
        if checkpoint.is_dummy:  # A dummy subtracts the model's offset from every norm, and this norm has none.
            args.norm.add_(self._norm_offset)

        # In both families, the convolution's channels are all of q, then all of k, then all of v.
        keys, values = config.num_key_heads * config.key_dim, num_heads * config.value_dim
        conv = checkpoint.read(f"{prefix}conv1d.weight", (2 * keys + values, 1, config.conv_taps))[:, 0]
        sources = conv.split([keys, keys, values])
        targets = args.conv.split([config.key_dim, config.key_dim, config.value_dim], dim=2)
        for source, target, repeats in zip(sources, targets, (group, group, 1), strict=True):
            by_head = source.unflatten(0, (-1, target.shape[2])).repeat_interleave(repeats, dim=0)
            target.copy_(by_head[self._heads].mT)
