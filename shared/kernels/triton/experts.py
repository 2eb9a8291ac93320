# mypy: allow-untyped-defs
"""A mixture of experts in Triton, under the names and signatures of `reference.experts`.

Two matmuls run over tiles of pairs that share an expert. The grids and buffers depend only on the number of tokens, and
the programs of unused tiles end at once. So the host never learns the routing, and a step can replay in a CUDA graph.
Every result has one writer, and the sum over a token's experts is left to the next kernel, so results are repeatable.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.triton.elementwise import activate
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch
from kvrelay.shared.kernels.triton.routing import NO_EXPERT, NO_PAIR, PairTiles, find_tile, group, route

__all__ = ["route", "run_experts"]

_FEW_TOKENS = 16  # A step of up to this many tokens fits in one tile an expert, so its pairs need no grouping.
_TILES_TOGETHER = tl.constexpr(8)  # Neighbouring tiles run side by side, to share their expert's weights in L2.


class MatmulTiling(NamedTuple):
    """A program computes `outputs` results for each pair of a tile, and reads `inputs` columns at a time."""

    outputs: int
    inputs: int
    warps: int
    stages: int


class Tiling(NamedTuple):
    tile_size: int  # This many pairs make a tile.
    gate_up: MatmulTiling
    down: MatmulTiling


# These are for 16-bit weights and 227 KiB of shared memory, by tile size.
_HOPPER_TILINGS = {
    16: Tiling(16, gate_up=MatmulTiling(32, 256, warps=4, stages=3), down=MatmulTiling(64, 128, warps=4, stages=4)),
    32: Tiling(32, gate_up=MatmulTiling(64, 64, warps=4, stages=5), down=MatmulTiling(64, 128, warps=4, stages=3)),
    64: Tiling(64, gate_up=MatmulTiling(64, 64, warps=4, stages=4), down=MatmulTiling(128, 64, warps=4, stages=3)),
    128: Tiling(128, gate_up=MatmulTiling(128, 64, warps=8, stages=4), down=MatmulTiling(128, 64, warps=4, stages=3)),
}
# These are for 16-bit weights on all other cards, and fit in 64 KiB of shared memory.
_PORTABLE_TILINGS = {
    16: Tiling(16, gate_up=MatmulTiling(32, 64, warps=4, stages=4), down=MatmulTiling(32, 64, warps=4, stages=4)),
    64: Tiling(64, gate_up=MatmulTiling(64, 32, warps=8, stages=4), down=MatmulTiling(128, 32, warps=8, stages=4)),
}
# Exact float32 matmuls cannot use the tensor cores, and need small blocks to stay in registers on any card.
_FLOAT32_TILINGS = {
    16: Tiling(16, gate_up=MatmulTiling(32, 32, warps=4, stages=3), down=MatmulTiling(64, 32, warps=4, stages=3)),
    32: Tiling(32, gate_up=MatmulTiling(32, 32, warps=4, stages=3), down=MatmulTiling(64, 32, warps=4, stages=3)),
}


@triton.jit
def _multiply(
    x, x_rows, has_pair, matrix, n,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Rows `n` [outputs, 1] of one expert's matrix, times rows `x_rows` [1, pairs] of x: float32 [outputs, pairs].

    With an activation, the matrix has OUTPUTS rows of the gate and then OUTPUTS rows of the up projection.
    """
    k = tl.arange(0, BLOCK_K)
    x_at, matrix_at = x + x_rows.to(tl.int64) * INPUTS + k[:, None], matrix + n * INPUTS + k[None, :]
    result = tl.zeros((BLOCK_N, TILE_SIZE), tl.float32)
    up = tl.zeros_like(result)
    for column in range(0, INPUTS, BLOCK_K):
        # The compiler drops these masks where the blocks divide the matrix.
        has_input = (k < INPUTS - column) | (INPUTS % BLOCK_K == 0)
        in_matrix = ((n < OUTPUTS) | (OUTPUTS % BLOCK_N == 0)) & has_input[None, :]
        xs = tl.load(x_at + column, has_pair & has_input[:, None], other=0.0)
        # The weight is the left operand: the tensor cores want 64 rows of that, but only 8 columns of the right one.
        result = tl.dot(tl.load(matrix_at + column, in_matrix, other=0.0), xs, result, input_precision="ieee")
        if ACTIVATION is not None:
            up_rows = tl.load(matrix_at + OUTPUTS * INPUTS + column, in_matrix, other=0.0)
            up = tl.dot(up_rows, xs, up, input_precision="ieee")
    if ACTIVATION is not None:
        result = activate(result, ACTIVATION) * up
    return result


