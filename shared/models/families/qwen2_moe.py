"""Qwen1.5-MoE and Qwen2-MoE: Qwen2's attention, and small experts beside a large shared one that has its own gate."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, switch
from kvrelay.shared.models.families.common import read_attention, read_model, read_windows
from kvrelay.shared.models.families.common_experts import (
    read_qwen_experts,
    read_qwen_feed_forwards,
    read_qwen_shared_expert,
)

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}


def describe(settings: ConfigValues) -> ModelConfig:
    is_on, bias = switch(settings, "use_sliding_window"), switch(settings, "qkv_bias")
    # Unlike Qwen2, it has its windows in the early layers, and only in every other one.
    windows = read_windows(settings, lambda layer: is_on and layer % 2 == 0 and layer < settings["max_window_layers"])
    experts = read_qwen_experts(settings, shared=read_qwen_shared_expert(settings))
    layers = [
        LayerConfig(read_attention(settings, window, qkv_bias=bias, out_bias=False), feed_forward)
        for window, feed_forward in zip(windows, read_qwen_feed_forwards(settings, experts), strict=True)
    ]
    return read_model(settings, layers)
