"""Gemma 4: larger heads in its full layers, and by size either experts, or shared KV and per-layer embeddings."""

import dataclasses

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count, switch
from kvrelay.shared.models.families.common import read_activation, read_attention, read_mlp, read_model, read_windows
from kvrelay.shared.models.layers.attention import AttentionConfig
from kvrelay.shared.models.layers.expert_layouts import SeparateExperts, StackedExperts
from kvrelay.shared.models.layers.experts import ExpertsConfig
from kvrelay.shared.models.layers.gemma4_attention import NormedValueAttentionConfig, SharedKvAttentionConfig
from kvrelay.shared.models.layers.gemma4_layer import Gemma4LayerConfig, LayerEmbeddingConfig
from kvrelay.shared.models.tensor_names import TensorNames

DEFAULTS = {
    "vocab_size": 262144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_MOST_IMAGE_TOKENS = 1120  # This is the largest `max_soft_tokens` that the processor accepts.
_TOWERS = r"^(audio_tower|embed_audio|embed_vision|vision_embedder)\."
_PUBLISHED_LAYOUT = StackedExperts("router.proj", "experts.gate_up_proj", "experts.down_proj")
# Tools that quantize the experts save them one by one.
_PER_EXPERT_LAYOUT = SeparateExperts(
    "router.proj", "experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"
)


def describe(settings: ConfigValues) -> ModelConfig:
    windows = read_windows(settings, lambda layer: (layer + 1) % 6 > 0)
    windows[-1] = 0  # transformers makes the last layer a full one, whatever the config says.
    first_shared = len(windows) - (settings.get("num_kv_shared_layers") or 0)
    if not 0 < first_shared <= len(windows) or set(windows[:first_shared]) != set(windows):
        raise ValueError("num_kv_shared_layers leaves some layers with no earlier one of their type to share with")

    experts, embedding = _read_experts(settings), _read_embedding(settings)
    is_bidirectional = bool(settings.get("vision_config")) and settings.get("use_bidirectional_attention") == "vision"
    layers = []
    for index, window in enumerate(windows):
        mlp = read_mlp(settings)
        if index < first_shared:
            attention = _read_attention(settings, index, window)
        else:
            source = max(earlier for earlier in range(first_shared) if windows[earlier] == window)
            source_settings = _layer_settings(settings, source, window)
            attention = read_attention(
                source_settings, window, SharedKvAttentionConfig, scale=1.0, qk_norm=True, source=source
            )
            if switch(settings, "use_double_wide_mlp"):
                mlp = dataclasses.replace(mlp, inner_size=2 * mlp.inner_size)
        if is_bidirectional and window:  # The full layers stay causal.
            attention = dataclasses.replace(attention, bidirectional_images=True)
        layer = Gemma4LayerConfig(
            attention,
            mlp,
            input_norms=("input_layernorm", "pre_feedforward_layernorm"),
            output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
            experts=experts,
            embedding=embedding,
        )
        layers.append(layer)
    # Published checkpoints have K and V weights also for the layers that share, and nothing uses them.
    unused = (rf"^layers\.{index}\.self_attn\.[kv]_" for index in range(first_shared, len(windows)))
    return read_model(
        settings,
        layers,
        embedding_scale=count(settings, "hidden_size") ** 0.5,
        overflows_float16=True,
        longest_bidirectional_run=_MOST_IMAGE_TOKENS if is_bidirectional else 0,
        tensor_names=TensorNames(ignored=(_TOWERS, *unused)),
    )


def _read_attention(settings: ConfigValues, index: int, window: int) -> AttentionConfig:
    return read_attention(
        _layer_settings(settings, index, window),
        window,
        NormedValueAttentionConfig,
        scale=1.0,
        qk_norm=True,
        values_from_keys=switch(settings, "attention_k_eq_v") and not window,
    )


def _layer_settings(settings: ConfigValues, index: int, window: int) -> ConfigValues:
    """Published configs give the heads of full layers as `global_…`. Later ones list what each layer changes."""
    if "per_layer_config" in settings:
        changes = {int(layer): each for layer, each in (settings["per_layer_config"] or {}).items()}.get(index, {})
        if others := set(changes) - {"head_dim", "num_key_value_heads"}:
            raise StartupError(f"a per_layer_config that changes {min(others)} is not supported")
        return {**settings, **changes}
    if window:
        return settings
    changes = {"head_dim": settings["global_head_dim"]}
    if switch(settings, "attention_k_eq_v") and settings.get("num_global_key_value_heads"):
        changes["num_key_value_heads"] = settings["num_global_key_value_heads"]
    return {**settings, **changes}


def _read_experts(settings: ConfigValues) -> ExpertsConfig | None:
    if not switch(settings, "enable_moe_block"):
        return None
    return ExpertsConfig(
        num_experts=count(settings, "num_experts"),
        top_k=count(settings, "top_k_experts"),
        inner_size=count(settings, "moe_intermediate_size"),
        activation=read_activation(settings),
        renormalize=True,
        expert_scales="router.per_expert_scale",
        layouts=(_PUBLISHED_LAYOUT, _PER_EXPERT_LAYOUT),
    )


def _read_embedding(settings: ConfigValues) -> LayerEmbeddingConfig | None:
    if not settings["hidden_size_per_layer_input"]:
        return None
    if count(settings, "vocab_size_per_layer_input") != count(settings, "vocab_size"):
        raise StartupError("a vocab_size_per_layer_input other than vocab_size is not supported")
    if (pad_token_id := settings.get("pad_token_id") or 0) not in range(count(settings, "vocab_size")):
        raise ValueError(f"pad_token_id is {pad_token_id!r}, which is not in the vocabulary")
    return LayerEmbeddingConfig(
        vocab_size=count(settings, "vocab_size"),
        num_layers=count(settings, "num_hidden_layers"),
        size=count(settings, "hidden_size_per_layer_input"),
        pad_token_id=pad_token_id,
        activation=read_activation(settings),
    )