@triton.jit(do_not_specialize=["tokens", "num_tiles"])
def _project_tiles(
    out, x, matrices, expert_ids, pair_weights, tile_experts, tile_pairs, tokens, num_tiles,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_RANKS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """A program computes BLOCK_N outputs for one tile.

    With an activation this is the gated projection, from a row for each token to a row for each pair. Without one it
    is the down projection, from a row for each pair to weighted parts, [top_k, tokens, OUTPUTS].
    """
    program, blocks = tl.program_id(0), tl.num_programs(0) // num_tiles
    tile, block = tl.swizzle2d(program // blocks, program % blocks, num_tiles, blocks, _TILES_TOGETHER)
    await_inputs(CHAINED, BRIEF=False)
    if tile_experts is None:
        expert, pairs = find_tile(expert_ids, tile, tokens, EXPERTS, TOP_K, TILE_SIZE, BLOCK_RANKS)
    else:
        expert, pairs = tl.load(tile_experts + tile), tl.load(tile_pairs + tile * TILE_SIZE + tl.arange(0, TILE_SIZE))
    pairs, n = pairs[None, :], block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]

    if expert != NO_EXPERT:
        has_pair = pairs != NO_PAIR
        if ACTIVATION is not None:
            matrix = matrices + expert.to(tl.int64) * (2 * OUTPUTS * INPUTS)
            x_rows, out_rows = pairs // TOP_K, pairs
        else:
            matrix = matrices + expert.to(tl.int64) * (OUTPUTS * INPUTS)
            x_rows, out_rows = pairs, pairs % TOP_K * tokens + pairs // TOP_K
        result = _multiply(x, x_rows, has_pair, matrix, n, OUTPUTS, INPUTS, ACTIVATION, TILE_SIZE, BLOCK_N, BLOCK_K)
        if pair_weights is not None:
            result *= tl.load(pair_weights + pairs, has_pair, other=0.0)
        tl.store(out + out_rows.to(tl.int64) * OUTPUTS + n, result, has_pair & (n < OUTPUTS))


@functools.cache
def _tiling(max_tokens: int, top_k: int, experts: int, dtype: torch.dtype, hopper: bool) -> Tiling:
    """The smallest tile that holds twice an expert's average pairs, so that most experts' weights are read once."""
    tilings = _HOPPER_TILINGS if hopper else _PORTABLE_TILINGS
    if dtype == torch.float32:
        tilings = _FLOAT32_TILINGS
    if max_tokens <= _FEW_TOKENS:
        return tilings[_FEW_TOKENS]
    wanted = max(2 * max_tokens * top_k // experts, _FEW_TOKENS + 1)
    return tilings[min((size for size in tilings if size >= wanted), default=max(tilings))]


def _project(
    out: Tensor,
    x: Tensor,
    matrices: Tensor,
    expert_ids: Tensor,
    tiles: PairTiles | None,
    tiling: MatmulTiling,
    *,
    activation: str | None = None,
    pair_weights: Tensor | None = None,
) -> None:
    """Without `tiles`, each program finds its own tile in `expert_ids`."""
    (tokens, top_k), (experts, _, inputs), outputs = expert_ids.shape, matrices.shape, out.shape[-1]
    tile_experts, tile_pairs = tiles or (None, None)
    num_tiles, tile_size = tiles.pairs.shape if tiles else (min(tokens * top_k, experts), _FEW_TOKENS)
    launch(
        _project_tiles, (num_tiles * triton.cdiv(outputs, tiling.outputs),),
        out, x, matrices, expert_ids, pair_weights, tile_experts, tile_pairs, tokens, num_tiles,
        experts, top_k, outputs, inputs, activation,
        tile_size, tiling.outputs, tiling.inputs, triton.next_power_of_2(top_k),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def run_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: Activation
) -> Tensor:
    """Returns one part for each of a token's experts, in the dtype of x. All arguments must be contiguous."""
    (tokens, top_k), (experts, hidden, inner) = expert_ids.shape, down.shape
    parts = x.new_empty(top_k, tokens, hidden)
    if not tokens:
        return parts
    tiling = _tiling(triton.next_power_of_2(tokens), top_k, experts, x.dtype, gpu_traits(x.device).hopper)
    tiles = group(expert_ids, experts, tiling.tile_size) if tokens > _FEW_TOKENS else None
    gated = x.new_empty(tokens * top_k, inner)
    _project(gated, x, gate_up, expert_ids, tiles, tiling.gate_up, activation=str(activation))
    _project(parts, gated, down, expert_ids, tiles, tiling.down, pair_weights=weights)
    return parts
