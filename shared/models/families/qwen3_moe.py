"""Qwen3-MoE: Qwen3's attention, and many small experts in all layers but those that the config keeps dense."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import Settings, count, switch
from kvrelay.shared.models.families.common import read_activation, read_attention, read_mlp, read_model, read_windows
from kvrelay.shared.models.layers.experts import TRANSFORMERS_LAYOUT, ExpertsConfig, SeparateExperts

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}
_PUBLISHED_LAYOUT = SeparateExperts(
    router="mlp.gate",
    gate="mlp.experts.{}.gate_proj.weight",
    up="mlp.experts.{}.up_proj.weight",
    down="mlp.experts.{}.down_proj.weight",
)


def describe(settings: Settings) -> ModelConfig:
    experts = ExpertsConfig(
        num_experts=count(settings, "num_local_experts", count(settings, "num_experts")),
        top_k=count(settings, "num_experts_per_tok"),
        inner_size=count(settings, "moe_intermediate_size"),
        activation=read_activation(settings),
        renormalize=switch(settings, "norm_topk_prob"),
        layouts=(_PUBLISHED_LAYOUT, TRANSFORMERS_LAYOUT),
    )
    dense_layers, step = settings.get("mlp_only_layers") or (), count(settings, "decoder_sparse_step")
    layers = []
    for index, window in enumerate(read_windows(settings, slides=lambda layer: switch(settings, "use_sliding_window"))):
        is_sparse = index not in dense_layers and (index + 1) % step == 0
        attention = read_attention(settings, window, qk_norm=True)
        layers.append(LayerConfig(attention, experts if is_sparse else read_mlp(settings)))
    return read_model(settings, layers)
