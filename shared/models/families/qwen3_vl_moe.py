"""The text model of Qwen3-VL-MoE: Qwen3-MoE, which always renormalizes here.

Qwen publishes its experts stacked and transposed, and transformers saves them stacked as it holds them.
"""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues
from kvrelay.shared.models.families.common import read_attention, read_model
from kvrelay.shared.models.families.common_experts import read_qwen_experts, read_qwen_feed_forwards
from kvrelay.shared.models.layers.expert_layouts import PER_EXPERT_LAYOUT, TRANSFORMERS_LAYOUT

DEFAULTS = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 16,
    "rope_theta": 5e5,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}


def describe(settings: ConfigValues) -> ModelConfig:
    layouts = PER_EXPERT_LAYOUT, TRANSFORMERS_LAYOUT._replace(is_transposed=True), TRANSFORMERS_LAYOUT
    feed_forwards = read_qwen_feed_forwards(settings, read_qwen_experts(settings, renormalize=True, layouts=layouts))
    attention = read_attention(settings, 0, qk_norm=True)
    return read_model(settings, [LayerConfig(attention, feed_forward) for feed_forward in feed_forwards])
