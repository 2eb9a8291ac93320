"""Readers of the settings that families spell alike. A family passes what sets it apart as keywords."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count, number, switch
from kvrelay.shared.models.layers.attention import AttentionConfig
from kvrelay.shared.models.layers.mlp import MlpConfig
from kvrelay.shared.models.rope import Rope, RopeKind, parse_rope

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
}


def read_model(settings: ConfigValues, layers: Iterable[LayerConfig], **differences: Any) -> ModelConfig:
    """`differences` are fields of ModelConfig."""
    layers = tuple(layers)
    config = ModelConfig(
        vocab_size=count(settings, "vocab_size"),
        hidden_size=count(settings, "hidden_size"),
        layers=layers,
        max_position=_usable_context(settings, layers),
        dtype=read_dtype(settings),
        tied_embeddings=switch(settings, "tie_word_embeddings"),
        norm_eps=number(settings, "rms_norm_eps", 1e-6),
        logit_cap=read_logit_cap(settings),
    )
    return dataclasses.replace(config, **differences)


def read_dtype(settings: ConfigValues) -> str:
    return str(settings.get("dtype") or settings.get("torch_dtype") or "float32")


def read_logit_cap(settings: ConfigValues) -> float:
    return number(settings, "final_logit_softcapping") if settings.get("final_logit_softcapping") else 0.0


def read_layer_types(settings: ConfigValues, usual_type: Callable[[int], str], supported: Iterable[str]) -> list[str]:
    """Each layer's type. `usual_type` gives it by the layer's index, for configs that have no `layer_types`."""
    num_layers = count(settings, "num_hidden_layers")
    kinds = settings.get("layer_types") or [usual_type(layer) for layer in range(num_layers)]
    if len(kinds) != num_layers:
        raise ValueError(f"layer_types names {len(kinds)} layers of {num_layers}")
    if unknown := set(kinds).difference(supported):
        raise StartupError(f"layers of type {min(unknown)!r} are not supported")
    return kinds


def read_windows(settings: ConfigValues, slides: Callable[[int], bool] = lambda layer: False) -> list[int]:
    """Each layer's window, or 0. `slides` says which layers have one, for configs that have no `layer_types`."""
    sliding, full = "sliding_attention", "full_attention"
    kinds = read_layer_types(settings, lambda layer: sliding if slides(layer) else full, (sliding, full))
    window = count(settings, "sliding_window") if settings.get("sliding_window") else 0
    return [window if kind == sliding else 0 for kind in kinds]


def read_attention(
    settings: ConfigValues,
    window: int,
    variant: type[AttentionConfig] = AttentionConfig,
    *,
    partial_rope: bool = False,
    **differences: Any,
) -> AttentionConfig:
    """`differences` are fields of the variant. `partial_rope` says that the family honours `partial_rotary_factor`."""
    num_heads = count(settings, "num_attention_heads")
    head_dim = count(settings, "head_dim", count(settings, "hidden_size") // num_heads)
    rope = read_rope(settings, is_sliding=window > 0)
    if rope.width(head_dim) < head_dim and not partial_rope:
        raise StartupError(f"partial rotary embeddings are not supported for model type {settings['model_type']!r}")
    usual = {
        "num_heads": num_heads,
        "num_kv_heads": count(settings, "num_key_value_heads", num_heads),
        "head_dim": head_dim,
        "scale": number(settings, "query_pre_attn_scalar", head_dim) ** -0.5,
        "rope": rope,
        "window": window,
        "qkv_bias": switch(settings, "attention_bias"),
        "out_bias": switch(settings, "attention_bias"),
    }
    return variant(**(usual | differences))


def read_mlp(settings: ConfigValues) -> MlpConfig:
    inner_size = count(settings, "intermediate_size")
    return MlpConfig(inner_size=inner_size, activation=read_activation(settings), bias=switch(settings, "mlp_bias"))


def read_drafting_layers(settings: ConfigValues) -> tuple[str, ...]:
    """Patterns for the tensors of the layers for multi-token prediction, which are numbered on from the last layer."""
    first = count(settings, "num_hidden_layers")
    layers = range(first, first + (settings.get("num_nextn_predict_layers") or 0))
    return tuple(rf"^layers\.{layer}\." for layer in layers)


def read_activation(settings: ConfigValues) -> Activation:
    name = settings.get("hidden_activation") or settings.get("hidden_act", "silu")
    if name not in _ACTIVATIONS:
        raise StartupError(f"activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_rope(settings: ConfigValues, *, is_sliding: bool = False) -> Rope:
    """Newer configs have `rope_parameters`, perhaps by layer type. Older ones have `rope_theta` and `rope_scaling`."""
    context = count(settings, "max_position_embeddings")
    parameters: dict[str, Any] = settings.get("rope_parameters") or {}
    parameters = parameters.get("sliding_attention" if is_sliding else "full_attention", parameters) or {}
    if is_sliding and "rope_local_base_freq" in settings:  # `rope_scaling` is then for the full layers only.
        return parse_rope(parameters, number(settings, "rope_local_base_freq"), context)
    merged = {
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
        **(settings.get("rope_scaling") or parameters),
    }
    return parse_rope(merged, number(parameters, "rope_theta", number(settings, "rope_theta", 1e4)), context)


def _usable_context(settings: ConfigValues, layers: tuple[LayerConfig, ...]) -> int:
    context = count(settings, "max_position_embeddings")
    if chunks := settings.get("dual_chunk_attention_config"):  # Up to here, Qwen's 1M models use ordinary attention.
        return min(context, count(chunks, "original_max_position_embeddings"))
    ropes = [layer.mixer.rope for layer in layers if isinstance(layer.mixer, AttentionConfig)]
    extended = [int(rope.original_context * rope.factor) for rope in ropes if rope.kind is RopeKind.YARN]
    return max([context, *extended])
