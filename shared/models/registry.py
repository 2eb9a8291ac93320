"""The families that can be served, by the `model_type` of config.json."""

import importlib
from typing import Protocol, cast

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues

# Each value names a module in families/.
FAMILIES = {
    "deepseek_v2": "deepseek_v2",
    "deepseek_v3": "deepseek_v3",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4_unified",
    "glm4_moe": "glm4_moe",
    "glm4_moe_lite": "glm4_moe_lite",
    "gpt_oss": "gpt_oss",
    "granite": "granite",
    "granitemoe": "granite_moe",
    "kimi_k2": "deepseek_v3",
    "llama": "llama",
    "minimax_m2": "minimax_m2",
    "ministral": "mistral",  # transformers saves a Mistral that has `layer_types` as this.
    "ministral3": "ministral3",
    "mistral": "mistral",
    "mixtral": "mixtral",
    "qwen2": "qwen2",
    "qwen2_5_vl_text": "qwen2_vl",
    "qwen2_moe": "qwen2_moe",
    "qwen2_vl_text": "qwen2_vl",
    "qwen3": "qwen3",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_moe": "qwen3_moe",
    "qwen3_next": "qwen3_next",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "qwen3_vl_text": "qwen3_vl",
}
# Checkpoints with a vision tower, and the type of their `text_config` where it names none.
TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "kimi_k25": "kimi_k2",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}


class Family(Protocol):
    """What a family's module has."""

    DEFAULTS: ConfigValues  # What transformers assumes where config.json is silent. Published configs rely on these.

    def describe(self, settings: ConfigValues) -> ModelConfig: ...


def find_family(model_type: str) -> Family:
    return cast(Family, importlib.import_module(f"kvrelay.shared.models.families.{FAMILIES[model_type]}"))
