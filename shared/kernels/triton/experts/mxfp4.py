# mypy: allow-untyped-defs
"""The matmul of experts in MXFP4. `expert_formats.mxfp4` says why shifts and masks are enough to unpack them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.mxfp4 import Mxfp4Matrices
from kvrelay.shared.kernels.triton.experts.nibbles import (
    HOPPER_SMALL_TILES,
    PORTABLE_TILINGS,
    RUN,
    SCALAR_TILINGS,
    WORDS,
    load_by_run,
    multiply_runs,
)
from kvrelay.shared.kernels.triton.experts.tiling import MatmulTiling, Tiling, Tilings

__all__ = ["HOPPER_TILINGS", "PORTABLE_TILINGS", "SCALAR_TILINGS", "multiply", "operands"]

_LARGE_TILES = {
    128: Tiling(gate_up=MatmulTiling(128, 128, warps=4, stages=3), down=MatmulTiling(256, 128, warps=8, stages=3))
}
HOPPER_TILINGS = Tilings(HOPPER_SMALL_TILES | _LARGE_TILES, roomy_up_to=32)


class Operands(NamedTuple):
    x: Tensor
    words: Tensor
    exponents: Tensor
    row_scales: Tensor


def operands(x: Tensor, matrices: Mxfp4Matrices) -> Operands:
    return Operands(x, matrices.values, matrices.exponents.view(torch.uint8), matrices.row_scales)


@triton.jit
def _scaled(pair, scales, DTYPE: tl.constexpr):
    """Both halves of a word as bfloat16, times the scale that is in both halves of `scales`."""
    if tl.bfloat16 == DTYPE:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 r, z; mov.b32 z, 0x80008000; fma.rn.bf16x2 r, $2, $3, z; mov.b32 {$0, $1}, r; }",
            "=h,=h,r,r", [pair, scales], dtype=(tl.int16, tl.int16), is_pure=True, pack=1,
        )  # fmt: skip
        return tl.join(low, high)
    else:  # A bfloat16 is the upper half of a float32.
        scale = (scales << 16).to(tl.float32, bitcast=True)
        low, high = (pair << 16).to(tl.float32, bitcast=True), (pair >> 16 << 16).to(tl.float32, bitcast=True)
        return tl.join((low * scale).to(DTYPE), (high * scale).to(DTYPE))


@triton.jit
def _unpack(operands, expert, runs, n, ROWS: tl.constexpr, INPUTS: tl.constexpr, DTYPE: tl.constexpr):
    """Triton loads straight into the tensor cores' layout only while no `arange` enters the arithmetic here."""
    words = load_by_run(operands.words, expert, runs, n, ROWS, INPUTS, WORDS)
    exponents = load_by_run(operands.exponents, expert, runs, n, ROWS, INPUTS, 4)
    words = words.to(tl.uint32, bitcast=True).reshape(n.shape[0], 4, 4)
    scales = exponents.to(tl.int32)[:, None, :] * 0x00800080
    first = _scaled(words & 0x81C081C0, scales, DTYPE)
    second = _scaled(words << 3 & 0x81C081C0, scales, DTYPE)
    third = _scaled(words << 6 & 0x81C081C0, scales, DTYPE)
    fourth = _scaled(words << 1 & 0x80008000 | words >> 3 & 0x01800180 | words >> 7 & 0x00400040, scales, DTYPE)
    weights = tl.join(tl.join(first, second), tl.join(third, fourth))  # [rows, thread, j, h, low bit of i, high bit]
    return weights.permute(0, 2, 5, 4, 1, 3).reshape(words.shape[0], RUN).to(DTYPE, bitcast=True)


@triton.jit
def multiply(
    operands, x_rows, num_x_rows, has_pair, expert, n,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    result = multiply_runs(
        _unpack, operands, operands.x, None, x_rows, has_pair, expert, n, ROWS, INPUTS, BLOCK_K, STAGES
    )
    return result * tl.load(operands.row_scales + expert * ROWS + n)[:, None]
