# mypy: allow-untyped-defs
"""The matmul of experts in int4."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.int4 import Int4Matrices
from kvrelay.shared.kernels.triton.experts.nibbles import (
    HOPPER_SMALL_TILES,
    PORTABLE_TILINGS,
    RUN,
    SCALAR_TILINGS,
    WORDS,
    load_by_run,
    multiply_runs,
)
from kvrelay.shared.kernels.triton.experts.tiling import Tilings, for_both

__all__ = ["HOPPER_TILINGS", "PORTABLE_TILINGS", "SCALAR_TILINGS", "multiply", "operands"]

_LARGE_TILES = dict.fromkeys((128, 256), for_both(128, 128, warps=8, stages=3))
HOPPER_TILINGS = Tilings(HOPPER_SMALL_TILES | _LARGE_TILES, roomy_up_to=32)


class Operands(NamedTuple):
    x: Tensor
    words: Tensor
    groups: Tensor
    order: Tensor | None
    GROUP: Any
    STRETCH: Any  # A run is divided into stretches of so many inputs, within which no group ends.


def operands(x: Tensor, matrices: Int4Matrices) -> Operands:
    size = matrices.group_size
    stretch = RUN.value if size >= matrices.shape.inputs else math.gcd(size, RUN.value)
    return Operands(x, matrices.values, matrices.groups, matrices.order, tl.constexpr(size), tl.constexpr(stretch))


@triton.jit
def _by_input(first, second, third, fourth):
    """Takes the words that hold each of the four codes, and gives their halves as int16 [rows, 128].

    No data moves between threads: each has loaded the very codes that the tensor cores want from it.
    """
    words = tl.join(tl.join(first, third), tl.join(second, fourth))
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return halves.reshape(first.shape[0], 4, 4, 4, 2).permute(0, 2, 3, 1, 4).reshape(first.shape[0], RUN)


@triton.jit
def _spread(by_group):
    """[rows, groups] as [rows, 128], with each group's number at all its inputs."""
    spread = by_group[:, :, None].broadcast_to(by_group.shape[0], by_group.shape[1], RUN // by_group.shape[1])
    return spread.reshape(by_group.shape[0], RUN)


@triton.jit
def _unpack(operands, expert, runs, n, ROWS: tl.constexpr, INPUTS: tl.constexpr, DTYPE: tl.constexpr):
    """A nibble in the last bits of a suitable power of two is that power plus the nibble, so nothing is converted."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    POWER: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400  # These are 128 and 1,024.
    POWERS: tl.constexpr = POWER * 0x10001
    GROUPS: tl.constexpr = (INPUTS + operands.GROUP - 1) // operands.GROUP
    words = load_by_run(operands.words, expert, runs, n, ROWS, INPUTS, WORDS)
    stretches = runs[:, None] * RUN + tl.arange(0, RUN // operands.STRETCH)[None, :] * operands.STRETCH
    group_ids = tl.minimum(stretches // operands.GROUP, GROUPS - 1)
    groups = tl.load(operands.groups + expert * (GROUPS * ROWS) + (group_ids * ROWS + n[:, None]))
    codes = _by_input(
        words & 0x000F000F | POWERS,
        (words >> 4) & 0x000F000F | POWERS,
        (words >> 8) & 0x000F000F | POWERS,
        (words >> 12) & 0x000F000F | POWERS,
    )
    zeros = (groups & 15 | POWER).to(tl.int16).to(HALF, bitcast=True)
    scales = (groups & -16).to(tl.float32, bitcast=True).to(DTYPE)
    return (codes.to(HALF, bitcast=True) - _spread(zeros)).to(DTYPE) * _spread(scales)


@triton.jit
def multiply(
    operands, x_rows, num_x_rows, has_pair, expert, n,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    return multiply_runs(
        _unpack, operands, operands.x, operands.order, x_rows, has_pair, expert, n, ROWS, INPUTS, BLOCK_K, STAGES
    )
