"""Granite: Llama with multipliers on the embeddings, the attention scores, the residuals and the logits."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, number
from kvrelay.shared.models.families.common import read_attention, read_mlp, read_model, read_windows
from kvrelay.shared.models.layers.block import FeedForwardConfig

DEFAULTS = {"max_position_embeddings": 2048}


def describe(settings: ConfigValues) -> ModelConfig:
    return read_granite(settings, read_mlp(settings))


def read_granite(settings: ConfigValues, feed_forward: FeedForwardConfig) -> ModelConfig:
    """All that the dense models and the mixtures of experts have in common."""
    scale = number(settings, "attention_multiplier", 1)
    return read_model(
        settings,
        [LayerConfig(read_attention(settings, window, scale=scale), feed_forward) for window in read_windows(settings)],
        embedding_scale=number(settings, "embedding_multiplier", 1),
        scales_given_embeddings=True,
        residual_scale=number(settings, "residual_multiplier", 1),
        logit_scale=1 / number(settings, "logits_scaling", 1),
    )
