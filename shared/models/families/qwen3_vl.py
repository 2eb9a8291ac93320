"""The text model of Qwen3-VL: Qwen3. Text has one position on all three axes, so M-RoPE is RoPE."""

from kvrelay.shared.models.families import qwen3

DEFAULTS = {**qwen3.DEFAULTS, "max_position_embeddings": 128000, "rope_theta": 5e5}

describe = qwen3.describe
