# mypy: allow-untyped-defs
"""What the matmuls of the four-bit formats share. `expert_formats.nibbles` describes the layout."""

import triton
import triton.language as tl

from kvrelay.shared.kernels.expert_formats import nibbles
from kvrelay.shared.kernels.triton.experts.tiling import for_both

RUN = tl.constexpr(nibbles.RUN)
_WORDS = tl.constexpr(nibbles.WORDS_PER_RUN)

HOPPER_TILINGS = {
    1: for_both(64, 128, warps=4, stages=6),
    16: for_both(64, 128, warps=4, stages=5),
    32: for_both(128, 128, warps=4, stages=4),
    64: for_both(128, 128, warps=4, stages=3),
    128: for_both(128, 128, warps=4, stages=2),
    256: for_both(128, 128, warps=8, stages=3),
}
PORTABLE_TILINGS = {16: for_both(64, 128, warps=4, stages=3), 64: for_both(64, 128, warps=4, stages=2)}
FLOAT32_TILINGS = {16: for_both(32, 128, warps=4, stages=2)}


@triton.jit
def load_words(values, run, n, ROWS: tl.constexpr):
    """[rows, 16] words of one run. `run` counts those of all experts."""
    return tl.load(values + run * (ROWS * _WORDS) + (n[:, None] * _WORDS + tl.arange(0, _WORDS)[None, :]))
