"""GLM-4.7-Flash: DeepSeek V3 in other sizes, with one group of experts."""

from kvrelay.shared.models.families import deepseek_v3

DEFAULTS = {
    **deepseek_v3.DEFAULTS,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}
describe = deepseek_v3.describe
