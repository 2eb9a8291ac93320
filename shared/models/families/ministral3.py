"""Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that grow beyond the original context."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count, number
from kvrelay.shared.models.families.common import read_attention, read_mlp, read_model, read_windows
from kvrelay.shared.models.layers.attention import AttentionConfig
from kvrelay.shared.models.layers.attention_variants import ScaledQueryAttentionConfig

DEFAULTS = {
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def describe(settings: ConfigValues) -> ModelConfig:
    windows = read_windows(settings, slides=lambda layer: True)
    return read_model(settings, [LayerConfig(_attention(settings, window), read_mlp(settings)) for window in windows])


def _attention(settings: ConfigValues, window: int) -> AttentionConfig:
    rope = settings.get("rope_scaling") or settings["rope_parameters"]
    if not rope.get("llama_4_scaling_beta"):
        return read_attention(settings, window)
    growth, period = number(rope, "llama_4_scaling_beta"), count(rope, "original_max_position_embeddings")
    return read_attention(settings, window, ScaledQueryAttentionConfig, growth=growth, period=period)
