"""Qwen3-MoE: Qwen3's attention, and many small experts in all layers but those that the config keeps dense."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, switch
from kvrelay.shared.models.families.common import read_attention, read_model, read_windows
from kvrelay.shared.models.families.common_experts import read_qwen_experts, read_qwen_feed_forwards

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}


def describe(settings: ConfigValues) -> ModelConfig:
    windows = read_windows(settings, slides=lambda layer: switch(settings, "use_sliding_window"))
    feed_forwards = read_qwen_feed_forwards(settings, read_qwen_experts(settings))
    layers = [
        LayerConfig(read_attention(settings, window, qk_norm=True), feed_forward)
        for window, feed_forward in zip(windows, feed_forwards, strict=True)
    ]
    return read_model(settings, layers)
