# mypy: allow-untyped-defs
"""The matmul of experts in int4."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.int4 import Int4Matrices
from kvrelay.shared.kernels.triton.experts.dense import within
from kvrelay.shared.kernels.triton.experts.nibbles import (
    FLOAT32_TILINGS,
    HOPPER_TILINGS,
    PORTABLE_TILINGS,
    RUN,
    load_words,
)

__all__ = ["FLOAT32_TILINGS", "HOPPER_TILINGS", "PORTABLE_TILINGS", "multiply", "operands"]


def operands(x: Tensor, matrices: Int4Matrices) -> tuple:
    size = matrices.group_size
    stretch = RUN.value if size >= matrices.shape.inputs else math.gcd(size, RUN.value)  # No group ends within one.
    return x, matrices.values, matrices.groups, matrices.order, tl.constexpr(size), tl.constexpr(stretch)


@triton.jit
def _by_input(first, second, third, fourth):
    """Takes the words that hold each of the four codes, and gives their halves as int16 [rows, 128].

    No data moves between threads: each has loaded the very codes that the tensor cores want from it.
    """
    words = tl.join(tl.join(first, third), tl.join(second, fourth))
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    rows: tl.constexpr = first.shape[0]
    return halves.reshape(rows, 4, 4, 4, 2).permute(0, 2, 3, 1, 4).reshape(rows, RUN)


@triton.jit
def _spread(by_group):
    """[rows, groups] as [rows, 128], with each group's number at all its inputs."""
    rows: tl.constexpr = by_group.shape[0]
    groups: tl.constexpr = by_group.shape[1]
    return by_group[:, :, None].broadcast_to(rows, groups, RUN // groups).reshape(rows, RUN)


@triton.jit
def _unpack(words, groups, DTYPE: tl.constexpr):
    """A nibble in the last bits of a suitable power of two is that power plus the nibble, so nothing is converted."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    POWER: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400  # These are 128 and 1,024.
    POWERS: tl.constexpr = POWER * 0x10001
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
    x, values, groups, order = operands[0], operands[1], operands[2], operands[3]
    GROUP: tl.constexpr = operands[4]
    STRETCH: tl.constexpr = operands[5]
    RUNS: tl.constexpr = (INPUTS + RUN - 1) // RUN
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    k, stretches = tl.arange(0, RUN), tl.arange(0, RUN // STRETCH) * STRETCH
    x_at = x + x_rows[None, :] * INPUTS
    groups_at = groups + expert * (GROUPS * ROWS) + n[:, None]
    result = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float32)
    for step in tl.range(RUNS, num_stages=STAGES):
        columns, has_input = k + step * RUN, within(k, step * RUN, INPUTS)
        if order is not None:
            columns = tl.load(order + expert * INPUTS + columns, has_input, other=0)
        xs = tl.load(x_at + columns[:, None], has_pair[None, :] & has_input[:, None], other=0.0)
        group_ids = tl.minimum((stretches + step * RUN) // GROUP, GROUPS - 1)
        words = load_words(values, expert * RUNS + step, n, ROWS)
        weights = _unpack(words, tl.load(groups_at + group_ids[None, :] * ROWS), xs.dtype)
        result = tl.dot(weights, xs, result, input_precision="ieee")
    return result
