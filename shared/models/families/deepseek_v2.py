"""DeepSeek V2: latent attention, and small experts beside shared ones in all but the first layers."""

import math

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count, number, switch
from kvrelay.shared.models.families.common import read_drafting_layers, read_model, read_rope
from kvrelay.shared.models.families.common_experts import read_deepseek_feed_forwards, read_deepseek_v2_experts
from kvrelay.shared.models.layers.experts import ExpertsConfig
from kvrelay.shared.models.layers.latent_attention import LatentAttentionConfig
from kvrelay.shared.models.rope import RopeKind
from kvrelay.shared.models.tensor_names import TensorNames

DEFAULTS = {
    "max_position_embeddings": 2048,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
}


def describe(settings: ConfigValues) -> ModelConfig:
    return read_latent_model(settings, read_deepseek_v2_experts(settings))


def read_latent_model(settings: ConfigValues, experts: ExpertsConfig) -> ModelConfig:
    """All that the families with latent attention have in common."""
    if count(settings, "moe_layer_freq", 1) != 1:
        raise StartupError("a moe_layer_freq other than 1 is not supported")
    attention = _read_latent_attention(settings)
    layers = [LayerConfig(attention, feed_forward) for feed_forward in read_deepseek_feed_forwards(settings, experts)]
    ignored = (*read_drafting_layers(settings), r"^mm_projector\.")
    return read_model(settings, layers, tensor_names=TensorNames(ignored=ignored))


def _read_latent_attention(settings: ConfigValues) -> LatentAttentionConfig:
    key_dim, rope_dim = count(settings, "qk_nope_head_dim"), count(settings, "qk_rope_head_dim")
    rope, scale = read_rope(settings), (key_dim + rope_dim) ** -0.5
    scaling = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if rope.kind is not RopeKind.DEFAULT and scaling.get("mscale_all_dim"):  # This part of YaRN scales whole heads.
        scale *= (1 + 0.1 * number(scaling, "mscale_all_dim") * math.log(max(rope.factor, 1))) ** 2
    return LatentAttentionConfig(
        num_heads=count(settings, "num_attention_heads"),
        query_latent_dim=0 if settings["q_lora_rank"] is None else count(settings, "q_lora_rank"),
        latent_dim=count(settings, "kv_lora_rank"),
        key_dim=key_dim,
        rope_dim=rope_dim,
        value_dim=count(settings, "v_head_dim"),
        scale=scale,
        rope=rope,
        interleaved=switch(settings, "rope_interleave", True),
        bias=switch(settings, "attention_bias"),
    )
