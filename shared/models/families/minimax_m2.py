"""MiniMax M2: Q and K normed over all heads and rotated in part, and experts chosen by sigmoids with a bias."""

from kvrelay.shared.kernels.routing import Scoring
from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count
from kvrelay.shared.models.families.common import read_activation, read_attention, read_model
from kvrelay.shared.models.layers.attention_variants import WideNormAttentionConfig
from kvrelay.shared.models.layers.expert_layouts import MIXTRAL_LAYOUT
from kvrelay.shared.models.layers.experts import ExpertsConfig

DEFAULTS = {
    "max_position_embeddings": 196608,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}


def describe(settings: ConfigValues) -> ModelConfig:
    if settings.get("rotary_dim"):  # The published configs give a width where transformers takes a share.
        settings = {"partial_rotary_factor": count(settings, "rotary_dim") / count(settings, "head_dim"), **settings}
    attention = read_attention(settings, 0, WideNormAttentionConfig, partial_rope=True)
    experts = ExpertsConfig(
        num_experts=count(settings, "num_local_experts"),
        top_k=count(settings, "num_experts_per_tok"),
        inner_size=count(settings, "intermediate_size"),
        activation=read_activation(settings),
        scoring=Scoring.SIGMOID,
        float32_logits=True,
        choice_bias="block_sparse_moe.e_score_correction_bias",
        renormalize=True,
        layouts=(MIXTRAL_LAYOUT,),
    )
    return read_model(settings, [LayerConfig(attention, experts)] * count(settings, "num_hidden_layers"))
