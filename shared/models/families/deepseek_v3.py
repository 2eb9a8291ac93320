"""DeepSeek V3, R1 and Kimi K2: DeepSeek V2 with a router of sigmoids, which a bias keeps in balance."""

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues
from kvrelay.shared.models.families import deepseek_v2
from kvrelay.shared.models.families.common_experts import read_deepseek_v3_experts

DEFAULTS = {
    **deepseek_v2.DEFAULTS,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}


def describe(settings: ConfigValues) -> ModelConfig:
    return deepseek_v2.read_latent_model(settings, read_deepseek_v3_experts(settings))
