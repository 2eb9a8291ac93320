"""Reads config.json, in any of its spellings, into one description of the decoder.

transformers is not used for this: importing it takes seconds, and what it returns changes between its releases, whereas
page keys must not.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config_values import Settings, count, number, switch
from kvrelay.shared.models.families import FAMILIES, TEXT_MODELS, Family
from kvrelay.shared.models.rope import Rope, parse_rope
from kvrelay.shared.models.source import read_json

MAX_HEAD_DIM = 256
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position: int  # the usable context
    dtype: str  # of the checkpoint
    overflows_float16: bool
    activation: str  # silu or gelu_tanh
    norm_eps: float
    norm_offset: float
    embedding_scale: float
    attention_scale: float
    windows: tuple[int, ...]  # per layer: how many tokens a query sees, itself included; 0 for all
    ropes: tuple[Rope, ...]  # per layer
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    output_norms: bool
    tied_embeddings: bool
    logit_cap: float  # 0 for none

    def kv_fields(self) -> dict[str, str]:
        """All that decides the KV of given weights and tokens. Changing a name or format here orphans stored pages."""
        numbers = (
            "hidden_size intermediate_size num_layers num_heads num_kv_heads head_dim vocab_size norm_eps norm_offset "
            "embedding_scale attention_scale qkv_bias out_bias mlp_bias qk_norm output_norms"
        )
        return {
            **{name: f"{getattr(self, name):.12g}" for name in numbers.split()},
            "activation": self.activation,
            "windows": ",".join(map(str, self.windows)),
            "ropes": ",".join(rope.canonical() for rope in self.ropes),
        }


def load_config(folder: Path) -> ModelConfig:
    path = Path(folder) / "config.json"
    if not path.is_file():
        if path.with_name("adapter_config.json").is_file():
            raise StartupError(f"{folder} is an adapter: give its base model as --model, and it as --lora NAME=PATH")
        raise StartupError(f"{folder} is not a model folder: it has no config.json")
    try:
        settings = _text_settings(read_json(path))
        family = _family(settings)
        return _describe(family, {**family.defaults, **settings})
    except KeyError as error:
        raise StartupError(f"{path} lacks the setting {error}") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise StartupError(f"{path} has a malformed setting: {error}") from error


def _text_settings(settings: Settings) -> Settings:
    """Those of the text model, if the checkpoint also has a vision tower. The output layer belongs to the whole."""
    if settings.get("model_type") not in TEXT_MODELS:
        return settings
    whole = {name: settings[name] for name in ("tie_word_embeddings", "quantization_config") if settings.get(name)}
    return {**settings, "model_type": TEXT_MODELS[settings["model_type"]], **settings["text_config"], **whole}


def _family(settings: Settings) -> Family:
    """The checkpoint's family, unless it uses something that the decoder would misread."""
    model_type = settings.get("model_type")
    if model_type not in FAMILIES:
        name = (settings.get("architectures") or ["unknown architecture"])[0]
        supported = ", ".join(sorted([*FAMILIES, *TEXT_MODELS]))
        raise StartupError(f"model type {model_type!r} ({name}) is not supported; these are: {supported}")
    quantization = settings.get("quantization_config") or settings.get("quantization")
    if quantization and (quantization.get("config_groups") or not quantization.get("kv_cache_scheme")):
        method = quantization.get("quant_method", "unknown method")
        raise StartupError(f"quantized checkpoints ({method}) are not supported; use the unquantized model")
    if settings.get("use_bidirectional_attention") or settings.get("is_causal") is False:
        raise StartupError("models with bidirectional attention are not supported")
    if settings.get("attn_logit_softcapping"):
        raise StartupError("models with attn_logit_softcapping are not supported")
    return FAMILIES[model_type]


def _describe(family: Family, settings: Settings) -> ModelConfig:
    hidden_size, num_heads = count(settings, "hidden_size"), count(settings, "num_attention_heads")
    num_kv_heads = count(settings, "num_key_value_heads", num_heads)
    head_dim = count(settings, "head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise StartupError(f"{num_heads} attention heads cannot be grouped over {num_kv_heads} KV heads")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise StartupError(f"head size {head_dim} is not supported; it must be even and at most {MAX_HEAD_DIM}")
    activation = settings.get("hidden_activation") or settings.get("hidden_act", "silu")
    if activation not in _ACTIVATIONS:
        raise StartupError(f"activation {activation!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")

    context = count(settings, "max_position_embeddings")
    windows = _windows(family, settings)
    ropes = tuple(_rope(settings, context, sliding=window > 0) for window in windows)
    return ModelConfig(
        vocab_size=count(settings, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=count(settings, "intermediate_size"),
        num_layers=len(windows),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_position=_usable_context(settings, context, ropes),
        dtype=str(settings.get("dtype") or settings.get("torch_dtype") or "float32"),
        overflows_float16=family.overflows_float16,
        activation=_ACTIVATIONS[activation],
        norm_eps=number(settings, "rms_norm_eps", 1e-6),
        norm_offset=family.norm_offset,
        embedding_scale=hidden_size**0.5 if family.scales_embeddings else 1.0,
        attention_scale=number(settings, "query_pre_attn_scalar", head_dim) ** -0.5,
        windows=windows,
        ropes=ropes,
        qkv_bias=family.qkv_bias or switch(settings, "attention_bias"),
        out_bias=not family.qkv_bias and switch(settings, "attention_bias"),
        mlp_bias=switch(settings, "mlp_bias"),
        qk_norm=family.qk_norm,
        output_norms=family.output_norms,
        tied_embeddings=switch(settings, "tie_word_embeddings"),
        logit_cap=number(settings, "final_logit_softcapping") if settings.get("final_logit_softcapping") else 0.0,
    )


def _usable_context(settings: Settings, context: int, ropes: tuple[Rope, ...]) -> int:
    if chunks := settings.get("dual_chunk_attention_config"):  # Qwen's 1M models: up to here it is ordinary attention
        return min(context, count(chunks, "original_max_position_embeddings"))
    return max([context, *(int(rope.original_context * rope.factor) for rope in ropes if rope.kind == "yarn")])


def _windows(family: Family, settings: Settings) -> tuple[int, ...]:
    layers = range(count(settings, "num_hidden_layers"))
    kinds = settings.get("layer_types") or [
        "sliding_attention" if family.slides(settings, layer) else "full_attention" for layer in layers
    ]
    if len(kinds) != len(layers):
        raise ValueError(f"layer_types names {len(kinds)} layers of {len(layers)}")
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise StartupError(f"layers of type {min(unknown)!r} are not supported")
    window = count(settings, "sliding_window") if settings.get("sliding_window") else 0
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _rope(settings: Settings, context: int, *, sliding: bool) -> Rope:
    """Newer configs have `rope_parameters`, perhaps by layer type. Older ones have `rope_theta` and `rope_scaling`."""
    new: dict[str, Any] = settings.get("rope_parameters") or {}
    new = new.get("sliding_attention" if sliding else "full_attention", new) or {}
    if sliding and "rope_local_base_freq" in settings:  # `rope_scaling` is then for the full layers only
        return parse_rope(new, number(settings, "rope_local_base_freq"), context)
    merged = {"partial_rotary_factor": settings.get("partial_rotary_factor"), **(settings.get("rope_scaling") or new)}
    return parse_rope(merged, number(new, "rope_theta", number(settings, "rope_theta", 1e4)), context)
