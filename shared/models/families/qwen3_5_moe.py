"""Qwen3.5's mixtures of experts: its delta nets and gated attention, with routed experts and a gated shared one."""

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count
from kvrelay.shared.models.families.common_experts import read_qwen_experts, read_qwen_shared_expert
from kvrelay.shared.models.families.common_hybrid import HYBRID_DEFAULTS, read_hybrid

DEFAULTS = {
    **HYBRID_DEFAULTS,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def describe(settings: ConfigValues) -> ModelConfig:
    experts = read_qwen_experts(settings, shared=read_qwen_shared_expert(settings), renormalize=True)
    return read_hybrid(settings, [experts] * count(settings, "num_hidden_layers"))
