"""What the cache and the front door must know of a model that transformers runs. It needs no torch.

It is read from the config alone, so that most misfits are refused before a download. `inspection` holds the model to
it once that is built.
"""

import json
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from kvrelay.shared.cache.groups import CacheLayout, EveryPage, LayerCache, Window
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count, number
from kvrelay.shared.models.families.common import read_dtype, read_logit_cap, read_windows
from kvrelay.shared.models.layers.attention import MAX_HEAD_DIM
from kvrelay.shared.models.quantization.formats import LoadQuantization
from kvrelay.shared.models.quantization.spellings import find_quantization

# These say how to run or load a model, and some could have transformers fetch kernels. It never sees them.
WITHHELD_SETTINGS = {
    "_attn_implementation",
    "_experts_implementation",
    "_name_or_path",
    "architectures",
    "attn_implementation",
    "auto_map",
    "dtype",
    "experts_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
}
# A config that turns one of these on needs what the kernels or the cache do not have. The first is named.
_OBSTACLES = {
    "is_encoder_decoder": "an encoder",
    "alibi": "ALiBi",
    "index_topk": "sparse attention",
    "kv_lora_rank": "latent attention",
    "attention_chunk_size": "chunked attention",
    "conv_kernel": "recurrent state",
    "mamba_d_conv": "recurrent state",
    "text_config": "a text model inside another",
}
# These scalings of RoPE change with a sequence's length, but only beyond the context that the setting gives.
_ROPE_FIXED_UP_TO = {"dynamic": "max_position_embeddings", "longrope": "original_max_position_embeddings"}


@dataclass(frozen=True, kw_only=True)
class LongTailConfig(ModelConfig):
    """It has no `layers` of blocks, and so no projections that adapters could change."""

    model_type: str
    settings_json: str  # This is what transformers is given of config.json.
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # It has each layer's window, or 0 for a layer without one.
    inner_size: int  # This is the MLP's, or that of all experts together. It only serves estimates of memory.

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def check_ranks(self, num_ranks: int) -> None:
        if self.num_kv_heads % num_ranks:
            raise StartupError(f"--tp-size {num_ranks} does not divide the model's {self.num_kv_heads} KV heads")

    def cache_layout(self, kv_dtype: str, page_size: int, num_ranks: int = 1) -> CacheLayout:
        rules = [Window(window) if window else EveryPage() for window in self.windows]
        caches = [LayerCache(rule, self.num_kv_heads, self.head_dim) for rule in rules]
        return CacheLayout(caches, kv_dtype, page_size, num_ranks)

    def num_parameters(self, tp_size: int = 1) -> int:
        """An estimate. Every rank holds them all."""
        width = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim + 3 * self.inner_size
        return self.num_layers * self.hidden_size * width + super().num_parameters()

    def kv_fields(self) -> dict[str, str]:
        """Any setting may decide the KV, since nothing here knows what they mean."""
        return {"model_type": self.model_type, "settings": sha256(self.settings_json.encode()).hexdigest()}

    def for_transformers(self) -> Any:
        return _parse(json.loads(self.settings_json))


def refusal(model_type: str, reason: str) -> StartupError:
    return StartupError(f"model type {model_type!r} is not supported: {reason}. docs/models.md lists those that are")


def describe(folder: Path, settings: ConfigValues, quantize: LoadQuantization | None) -> LongTailConfig:
    """`settings` are those of the config.json in `folder`, and `quantize` is --quantization."""
    given = {name: value for name, value in settings.items() if name not in WITHHELD_SETTINGS}
    model_type = str(settings["model_type"])
    decoder = _find_decoder(model_type)
    _check_obstacles(model_type, given | (given.get("text_config") or {}))
    if described_in := find_quantization(folder, settings):
        raise refusal(model_type, f"it has quantized weights ({described_in}), and no family of its own")
    _check_architecture(model_type, decoder, settings.get("architectures") or [])
    if quantize:
        raise StartupError(f"--quantization needs a family of kvrelay's own, and model type {model_type!r} has none")
    parsed = _parse(given)
    # These settings have transformers' defaults, and its usual names for what this model type spells otherwise.
    resolved = parsed.to_dict() | {name: getattr(parsed, name, None) for name in parsed.attribute_map}
    _check_obstacles(model_type, resolved)

    hidden_size, num_heads = count(resolved, "hidden_size"), count(resolved, "num_attention_heads")
    head_dim = count(resolved, "head_dim", hidden_size // num_heads)
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise refusal(model_type, f"its head size of {head_dim} is odd, or larger than {MAX_HEAD_DIM}")
    try:
        windows = read_windows(resolved, slides=lambda layer: resolved.get("use_sliding_window", True))
    except StartupError as error:
        raise refusal(model_type, str(error)) from None
    context = _usable_context(resolved)
    num_experts = count(resolved, "num_local_experts", count(resolved, "num_experts", 1))
    return LongTailConfig(
        model_type=model_type,
        settings_json=json.dumps(given, sort_keys=True),
        vocab_size=count(resolved, "vocab_size"),
        hidden_size=hidden_size,
        layers=(),
        num_heads=num_heads,
        num_kv_heads=count(resolved, "num_key_value_heads", num_heads),
        head_dim=head_dim,
        windows=tuple(window if window < context else 0 for window in windows),
        inner_size=num_experts * count(resolved, "moe_intermediate_size", _inner_size(resolved)),
        max_position=context,
        dtype=read_dtype(settings),
        tied_embeddings=bool(resolved.get("tie_word_embeddings")),
        norm_eps=0.0,
        logit_scale=number(resolved, "logit_scale", 1) / number(resolved, "logits_scaling", 1),
        logit_cap=read_logit_cap(resolved),
    )


def _find_decoder(model_type: str) -> str:
    """The name of transformers' class for generating with this model type."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # This takes seconds.

    if (decoder := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)) is None:
        raise refusal(model_type, "transformers has no decoder for it, and no code from a checkpoint is run")
    return decoder


def _check_architecture(model_type: str, decoder: str, architectures: list[str]) -> None:
    """A checkpoint may name a class of its own where transformers uses another type's, as EXAONE 3 does with Llama."""
    decoder_names = {decoder.lower(), f"{model_type}ForCausalLM".lower()}
    if architectures and decoder_names.isdisjoint(map(str.lower, architectures)):
        raise refusal(model_type, f"the checkpoint is a {architectures[0]}, and not a {decoder}")


def _check_obstacles(model_type: str, settings: ConfigValues) -> None:
    for name, obstacle in _OBSTACLES.items():
        if settings.get(name):
            raise refusal(model_type, f"it has {obstacle} ({name}), and no family of its own")


def _parse(settings: ConfigValues) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:  # Its validators raise errors of their own.
        raise ValueError(str(error)) from error


def _usable_context(resolved: ConfigValues) -> int:
    rope = resolved.get("rope_parameters") or {}
    ropes = [each for each in (rope, *rope.values()) if isinstance(each, dict)]  # There may be one for each layer type.
    context = count(resolved, "max_position_embeddings")
    for each in ropes:
        if name := _ROPE_FIXED_UP_TO.get(each.get("rope_type", "")):
            context = min(context, count({**resolved, **each}, name))
    return context


def _inner_size(resolved: ConfigValues) -> int:
    size = resolved.get("intermediate_size")
    return size if isinstance(size, int) else 4 * count(resolved, "hidden_size")
