# mypy: allow-untyped-defs
"""The matmul of experts in the model's dtype."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.dense import DenseMatrices
from kvrelay.shared.kernels.triton.experts.tiling import MatmulTiling, Tiling, Tilings, for_both

HOPPER_TILINGS = Tilings(
    {
        1: Tiling(gate_up=MatmulTiling(32, 128, warps=2, stages=6), down=MatmulTiling(64, 128, warps=4, stages=4)),
        16: for_both(64, 128, warps=4, stages=3),
        32: for_both(64, 128, warps=4, stages=3),
        64: for_both(128, 64, warps=4, stages=3),
        128: for_both(256, 64, warps=8, stages=4),
    }
)
PORTABLE_TILINGS = Tilings({16: for_both(64, 64, warps=4, stages=4), 64: for_both(128, 32, warps=8, stages=4)})
SCALAR_TILINGS = Tilings(dict.fromkeys((16, 32), for_both(64, 32, warps=4, stages=3)))


def operands(x: Tensor, matrices: DenseMatrices) -> tuple:
    return x, matrices.values


@triton.jit
def within(k, column, INPUTS: tl.constexpr):
    """Which of these columns from `column` on exist. The compiler drops the mask where the blocks divide the inputs."""
    return (k + column < INPUTS) | (INPUTS // k.shape[0] * k.shape[0] == INPUTS)


@triton.jit
def multiply(
    operands, x_rows, num_x_rows, has_pair, expert, n,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    x, values = operands
    k = tl.arange(0, BLOCK_K)
    x_at = x + x_rows[None, :] * INPUTS + k[:, None]
    values_at = values + expert * (ROWS * INPUTS) + (n[:, None] * INPUTS + k[None, :])
    # The largest tiles are 5% faster with the activations as the left operand.
    SWAPS: tl.constexpr = x_rows.shape[0] >= 128
    result = tl.zeros((x_rows.shape[0], n.shape[0]) if SWAPS else (n.shape[0], x_rows.shape[0]), tl.float32)
    for column in range(0, INPUTS, BLOCK_K):
        has_input = within(k, column, INPUTS)
        xs = tl.load(x_at + column, has_pair[None, :] & has_input[:, None], other=0.0)
        weights = tl.load(values_at + column, has_input[None, :], other=0.0)
        result = tl.dot(xs.T, weights.T, result) if SWAPS else tl.dot(weights, xs, result, input_precision="ieee")
    return result.T if SWAPS else result
