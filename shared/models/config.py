"""Reads config.json, in any of its spellings, into one description of the decoder.

transformers is not used for this: importing it takes seconds, and what it returns changes between its releases, whereas
page keys must not.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.families import FAMILIES, Family, Settings
from kvrelay.shared.models.rope import Rope, parse_rope
from kvrelay.shared.models.source import read_json

MAX_HEAD_DIM = 256
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position: int  # the usable context
    dtype: str  # of the checkpoint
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
        raise StartupError(f"{folder} is not a model folder: it has no config.json")
    settings = read_json(path)
    try:
        if settings.get("model_type") == "gemma3":  # the text model of a checkpoint that also has a vision tower
            settings = {**settings, **settings["text_config"], "model_type": "gemma3_text"}
        family = _family(settings)
        return _describe(family, {**family.defaults, **settings})
    except KeyError as error:
        raise StartupError(f"{path} lacks the setting {error}") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise StartupError(f"{path} has a malformed setting: {error}") from error


def _family(settings: Settings) -> Family:
    """The checkpoint's family, unless it uses something that the decoder would misread."""
    model_type = settings.get("model_type")
    if model_type not in FAMILIES:
        name = (settings.get("architectures") or ["unknown architecture"])[0]
        supported = ", ".join(family.name for family in FAMILIES.values())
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
    hidden_size, num_heads = _size(settings, "hidden_size"), _size(settings, "num_attention_heads")
    num_kv_heads = _size(settings, "num_key_value_heads", num_heads)
    head_dim = _size(settings, "head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise StartupError(f"{num_heads} attention heads cannot be grouped over {num_kv_heads} KV heads")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise StartupError(f"head size {head_dim} is not supported; it must be even and at most {MAX_HEAD_DIM}")
    activation = settings.get("hidden_activation") or settings.get("hidden_act", "silu")
    if activation not in _ACTIVATIONS:
        raise StartupError(f"activation {activation!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")

    context = _size(settings, "max_position_embeddings")
    windows = _windows(family, settings)
    ropes = tuple(_rope(settings, context, sliding=window > 0) for window in windows)
    stretched = [int(rope.original_context * rope.factor) for rope in ropes if rope.kind == "yarn"]
    return ModelConfig(
        family=family.name,
        vocab_size=_size(settings, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_size(settings, "intermediate_size"),
        num_layers=len(windows),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_position=max([context, *stretched]),
        dtype=str(settings.get("dtype") or settings.get("torch_dtype") or "float32"),
        activation=_ACTIVATIONS[activation],
        norm_eps=float(settings.get("rms_norm_eps", 1e-6)),
        norm_offset=family.norm_offset,
        embedding_scale=hidden_size**0.5 if family.scales_embeddings else 1.0,
        attention_scale=float(settings.get("query_pre_attn_scalar", head_dim)) ** -0.5,
        windows=windows,
        ropes=ropes,
        qkv_bias=family.qkv_bias or bool(settings.get("attention_bias")),
        out_bias=not family.qkv_bias and bool(settings.get("attention_bias")),
        mlp_bias=bool(settings.get("mlp_bias")),
        qk_norm=family.qk_norm,
        output_norms=family.output_norms,
        tied_embeddings=bool(settings.get("tie_word_embeddings")),
        logit_cap=float(settings.get("final_logit_softcapping") or 0),
    )


def _size(settings: Settings, name: str, default: int | None = None) -> int:
    value = settings[name] if default is None else settings.get(name) or default
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}, not a positive integer")
    return value


def _windows(family: Family, settings: Settings) -> tuple[int, ...]:
    layers = range(_size(settings, "num_hidden_layers"))
    kinds = settings.get("layer_types") or [
        "sliding_attention" if family.slides(settings, layer) else "full_attention" for layer in layers
    ]
    if len(kinds) != len(layers):
        raise ValueError(f"layer_types names {len(kinds)} layers of {len(layers)}")
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise StartupError(f"layers of type {min(unknown)!r} are not supported")
    window = _size(settings, "sliding_window") if settings.get("sliding_window") else 0
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _rope(settings: Settings, context: int, *, sliding: bool) -> Rope:
    """Newer configs have `rope_parameters`, perhaps by layer type. Older ones have `rope_theta` and `rope_scaling`."""
    new: dict[str, Any] = settings.get("rope_parameters") or {}
    new = new.get("sliding_attention" if sliding else "full_attention", new) or {}
    if sliding and "rope_local_base_freq" in settings:  # `rope_scaling` is then for the full layers only
        return parse_rope(new, settings["rope_local_base_freq"], context)
    merged = {"partial_rotary_factor": settings.get("partial_rotary_factor"), **(settings.get("rope_scaling") or new)}
    return parse_rope(merged, new.get("rope_theta") or settings.get("rope_theta", 1e4), context)
