# mypy: allow-untyped-defs
"""Adds adapters' B A x to a projection in two launches, one for A and one for B, however many adapters there are.

A program takes one tile: tokens of one adapter, gathered from anywhere in the batch. `reference.lora` describes the
tiles and the layout.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.reference.lora import RANK_STEP
from kvrelay.shared.kernels.triton.launch import await_inputs, launch

_STEP = tl.constexpr(RANK_STEP)


class _Tiling(NamedTuple):
    splits: int  # Split-K: A is so thin that a few programs would otherwise read all of it.
    input_bytes: int  # A program reads this much of each row at a time.
    outputs: int  # A program computes so few outputs that an SM has registers for three programs.


# The key is the number of tokens in a tile.
_TILINGS = {16: _Tiling(8, 512, 256), 32: _Tiling(4, 512, 128), 64: _Tiling(4, 256, 128)}


@triton.jit
def _open_tile(
    tiles, tile, values, locators, index, CAPACITY: tl.constexpr, LOCATORS: tl.constexpr, BLOCK_M: tl.constexpr
):
    """The tile's tokens, its adapter's rank, which is 0 if there is nothing to do, and where its A begins."""
    row = tiles + tile * (1 + BLOCK_M)
    slot = tl.load(row).to(tl.int64)
    tokens = tl.load(row + 1 + tl.arange(0, BLOCK_M)).to(tl.int64)
    locator = locators + (slot * LOCATORS + index) * 2
    rank = tl.load(locator, slot >= 0, other=0).to(tl.int32)
    offset = tl.load(locator + 1, slot >= 0, other=0)
    # Offsets are multiples of the step. Loads are wide only if the compiler can see that.
    return tokens, rank, values + tl.maximum(slot, 0) * CAPACITY + offset // _STEP * _STEP


@triton.jit
def _first_block(
    shrunk, tile, segment, SEGMENTS: tl.constexpr, MAX_RANK: tl.constexpr, SPLITS: tl.constexpr, BLOCK_M: tl.constexpr
):
    """`shrunk` is [tiles, segments, steps of the rank, splits, BLOCK_M, step]."""
    start = (tile.to(tl.int64) * SEGMENTS + segment) * (MAX_RANK * SPLITS * BLOCK_M)
    return shrunk + start + tl.arange(0, BLOCK_M)[:, None] * _STEP + tl.arange(0, _STEP)[None, :]


@triton.jit
def _sum_splits(block, mask, SPLITS: tl.constexpr, BLOCK_M: tl.constexpr):
    total = tl.load(block, mask, other=0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(block + split * BLOCK_M * _STEP, mask, other=0.0)
    return total


@triton.jit(do_not_specialize=["first_locator"])
def _shrink(
    shrunk, x, tiles, values, locators, first_locator,
    CAPACITY: tl.constexpr, LOCATORS: tl.constexpr, MAX_RANK: tl.constexpr, INPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr, SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    SHARE: tl.constexpr = (INPUTS + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
    segment, split, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tokens, rank, a = _open_tile(tiles, tile, values, locators, first_locator + segment, CAPACITY, LOCATORS, BLOCK_M)
    is_token = tokens[:, None] >= 0
    thin = _first_block(shrunk, tile, segment, SEGMENTS, MAX_RANK, SPLITS, BLOCK_M)
    await_inputs(CHAINED)
    for first_rank in range(0, rank, _STEP):
        a_rows = a + (first_rank + tl.arange(0, _STEP))[None, :] * INPUTS
        total = tl.zeros((BLOCK_M, _STEP), tl.float32)
        for first_input in range(0, SHARE, BLOCK_K):
            k = split * SHARE + first_input + tl.arange(0, BLOCK_K)
            xs = tl.load(x + tokens[:, None] * INPUTS + k[None, :], is_token & (k[None, :] < INPUTS), other=0.0)
            weights = tl.load(a_rows + k[:, None], k[:, None] < INPUTS, other=0.0)
            total = tl.dot(xs, weights, total, input_precision="ieee")
        tl.store(thin + (first_rank * SPLITS + split * _STEP) * BLOCK_M, total, is_token)


@triton.jit(do_not_specialize=["first_locator"])
def _expand(
    out, shrunk, tiles, values, locators, first_locator,
    CAPACITY: tl.constexpr, LOCATORS: tl.constexpr, MAX_RANK: tl.constexpr, INPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr, SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, FIRST: tl.constexpr, OTHER: tl.constexpr,
    BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The first segment has FIRST outputs, and each of the others OTHER. No block lies in two segments."""
    FIRST_BLOCKS: tl.constexpr = (FIRST + BLOCK_N - 1) // BLOCK_N
    OTHER_BLOCKS: tl.constexpr = (OTHER + BLOCK_N - 1) // BLOCK_N
    block, tile = tl.program_id(0), tl.program_id(1)
    is_other = (block >= FIRST_BLOCKS).to(tl.int32)
    block -= is_other * FIRST_BLOCKS
    others_before = is_other * (block // OTHER_BLOCKS)
    segment, width = is_other + others_before, is_other * OTHER + (1 - is_other) * FIRST
    n = (block - others_before * OTHER_BLOCKS) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]

    tokens, rank, a = _open_tile(tiles, tile, values, locators, first_locator + segment, CAPACITY, LOCATORS, BLOCK_M)
    is_token = tokens[:, None] >= 0
    thin = _first_block(shrunk, tile, segment, SEGMENTS, MAX_RANK, SPLITS, BLOCK_M)
    ranks = tl.arange(0, _STEP)[:, None]
    b = a + rank * INPUTS + ranks * width + n
    weights = tl.load(b, (n < width) & (ranks < rank), other=0.0)  # This overlaps the kernel before this one.
    await_inputs(CHAINED)
    if rank > 0:
        row = out + tokens[:, None] * (FIRST + (SEGMENTS - 1) * OTHER)
        target, mask = row + is_other * FIRST + others_before * OTHER + n, is_token & (n < width)
        base = tl.load(target, mask)
        # The first step is outside the loop, which most adapters then skip. That saves many registers.
        total = tl.dot(_sum_splits(thin, is_token, SPLITS, BLOCK_M).to(weights.dtype), weights, input_precision="ieee")
        for first_rank in tl.range(_STEP, rank, _STEP, num_stages=1):
            more = tl.load(b + first_rank * width, n < width, other=0.0)
            summed = _sum_splits(thin + first_rank * SPLITS * BLOCK_M, is_token, SPLITS, BLOCK_M)
            total = tl.dot(summed.to(more.dtype), more, total, input_precision="ieee")
        tl.store(target, base + total, mask)


def add_adapters(
    parts: Tensor, x: Tensor, tiles: Tensor, first_locator: int, widths: list[int],
    *, values: Tensor, locators: Tensor, max_rank: int,
) -> Tensor:  # fmt: skip
    """`values` and `locators` have a row for each slot. All segments but the first are of one width."""
    num_tiles, block_m, segments = len(tiles), tiles.shape[1] - 1, len(widths)
    splits, input_bytes, block_n = _TILINGS[block_m]
    shrunk = x.new_empty(num_tiles * segments * max_rank * splits * block_m, dtype=torch.float32)
    sizes = values.shape[1], locators.shape[1], max_rank, x.shape[1], segments, splits
    shared = tiles, values, locators, first_locator, *sizes
    block_k = input_bytes // x.element_size()
    launch(_shrink, (segments, splits, num_tiles), shrunk, x, *shared, block_m, block_k, num_warps=4, num_stages=4)
    blocks = sum(-(-width // block_n) for width in widths)
    launch(_expand, (blocks, num_tiles), parts, shrunk, *shared, block_m, widths[0], widths[-1], block_n, num_warps=4)
    return parts
