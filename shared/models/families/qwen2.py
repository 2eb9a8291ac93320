"""Qwen2 and 2.5: Llama with biases on Q, K and V, and a sliding window in the later layers if it is turned on."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, switch
from kvrelay.shared.models.families.common import read_attention, read_mlp, read_model, read_windows

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def describe(settings: ConfigValues) -> ModelConfig:
    layers = [
        LayerConfig(read_attention(settings, window, qkv_bias=True, out_bias=False), read_mlp(settings))
        for window in late_windows(settings)
    ]
    return read_model(settings, layers)


def late_windows(settings: ConfigValues) -> list[int]:
    """Each layer's window. If windows are on, the layers from `max_window_layers` on have one."""
    is_on = switch(settings, "use_sliding_window")
    return read_windows(settings, slides=lambda layer: is_on and layer >= settings["max_window_layers"])
