"""A model's config as it enters the page keys. A change to a name or a format here orphans stored pages.

Every field of the config and of its blocks enters, under `Class.field`, unless it is exempt. A field that has a default
is left out while all layers have that value. So a new field whose default is the old behaviour changes no key.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.long_tail.config import LongTailConfig
from kvrelay.shared.models.rope import Rope

# These affect only logits, limits, or where a checkpoint keeps its tensors.
_EXEMPT = {
    "ModelConfig.max_position",
    "ModelConfig.dtype",
    "ModelConfig.tied_embeddings",
    "ModelConfig.logit_scale",
    "ModelConfig.logit_cap",
    "ModelConfig.overflows_float16",
    "ModelConfig.tensor_names",
    "ModelConfig.quantization",  # It enters the keys beside the weights, so a front door need not know it.
    "LayerConfig.input_norms",
    "ExpertsConfig.layouts",
    "ModelConfig.scales_given_embeddings",  # It changes no page of tokens, and only the family decides it.
    # These change only the pages that an image touches, and enter those by the image's digest.
    "ModelConfig.longest_bidirectional_run",
    "LayerEmbeddingConfig.pad_token_id",
    "AttentionConfig.bidirectional_images",
    "NormedValueAttentionConfig.bidirectional_images",
    "SharedKvAttentionConfig.bidirectional_images",
}
# The names that release 0.1 gave these. They enter whatever their values.
_RELEASED = {
    "ModelConfig.vocab_size": "vocab_size",
    "ModelConfig.hidden_size": "hidden_size",
    "ModelConfig.norm_eps": "norm_eps",
    "ModelConfig.norm_offset": "norm_offset",
    "ModelConfig.embedding_scale": "embedding_scale",
    "LayerConfig.output_norms": "output_norms",
    "AttentionConfig.num_heads": "num_heads",
    "AttentionConfig.num_kv_heads": "num_kv_heads",
    "AttentionConfig.head_dim": "head_dim",
    "AttentionConfig.scale": "attention_scale",
    "AttentionConfig.rope": "ropes",
    "AttentionConfig.window": "windows",
    "AttentionConfig.qkv_bias": "qkv_bias",
    "AttentionConfig.out_bias": "out_bias",
    "AttentionConfig.qk_norm": "qk_norm",
    "MlpConfig.inner_size": "intermediate_size",
    "MlpConfig.activation": "activation",
    "MlpConfig.bias": "mlp_bias",
}
_ALWAYS_BY_LAYER = {"windows", "ropes"}  # Any other field is written once if all layers agree.
# Release 0.1 wrote these fields of a Rope in this order, without their names.
_RELEASED_ROPE_FIELDS = (
    "kind",
    "theta",
    "factor",
    "original_context",
    "slow_turns",
    "fast_turns",
    "amplitude",
    "whole_dimensions",
)


def kv_fields(config: ModelConfig) -> dict[str, str]:
    """All that decides the KV of given weights and tokens."""
    if isinstance(config, LongTailConfig):
        return config.kv_fields()
    by_layer = [dict(_fields(layer)) for layer in config.layers]
    fields = {"num_layers": str(config.num_layers), **dict(_fields(config))}
    for name in {name for layer in by_layer for name in layer}:
        values = [layer.get(name, "") for layer in by_layer]
        fields[name] = ",".join(values) if name in _ALWAYS_BY_LAYER or len(set(values)) > 1 else values[0]
    return fields


def _fields(config: Any) -> Iterator[tuple[str, str]]:
    for field in dataclasses.fields(config):
        name, value = f"{type(config).__name__}.{field.name}", getattr(config, field.name)
        if name in _EXEMPT or name == "ModelConfig.layers":
            continue
        if name == "LayerConfig.output_norms":  # Only their presence matters, and not their names.
            yield _RELEASED[name], _text(value is not None)
        elif name in _RELEASED:
            yield _RELEASED[name], _text(value)
        elif dataclasses.is_dataclass(value):
            yield from _fields(value)
        elif value != field.default:
            yield name, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, Rope):
        return _rope_text(value)
    if isinstance(value, tuple):
        return f"({' '.join(map(_text, value))})"
    return f"{value:.12g}" if isinstance(value, int | float) else str(value)


def _rope_text(rope: Rope) -> str:
    words = [_text(getattr(rope, name)) for name in _RELEASED_ROPE_FIELDS]
    for field in dataclasses.fields(rope):
        value = getattr(rope, field.name)
        if field.name not in _RELEASED_ROPE_FIELDS and value != field.default:
            words.append(f"{field.name}={_text(value)}")
    return " ".join(words)
