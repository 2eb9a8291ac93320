# mypy: allow-untyped-defs
"""What the down projection's programs add to a layer's counts; see `expert_usage`."""

import triton
import triton.language as tl

from kvrelay.shared.kernels import expert_usage
from kvrelay.shared.kernels.triton.experts.grouping import NO_PAIR

_STEPS, _TOUCHED_IF_UNIFORM = tl.constexpr(expert_usage.STEPS), tl.constexpr(expert_usage.TOUCHED_IF_UNIFORM)
_BY_EXPERT = tl.constexpr(expert_usage.BY_EXPERT)
_COUNTED_ROWS = tl.constexpr(512)


@triton.jit
def count_step(usage, rows, tokens, NUM_OWN: tl.constexpr, MISS: tl.constexpr):
    """`MISS` is the chance that a token passes an expert by, under uniform routing."""
    real = tokens
    if rows is not None:
        index, real = tl.arange(0, _COUNTED_ROWS), 0
        for start in range(0, tokens, _COUNTED_ROWS):
            real += tl.sum((tl.load(rows + start + index, start + index < tokens, other=-1) >= 0).to(tl.int32))
    if real > 0:
        touched = NUM_OWN * (1 - tl.exp(real * tl.log(tl.full((), MISS, tl.float32))))
        tl.atomic_add(usage + _STEPS, 1.0, sem="relaxed")
        tl.atomic_add(usage + _TOUCHED_IF_UNIFORM, touched.to(tl.float64), sem="relaxed")


@triton.jit
def count_tile(usage, expert, pairs, tile, tile_experts):
    counts = usage + _BY_EXPERT + 2 * expert
    tl.atomic_add(counts, tl.sum((pairs != NO_PAIR).to(tl.int32)).to(tl.float64), sem="relaxed")
    is_first = True
    if tile_experts is not None:  # The first tiles belong to the padding, so this one has a predecessor.
        is_first = tl.load(tile_experts + tile - 1) != expert
    if is_first:
        tl.atomic_add(counts + 1, 1.0, sem="relaxed")
