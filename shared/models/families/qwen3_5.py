"""Qwen3.5's dense models: three layers of delta net to each of gated attention, and an MLP in every layer."""

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count
from kvrelay.shared.models.families.common import read_mlp
from kvrelay.shared.models.families.common_hybrid import HYBRID_DEFAULTS, read_hybrid

DEFAULTS = {**HYBRID_DEFAULTS, "num_key_value_heads": 4}


def describe(settings: ConfigValues) -> ModelConfig:
    return read_hybrid(settings, [read_mlp(settings)] * count(settings, "num_hidden_layers"))
