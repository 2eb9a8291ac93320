"""What sets each model family apart from the one decoder that serves them all."""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.shared.models.config_values import Settings, count, switch


@dataclass(frozen=True)
class Family:
    # What transformers assumes where config.json is silent. Published configs rely on these.
    defaults: Settings
    # Whether a layer slides, for configs that have a window but no `layer_types`.
    slides: Callable[[Settings, int], bool] = lambda settings, layer: False
    qkv_bias: bool = False  # whatever `attention_bias` says
    qk_norm: bool = False
    output_norms: bool = False  # attention and MLP outputs are normed before they join the residual
    norm_offset: float = 0.0  # added to every norm's weight
    scales_embeddings: bool = False  # by the square root of the hidden size
    overflows_float16: bool = False  # its trained activations do


def _qwen_slides(settings: Settings, layer: int) -> bool:
    return switch(settings, "use_sliding_window") and layer >= settings["max_window_layers"]


def _gemma_slides(settings: Settings, layer: int) -> bool:
    return (layer + 1) % count(settings, "sliding_window_pattern") != 0


_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_MISTRAL = Family(
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    slides=lambda settings, layer: True,
)

# By the `model_type` of config.json.
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,  # how transformers saves a Mistral that has `layer_types`
    "qwen2": Family(_QWEN_DEFAULTS, slides=_qwen_slides, qkv_bias=True),
    "qwen3": Family({**_QWEN_DEFAULTS, "head_dim": 128}, slides=_qwen_slides, qk_norm=True),
    "gemma3_text": Family(
        _GEMMA3_DEFAULTS,
        slides=_gemma_slides,
        qk_norm=True,
        output_norms=True,
        norm_offset=1.0,
        scales_embeddings=True,
        overflows_float16=True,
    ),
}
# Checkpoints with a vision tower, and the type of their `text_config` where it names none.
TEXT_MODELS = {"gemma3": "gemma3_text", "mistral3": "mistral"}
