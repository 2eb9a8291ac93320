"""The frequencies that follow from a RoPE's settings."""

import math

import torch

from kvrelay.shared.models.rope import Rope, RopeKind


def rope_frequencies(rope: Rope, head_dim: int) -> torch.Tensor:
    """Radians per position, for each pair that is rotated. The arithmetic is in float32, as it was in training."""
    width = rope.width(head_dim)
    base = 1.0 / rope.theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if rope.kind is RopeKind.PROPORTIONAL:
        base[int(rope.fraction * width // 2) :] = 0
    if rope.kind is RopeKind.LLAMA3:
        turns = rope.original_context * base / (2 * math.pi)
        kept = ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
    elif rope.kind is RopeKind.YARN:
        first, last = (
            width * math.log(rope.original_context / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.whole_dimensions:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        kept = 1 - ((torch.arange(width // 2) - first) / (last - first or 0.001)).clamp(0, 1)
    else:
        return base / rope.factor
    return base / rope.factor * (1 - kept) + base * kept
