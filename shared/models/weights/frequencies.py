"""The frequencies that follow from a RoPE's settings."""

import math

import torch

from kvrelay.shared.models.rope import Rope, RopeKind


def rope_frequencies(rope: Rope, head_dim: int) -> torch.Tensor:
    """Radians per position, [head_dim / 2]. The arithmetic is in float32, as it was in training."""
    base = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.kind is RopeKind.LLAMA3:
        turns = rope.original_context * base / (2 * math.pi)
        kept = ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
    elif rope.kind is RopeKind.YARN:
        first, last = (
            head_dim * math.log(rope.original_context / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.whole_dimensions:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        kept = 1 - ((torch.arange(head_dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
    else:
        return base / rope.factor
    return base / rope.factor * (1 - kept) + base * kept
