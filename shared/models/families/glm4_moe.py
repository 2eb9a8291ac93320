"""GLM-4.5 and 4.6: attention that rotates half of each head, and DeepSeek V3's experts after the first layers."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, switch
from kvrelay.shared.models.families.common import read_attention, read_drafting_layers, read_model
from kvrelay.shared.models.families.common_experts import read_deepseek_feed_forwards, read_deepseek_v3_experts
from kvrelay.shared.models.tensor_names import TensorNames

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}


def describe(settings: ConfigValues) -> ModelConfig:
    attention = read_attention(settings, 0, partial_rope=True, qk_norm=switch(settings, "use_qk_norm"), out_bias=False)
    feed_forwards = read_deepseek_feed_forwards(settings, read_deepseek_v3_experts(settings))
    layers = [LayerConfig(attention, feed_forward) for feed_forward in feed_forwards]
    return read_model(settings, layers, tensor_names=TensorNames(ignored=read_drafting_layers(settings)))
