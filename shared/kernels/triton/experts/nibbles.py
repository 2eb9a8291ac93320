# mypy: allow-untyped-defs
"""What the matmuls of the four-bit formats share. `expert_formats.nibbles` describes the layout."""

import triton
import triton.language as tl

from kvrelay.shared.kernels.packed import INPUT_BLOCK, WORDS_PER_BLOCK
from kvrelay.shared.kernels.triton.experts.dense import within
from kvrelay.shared.kernels.triton.experts.tiling import MatmulTiling, Tiling, Tilings, for_both

RUN = tl.constexpr(INPUT_BLOCK)
WORDS = tl.constexpr(WORDS_PER_BLOCK)

HOPPER_SMALL_TILES = {
    1: Tiling(gate_up=MatmulTiling(64, 256, warps=4, stages=4), down=MatmulTiling(32, 512, warps=4, stages=4)),
    16: for_both(128, 128, warps=4, stages=4),
    32: for_both(128, 128, warps=4, stages=3),
    64: for_both(128, 128, warps=4, stages=3),
}
PORTABLE_TILINGS = Tilings({16: for_both(64, 128, warps=4, stages=3), 64: for_both(64, 128, warps=4, stages=2)})
SCALAR_TILINGS = Tilings({16: for_both(32, 128, warps=4, stages=2)})


@triton.jit
def multiply_runs(
    UNPACK: tl.constexpr, operands, x, order, x_rows, has_pair, expert, n,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`UNPACK(operands, expert, runs, n, …)` gives the weights of one run of each row. `order` is int4's act-order.

    A tile of one pair may take several runs at a time, since a program is otherwise one long chain of small matmuls.
    Each of those runs then has its own copy of the rows, and its own column of the tile.
    """
    RUNS: tl.constexpr = (INPUTS + RUN - 1) // RUN
    WAYS: tl.constexpr = BLOCK_K // RUN
    HEIGHT: tl.constexpr = n.shape[0]
    PAIRS: tl.constexpr = x_rows.shape[0]
    k, row_ways, column_ways = tl.arange(0, RUN), tl.arange(0, WAYS * HEIGHT) // HEIGHT, tl.arange(0, PAIRS)
    if WAYS > 1:
        n = n[None, :].broadcast_to(WAYS, HEIGHT).reshape(WAYS * HEIGHT)
        x_rows, has_pair = tl.zeros_like(x_rows) + tl.max(x_rows), column_ways < WAYS
    x_at = x + x_rows[None, :] * INPUTS
    result = tl.zeros((WAYS * HEIGHT, PAIRS), tl.float32)
    for run in tl.range(0, RUNS, WAYS, num_stages=STAGES):
        if WAYS > 1:
            runs, inputs = tl.minimum(row_ways + run, RUNS - 1), k[:, None] + (column_ways[None, :] + run) * RUN
            exists = has_pair[None, :] & (inputs < INPUTS)
        else:
            runs, inputs = tl.zeros_like(n) + run, k[:, None] + run * RUN
            exists = has_pair[None, :] & within(k, run * RUN, INPUTS)[:, None]
        if order is not None:
            inputs = tl.load(order + expert * INPUTS + inputs, inputs < INPUTS, other=0)
        xs = tl.load(x_at + inputs, exists, other=0.0)
        weights = UNPACK(operands, expert, runs, n, ROWS, INPUTS, xs.dtype)
        result = tl.dot(weights, xs, result, input_precision="ieee")
    if WAYS > 1:
        own = tl.sum(tl.where(row_ways[:, None] == column_ways[None, :], result, 0.0), 1)
        return tl.sum(own.reshape(WAYS, HEIGHT), 0)[:, None].broadcast_to(HEIGHT, PAIRS)
    else:
        return result


@triton.jit
def load_by_run(table, expert, runs, n, ROWS: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr):
    """[rows, WIDTH] of a table that is [experts, runs, ROWS, WIDTH]."""
    RUNS: tl.constexpr = (INPUTS + RUN - 1) // RUN
    starts = (runs * ROWS + n) * WIDTH
    return tl.load(table + expert * (RUNS * ROWS * WIDTH) + (starts[:, None] + tl.arange(0, WIDTH)[None, :]))
