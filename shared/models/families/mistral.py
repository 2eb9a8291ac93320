"""Mistral and Ministral: Llama with a sliding window, in all layers unless the config names them."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues
from kvrelay.shared.models.families.common import read_attention, read_mlp, read_model, read_windows

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def describe(settings: ConfigValues) -> ModelConfig:
    windows = read_windows(settings, slides=lambda layer: True)
    layers = [LayerConfig(read_attention(settings, window), read_mlp(settings)) for window in windows]
    return read_model(settings, layers)
