"""Mixtral: Mistral's attention, and a few large experts in place of the MLP."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count
from kvrelay.shared.models.families.common import read_activation, read_attention, read_model, read_windows
from kvrelay.shared.models.layers.expert_layouts import MIXTRAL_LAYOUT, TRANSFORMERS_LAYOUT
from kvrelay.shared.models.layers.experts import ExpertsConfig

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def describe(settings: ConfigValues) -> ModelConfig:
    experts = ExpertsConfig(
        num_experts=count(settings, "num_local_experts"),
        top_k=count(settings, "num_experts_per_tok"),
        inner_size=count(settings, "intermediate_size"),
        activation=read_activation(settings),
        renormalize=True,
        layouts=(MIXTRAL_LAYOUT, TRANSFORMERS_LAYOUT),
    )
    windows = read_windows(settings, slides=lambda layer: True)
    return read_model(settings, [LayerConfig(read_attention(settings, window), experts) for window in windows])
