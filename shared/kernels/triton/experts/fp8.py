# mypy: allow-untyped-defs
"""The matmul of experts in fp8: on fp8 units with rounded activations, or else with weights widened in registers."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.fp8 import Fp8Matrices
from kvrelay.shared.kernels.triton.experts.dense import within
from kvrelay.shared.kernels.triton.experts.tiling import MatmulTiling, Tiling, Tilings, for_both
from kvrelay.shared.kernels.triton.fp8 import round_inputs, widen

# All read 128 inputs at a time, which is one block of them.
HOPPER_TILINGS = Tilings(
    {
        1: for_both(64, 128, warps=4, stages=6),
        16: for_both(128, 128, warps=4, stages=3),
        32: for_both(128, 128, warps=4, stages=3),
        64: Tiling(
            gate_up=MatmulTiling(128, 128, warps=4, stages=3),
            down=MatmulTiling(128, 128, warps=4, stages=3, registers=168),
        ),
    }
)
PORTABLE_TILINGS = Tilings({16: for_both(64, 128, warps=4, stages=3), 64: for_both(64, 128, warps=4, stages=2)})
SCALAR_TILINGS = Tilings({16: for_both(32, 128, warps=4, stages=2)})


class Operands(NamedTuple):
    x: Tensor
    x_scales: Tensor | None  # [blocks of inputs, rows of x], if x is rounded.
    weights: Tensor
    scales: Tensor
    X_WIDTH: Any
    BY_BLOCK: Any
    BLOCK_OUTPUTS: Any
    ASSEMBLY: Any


def operands(x: Tensor, matrices: Fp8Matrices) -> Operands:
    x_scales, values, by_block = None, matrices.values.view(torch.uint8), matrices.scales.shape[1] > 1
    if matrices.rounds_inputs:
        x, x_scales = round_inputs(x, matrices.block_inputs if by_block else 0, matrices.input_scale)
        values = matrices.values
    return Operands(
        x,
        x_scales,
        values,
        matrices.scales,
        X_WIDTH=tl.constexpr(x.shape[1]),
        BY_BLOCK=tl.constexpr(by_block),
        BLOCK_OUTPUTS=tl.constexpr(matrices.block_outputs),
        ASSEMBLY=tl.constexpr(x.is_cuda and x.itemsize == 2),
    )


@triton.jit
def _multiply_large(
    operands, x_rows, num_x_rows, has_pair, expert, n, ROWS: tl.constexpr, INPUTS: tl.constexpr, STAGES: tl.constexpr
):
    """For many pairs and whole blocks, with the activations as the left operand.

    A thread's results then belong to few pairs, so it needs few scales. The rows lie in one block, or by turns of 8 in
    one of the gate and one of the up projection.
    """
    STEPS: tl.constexpr = (INPUTS + 127) // 128
    k, is_second = tl.arange(0, 128), tl.arange(0, n.shape[0]) // 8 % 2 == 1
    x_at = operands.x + x_rows[:, None] * operands.X_WIDTH + k[None, :]
    values_at = operands.weights + expert * (ROWS * INPUTS) + (n[None, :] * INPUTS + k[:, None])
    scales = operands.scales + expert * (STEPS * (ROWS // 128))
    first_at, second_at = scales + tl.min(n) // 128, scales + tl.max(n) // 128
    result = tl.zeros((x_rows.shape[0], n.shape[0]), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        xs = tl.load(x_at + step * 128, has_pair[:, None], other=0.0)
        weights = tl.load(values_at + step * 128, within(k, step * 128, INPUTS)[:, None], other=0.0)
        x_scales = tl.load(operands.x_scales + step * num_x_rows + x_rows, has_pair, other=0.0)[:, None]
        first, second = tl.load(first_at + step * (ROWS // 128)), tl.load(second_at + step * (ROWS // 128))
        result += tl.dot(xs, weights) * tl.where(is_second[None, :], x_scales * second, x_scales * first)
    return result.T


@triton.jit
def _multiply(
    operands, x_rows, num_x_rows, has_pair, expert, n, ROWS: tl.constexpr, INPUTS: tl.constexpr, STAGES: tl.constexpr
):
    STEPS: tl.constexpr = (INPUTS + 127) // 128
    SCALES_WIDTH: tl.constexpr = ROWS // operands.BLOCK_OUTPUTS
    k = tl.arange(0, 128)
    x_at = operands.x + x_rows[None, :] * operands.X_WIDTH + k[:, None]
    values_at = operands.weights + expert * (ROWS * INPUTS) + (n[:, None] * INPUTS + k[None, :])
    scales = operands.scales + expert * ((STEPS if operands.BY_BLOCK else 1) * SCALES_WIDTH)
    scales_at = scales + n // operands.BLOCK_OUTPUTS
    result = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        xs = tl.load(x_at + step * 128, has_pair[None, :] & within(k, step * 128, operands.X_WIDTH)[:, None], other=0.0)
        weights = tl.load(values_at + step * 128, within(k, step * 128, INPUTS)[None, :], other=0.0)
        if operands.x_scales is None:
            weights = widen(weights, xs.dtype, operands.ASSEMBLY)
        if operands.BY_BLOCK:
            product = tl.dot(weights, xs, input_precision="ieee")
            if operands.x_scales is not None:
                product *= tl.load(operands.x_scales + step * num_x_rows + x_rows, has_pair, other=0.0)[None, :]
            result += product * tl.load(scales_at + step * SCALES_WIDTH)[:, None]
        else:
            result = tl.dot(weights, xs, result, input_precision="ieee")
    if not operands.BY_BLOCK:
        result *= tl.load(scales_at)[:, None]
        if operands.x_scales is not None:
            result *= tl.load(operands.x_scales + x_rows, has_pair, other=0.0)[None, :]
    return result * 256 if operands.x_scales is None else result


@triton.jit
def multiply(
    operands, x_rows, num_x_rows, has_pair, expert, n,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    WHOLE_BLOCKS: tl.constexpr = operands.BY_BLOCK and operands.BLOCK_OUTPUTS == 128 and n.shape[0] <= 128
    if operands.x_scales is not None and WHOLE_BLOCKS and x_rows.shape[0] >= 64:
        return _multiply_large(operands, x_rows, num_x_rows, has_pair, expert, n, ROWS, INPUTS, STAGES)
    else:
        return _multiply(operands, x_rows, num_x_rows, has_pair, expert, n, ROWS, INPUTS, STAGES)
