"""Qwen3: Qwen2 with normed Q and K in place of the biases."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues
from kvrelay.shared.models.families import qwen2
from kvrelay.shared.models.families.common import read_attention, read_mlp, read_model

DEFAULTS = {**qwen2.DEFAULTS, "head_dim": 128}


def describe(settings: ConfigValues) -> ModelConfig:
    layers = [
        LayerConfig(read_attention(settings, window, qk_norm=True), read_mlp(settings))
        for window in qwen2.late_windows(settings)
    ]
    return read_model(settings, layers)
