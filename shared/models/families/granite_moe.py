"""Granite MoE: Granite with experts in place of the MLP."""

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count
from kvrelay.shared.models.families import granite
from kvrelay.shared.models.families.common import read_activation
from kvrelay.shared.models.layers.expert_layouts import StackedExperts
from kvrelay.shared.models.layers.experts import ExpertsConfig

DEFAULTS = {**granite.DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2}
_PUBLISHED_LAYOUT = StackedExperts(
    router="block_sparse_moe.router.layer",
    gate_up="block_sparse_moe.input_linear.weight",
    down="block_sparse_moe.output_linear.weight",
)
_TRANSFORMERS_LAYOUT = StackedExperts(
    router="block_sparse_moe.router",
    gate_up="block_sparse_moe.experts.gate_up_proj",
    down="block_sparse_moe.experts.down_proj",
)


def describe(settings: ConfigValues) -> ModelConfig:
    experts = ExpertsConfig(
        num_experts=count(settings, "num_local_experts"),
        top_k=count(settings, "num_experts_per_tok"),
        inner_size=count(settings, "intermediate_size"),
        activation=read_activation(settings),
        renormalize=True,  # Granite takes a softmax over the chosen experts, which comes to the same.
        layouts=(_PUBLISHED_LAYOUT, _TRANSFORMERS_LAYOUT),
    )
    return granite.read_granite(settings, experts)
