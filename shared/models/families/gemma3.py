"""Gemma 3: five sliding layers to each full one, with a RoPE for each kind, and norms on both sides of every block."""

from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count
from kvrelay.shared.models.families.common import read_attention, read_mlp, read_model, read_windows

DEFAULTS = {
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
    "mm_tokens_per_image": 256,
}


def describe(settings: ConfigValues) -> ModelConfig:
    has_tower = "text_config" in settings  # transformers has a default for the tower's config.
    layers = [
        LayerConfig(
            read_attention(settings, window, qk_norm=True, bidirectional_images=has_tower),
            read_mlp(settings),
            input_norms=("input_layernorm", "pre_feedforward_layernorm"),
            output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        )
        for window in read_windows(settings, lambda layer: (layer + 1) % count(settings, "sliding_window_pattern") > 0)
    ]
    return read_model(
        settings,
        layers,
        norm_offset=1.0,
        embedding_scale=count(settings, "hidden_size") ** 0.5,
        overflows_float16=True,
        longest_bidirectional_run=count(settings, "mm_tokens_per_image") if has_tower else 0,
    )
