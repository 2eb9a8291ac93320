"""Runs latent attention. `latent_attention` describes it, and `kernels.latent` tells of its two forms."""

import dataclasses
from collections.abc import Hashable

from torch import Tensor

from kvrelay.shared.kernels.batch import Batch, LayerKv
from kvrelay.shared.kernels.latent import LatentArgs, LatentInput
from kvrelay.shared.kernels.latent_expanded import attend_expanded, expanded_bytes
from kvrelay.shared.kernels.step_input import StepInput
from kvrelay.shared.models.layers.attention import Rotary
from kvrelay.shared.models.layers.block import Mixer
from kvrelay.shared.models.layers.latent_attention import LatentAttentionConfig
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.loader import WeightLoader

_NORM_EPS = 1e-6  # The two norms inside the block have this, whatever `rms_norm_eps` says.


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
        bound = batch.inputs[self._queries_key]
        short, long = bound.all_tokens if wanted is None else bound.outputs
        out = x.new_empty(len(x), width) if short is None else self.kernels.attend_latents(q, rotation, short, args, kv)
        for span in long:
            attend_expanded(out, q, rotation, span, args, kv)
        return out if wanted is None else out.index_select(0, wanted)

    def project(self, mixed: Tensor, batch: Batch) -> Tensor:
        return self.linears["out"](mixed, batch)

    def step_inputs(self, kv: LayerKv, max_rows: int) -> dict[Hashable, StepInput]:
        up = self._args.up
        return {self._queries_key: LatentInput(self.kernels.latent_input(len(up), up.dtype, kv, max_rows))}

    def scratch_bytes(self, num_tokens: int) -> int:
        config, up = self._config, self._args.up
        head_dim = config.key_dim + config.rope_dim
        per_head = 2 * head_dim + 2 * config.latent_dim + config.rope_dim + config.value_dim
        return num_tokens * len(up) * per_head * up.element_size() + expanded_bytes(self._args, head_dim)


def _load_up(config: LatentAttentionConfig, weights: WeightLoader) -> Tensor:
    """This rank's heads of `config.up`, in the model's dtype whatever their format in the checkpoint."""
    up = weights.empty(weights.mesh.shard_size(config.num_heads), config.key_dim + config.value_dim, config.latent_dim)

    def load(checkpoint: Checkpoint) -> None:
        passing = dataclasses.replace(weights, checkpoint=checkpoint, loads=[])  # Nothing keeps the linear.
        linear = passing.linear(config.up)
        for load_linear in passing.loads:
            load_linear(checkpoint)
        up.copy_(linear.dequantized().view_as(up))

    weights.on_load(load)
    return up
