"""Llama 2 and 3, and SmolLM2: grouped-query attention with RoPE, and a gated MLP."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues
from kvrelay.shared.models.families.common import read_attention, read_mlp, read_model, read_windows

DEFAULTS = {"max_position_embeddings": 2048}


def describe(settings: ConfigValues) -> ModelConfig:
    layers = [LayerConfig(read_attention(settings, window), read_mlp(settings)) for window in read_windows(settings)]
    return read_model(settings, layers)
