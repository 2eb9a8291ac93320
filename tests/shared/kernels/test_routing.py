"""The one router against each family's own in transformers, and the Triton kernel against it."""

import importlib

import pytest
import torch
from transformers import AutoConfig

from kvrelay.shared.kernels.reference import experts as reference
from kvrelay.shared.kernels.routing import RouterArgs
from kvrelay.shared.models.families import common_experts

SHAPE = {"hidden_size": 32, "num_attention_heads": 2, "moe_intermediate_size": 8, "num_experts_per_tok": 3}
GROUPS = {"n_routed_experts": 24, "n_group": 6, "topk_group": 2, "routed_scaling_factor": 2.5}
ROUTERS = {
    "qwen2_moe": ("Qwen2MoeTopKRouter", common_experts.read_qwen_experts, {"num_experts": 24}),
    "deepseek_v2": (
        "DeepseekV2TopkRouter",
        common_experts.read_deepseek_v2_experts,
        {**GROUPS, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": (
        "DeepseekV3TopkRouter",
        common_experts.read_deepseek_v3_experts,
        {**GROUPS, "norm_topk_prob": True},
    ),
}


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("model_type", ROUTERS)
def test_routes_as_transformers_does(model_type):
    from kvrelay.shared.kernels.triton.experts import routing

    torch.manual_seed(0)
    class_name, read, settings = ROUTERS[model_type]
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    theirs = getattr(module, class_name)(AutoConfig.for_model(model_type, **SHAPE, **settings)).requires_grad_(False)
    theirs.weight.normal_(std=0.3)
    config = read(SHAPE | settings)
    router = RouterArgs(
        num_experts=config.num_experts,
        top_k=config.top_k,
        renormalize=config.renormalize,
        scoring=config.scoring,
        groups=config.groups,
        choice_bias=theirs.e_score_correction_bias.normal_(-1, 0.3) if config.choice_bias else None,
        scale=config.routed_scale,
    )
    logits, their_weights, their_ids = theirs(torch.randn(6, 32))
    expected = torch.zeros_like(logits).scatter(1, their_ids, their_weights)
    for kernels in (reference, routing):
        ids, weights = kernels.route(logits[None], None, router)
        torch.testing.assert_close(torch.zeros_like(logits).scatter(1, ids.long(), weights), expected)
