# mypy: allow-untyped-defs
"""The matmul of experts in fp8: on fp8 units with rounded activations, or else with weights widened in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.fp8 import Fp8Matrices
from kvrelay.shared.kernels.triton.experts.dense import within
from kvrelay.shared.kernels.triton.experts.tiling import for_both
from kvrelay.shared.kernels.triton.fp8 import round_inputs, widen

# All read 128 inputs at a time, which is one block of them.
HOPPER_TILINGS = {
    1: for_both(64, 128, warps=4, stages=6),
    16: for_both(64, 128, warps=4, stages=5),
    32: for_both(64, 128, warps=4, stages=4),
    64: for_both(128, 128, warps=8, stages=4),
    128: for_both(128, 128, warps=8, stages=3),
}
PORTABLE_TILINGS = {16: for_both(64, 128, warps=4, stages=3), 64: for_both(64, 128, warps=4, stages=2)}
FLOAT32_TILINGS = {16: for_both(32, 128, warps=4, stages=2)}


def operands(x: Tensor, matrices: Fp8Matrices) -> tuple:
    x_scales, by_block = None, matrices.scales.shape[1] > 1
    if matrices.rounds_inputs:
        x, x_scales = round_inputs(x, matrices.block_inputs if by_block else 0, matrices.input_scale)
    values = matrices.values if matrices.rounds_inputs else matrices.values.view(torch.uint8)
    constants = x.shape[1], by_block, matrices.block_outputs, x.is_cuda and x.itemsize == 2
    return x, x_scales, values, matrices.scales, *map(tl.constexpr, constants)


@triton.jit
def multiply(
    operands, x_rows, num_x_rows, has_pair, expert, n,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    x, x_scales, values, scales = operands[0], operands[1], operands[2], operands[3]
    X_WIDTH: tl.constexpr = operands[4]
    BY_BLOCK: tl.constexpr = operands[5]
    BLOCK_OUTPUTS: tl.constexpr = operands[6]
    STEPS: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
    SCALES_WIDTH: tl.constexpr = ROWS // BLOCK_OUTPUTS
    k = tl.arange(0, BLOCK_K)
    x_at = x + x_rows[None, :] * X_WIDTH + k[:, None]
    values_at = values + expert * (ROWS * INPUTS) + (n[:, None] * INPUTS + k[None, :])
    scales_at = scales + expert * ((STEPS if BY_BLOCK else 1) * SCALES_WIDTH) + n // BLOCK_OUTPUTS
    result = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        column = step * BLOCK_K
        xs = tl.load(x_at + column, has_pair[None, :] & within(k, column, X_WIDTH)[:, None], other=0.0)
        weights = tl.load(values_at + column, within(k, column, INPUTS)[None, :], other=0.0)
        if x_scales is None:
            weights = widen(weights, xs.dtype, operands[7])
        if BY_BLOCK:
            product = tl.dot(weights, xs, input_precision="ieee")
            if x_scales is not None:
                product *= tl.load(x_scales + step * num_x_rows + x_rows, has_pair, other=0.0)[None, :]
            result += product * tl.load(scales_at + step * SCALES_WIDTH)[:, None]
        else:
            result = tl.dot(weights, xs, result, input_precision="ieee")
    if not BY_BLOCK:
        result *= tl.load(scales_at)[:, None]
        if x_scales is not None:
            result *= tl.load(x_scales + x_rows, has_pair, other=0.0)[None, :]
    return result * 256 if x_scales is None else result
