"""Qwen3-Next: the forerunner of Qwen3.5's mixtures of experts, with its delta nets' projections in another order."""

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues
from kvrelay.shared.models.families.common_experts import (
    read_qwen_experts,
    read_qwen_feed_forwards,
    read_qwen_shared_expert,
)
from kvrelay.shared.models.families.common_hybrid import HYBRID_DEFAULTS, read_hybrid

DEFAULTS = {
    **HYBRID_DEFAULTS,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}


def describe(settings: ConfigValues) -> ModelConfig:
    experts = read_qwen_experts(settings, shared=read_qwen_shared_expert(settings))
    return read_hybrid(settings, read_qwen_feed_forwards(settings, experts), is_interleaved=True)
