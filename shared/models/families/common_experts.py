"""Readers of the settings of experts, which most families spell as Qwen or DeepSeek does.

`differences` are fields of ExpertsConfig.
"""

import dataclasses
from typing import Any

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.routing import ExpertGroups, Scoring
from kvrelay.shared.models.config_values import ConfigValues, count, number, switch
from kvrelay.shared.models.families.common import read_activation, read_mlp
from kvrelay.shared.models.layers.block import FeedForwardConfig
from kvrelay.shared.models.layers.expert_layouts import PER_EXPERT_LAYOUT, TRANSFORMERS_LAYOUT
from kvrelay.shared.models.layers.experts import ExpertsConfig, SharedExpertConfig


def read_qwen_experts(settings: ConfigValues, **differences: Any) -> ExpertsConfig:
    """A softmax over all experts."""
    config = _read_experts(settings, count(settings, "num_local_experts", count(settings, "num_experts")))
    return dataclasses.replace(config, **differences)


def read_qwen_shared_expert(settings: ConfigValues) -> SharedExpertConfig | None:
    if settings["shared_expert_intermediate_size"] == 0:
        return None
    inner_size = count(settings, "shared_expert_intermediate_size")
    return SharedExpertConfig(name="mlp.shared_expert", inner_size=inner_size, gate="mlp.shared_expert_gate")


def read_qwen_feed_forwards(settings: ConfigValues, experts: ExpertsConfig) -> list[FeedForwardConfig]:
    """Each layer's second block: the experts, or an MLP in the layers that the config keeps dense."""
    dense_layers, step = settings.get("mlp_only_layers") or (), count(settings, "decoder_sparse_step", 1)
    return [
        read_mlp(settings) if layer in dense_layers or (layer + 1) % step else experts
        for layer in range(count(settings, "num_hidden_layers"))
    ]


def read_deepseek_v2_experts(settings: ConfigValues, **differences: Any) -> ExpertsConfig:
    """A softmax, perhaps within the groups that have the best single experts. The weights are not renormalized."""
    method = settings.get("topk_method") or "greedy"
    if method not in ("greedy", "group_limited_greedy"):
        raise StartupError(f"topk_method {method!r} is not supported; these are: greedy, group_limited_greedy")
    groups = None if method == "greedy" else _read_groups(settings, ranked_by=1)
    config = _read_deepseek_experts(settings, Scoring.SOFTMAX)
    return dataclasses.replace(config, **{"groups": groups, "renormalize": False, **differences})


def read_deepseek_v3_experts(settings: ConfigValues, **differences: Any) -> ExpertsConfig:
    """Sigmoids, chosen with a bias within the groups that have the best two experts. GLM routes the same way."""
    config = dataclasses.replace(
        _read_deepseek_experts(settings, Scoring.SIGMOID),
        groups=_read_groups(settings, ranked_by=2),
        choice_bias="mlp.gate.e_score_correction_bias",
    )
    return dataclasses.replace(config, **differences)


def read_deepseek_feed_forwards(settings: ConfigValues, experts: ExpertsConfig) -> list[FeedForwardConfig]:
    """Each layer's second block: an MLP in the first layers, or in those that `mlp_layer_types` calls dense."""
    layers = range(count(settings, "num_hidden_layers"))
    first_sparse = settings.get("first_k_dense_replace") or 0
    kinds = settings.get("mlp_layer_types") or ["dense" if layer < first_sparse else "sparse" for layer in layers]
    if len(kinds) != len(layers) or set(kinds) - {"dense", "sparse"}:
        raise ValueError(f"mlp_layer_types does not call each of {len(layers)} layers dense or sparse")
    return [experts if kind == "sparse" else read_mlp(settings) for kind in kinds]


def _read_experts(settings: ConfigValues, num_experts: int) -> ExpertsConfig:
    return ExpertsConfig(
        num_experts=num_experts,
        top_k=count(settings, "num_experts_per_tok"),
        inner_size=count(settings, "moe_intermediate_size"),
        activation=read_activation(settings),
        renormalize=switch(settings, "norm_topk_prob"),
        layouts=(PER_EXPERT_LAYOUT, TRANSFORMERS_LAYOUT),
    )


def _read_deepseek_experts(settings: ConfigValues, scoring: Scoring) -> ExpertsConfig:
    if (named := settings.get("scoring_func") or scoring) != scoring:
        raise StartupError(f"scoring_func {named!r} is not supported for this model type, which uses {scoring}")
    config = _read_experts(settings, count(settings, "n_routed_experts"))
    shared = None
    if settings.get("n_shared_experts"):
        inner_size = count(settings, "n_shared_experts") * config.inner_size
        shared = SharedExpertConfig(name="mlp.shared_experts", inner_size=inner_size)
    scale = number(settings, "routed_scaling_factor", 1)
    return dataclasses.replace(config, scoring=scoring, float32_logits=True, routed_scale=scale, shared=shared)


def _read_groups(settings: ConfigValues, *, ranked_by: int) -> ExpertGroups | None:
    groups = ExpertGroups(count(settings, "n_group", 1), count(settings, "topk_group", 1), ranked_by)
    return None if groups.kept == groups.number else groups
