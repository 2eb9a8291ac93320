"""The text model of Qwen2-VL and Qwen2.5-VL: Qwen2. Text has one position on all three axes, so M-RoPE is RoPE."""

from kvrelay.shared.models.families import qwen2

DEFAULTS = {
    **qwen2.DEFAULTS,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}

describe = qwen2.describe
