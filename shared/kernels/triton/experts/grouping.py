# mypy: allow-untyped-defs
"""Triton kernels that group a step's pairs by expert. `reference.experts` says what a pair is."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.triton.experts.routing import NO_EXPERT
from kvrelay.shared.kernels.triton.launch import await_inputs, launch

NO_PAIR = tl.constexpr(-1)
_SCAN_TOKENS = 1024  # The grouping kernel reads the expert ids of this many tokens at a time.


class PairTiles(NamedTuple):
    """A step's pairs, in tiles that each belong to one expert. The number of tiles does not depend on the routing."""

    experts: Tensor  # This is int32 [tiles], with NO_EXPERT for an unused tile, whose pairs are garbage.
    pairs: Tensor  # This is int32 [tiles, tile size]. An expert's last tile is filled up with NO_PAIR.


@triton.jit
def _load_expert_ids(expert_ids, token_indices, tokens, SLOTS: tl.constexpr, BLOCK_SLOTS: tl.constexpr):
    """These tokens' pairs, the pairs' experts, and which of the pairs exist: each [tokens, BLOCK_SLOTS]."""
    slots = tl.arange(0, BLOCK_SLOTS)[None, :]
    pairs = token_indices[:, None] * SLOTS + slots
    exists = (token_indices[:, None] < tokens) & (slots < SLOTS)
    return pairs, tl.load(expert_ids + pairs, exists, other=NO_EXPERT, cache_modifier=".cg"), exists


@triton.jit
def _find_pairs(expert_ids, expert, token_indices, tokens, SLOTS: tl.constexpr, BLOCK_SLOTS: tl.constexpr):
    """Each of these tokens' pair with the expert, or NO_PAIR. A token chooses an expert at most once."""
    pairs, ids, _ = _load_expert_ids(expert_ids, token_indices, tokens, SLOTS, BLOCK_SLOTS)
    return tl.max(tl.where((ids == expert) & (ids != NO_EXPERT), pairs, NO_PAIR), 1)


@triton.jit
def find_tile(
    expert_ids, tile, tokens,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, TILE_SIZE: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
):  # fmt: skip
    """A tile's expert and pairs as in `PairTiles`, for a step of at most TILE_SIZE tokens. It saves `group`'s launch.

    There is a tile for each expert, or one for each pair if that makes fewer. In the second case, the tile of an
    expert's first pair takes all of that expert's pairs.
    """
    tile_per_pair = tokens * SLOTS < EXPERTS
    expert = tile
    if tile_per_pair:
        expert = tl.load(expert_ids + tile, cache_modifier=".cg")
    pairs = _find_pairs(expert_ids, expert, tl.arange(0, TILE_SIZE), tokens, SLOTS, BLOCK_SLOTS)
    first_pair = tl.min(tl.where(pairs == NO_PAIR, tokens * SLOTS, pairs))
    is_used = tl.where(tile_per_pair, first_pair == tile, first_pair < tokens * SLOTS)
    return tl.where(is_used, expert, NO_EXPERT), pairs


@triton.jit(do_not_specialize=["tokens"])
def _group(
    tile_experts, tile_pairs, expert_ids, tokens,
    SLOTS: tl.constexpr, TILE_SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """A program fills the tiles of one expert, and program 0 marks the tiles of the padding as unused.

    Each program is granted one tile for rounding up, whether or not it needs it. So its first tile follows from the
    number of pairs with lower ids, which it can count without waiting for another program.
    """
    program, block = tl.program_id(0), tl.arange(0, BLOCK_TOKENS)
    expert = program + NO_EXPERT
    await_inputs(CHAINED)
    lower_by_token, own_by_token = tl.zeros_like(block), tl.zeros_like(block)
    for start in range(0, tokens, BLOCK_TOKENS):
        _, ids, exists = _load_expert_ids(expert_ids, start + block, tokens, SLOTS, BLOCK_SLOTS)
        lower_by_token += tl.sum((exists & (ids < expert)).to(tl.int32), 1)
        own_by_token += tl.sum((exists & (ids == expert)).to(tl.int32), 1)
    lower, own = tl.sum(lower_by_token), tl.sum(own_by_token)
    first_tile = lower // TILE_SIZE + program
    end_tile = (lower + own) // TILE_SIZE + program + 1
    for tile in range(first_tile, end_tile):
        tl.store(tile_experts + tile, tl.where((tile - first_tile) * TILE_SIZE < own, expert, NO_EXPERT))

    if expert != NO_EXPERT:
        filled = first_tile * TILE_SIZE
        for start in range(0, tokens, BLOCK_TOKENS):
            pairs = _find_pairs(expert_ids, expert, start + block, tokens, SLOTS, BLOCK_SLOTS)
            found = (pairs != NO_PAIR).to(tl.int32)
            tl.store(tile_pairs + filled + tl.cumsum(found, 0) - 1, pairs, pairs != NO_PAIR)
            filled += tl.sum(found)
        rest = filled + tl.arange(0, TILE_SIZE)
        tl.store(tile_pairs + rest, NO_PAIR, rest < tl.cdiv(filled, TILE_SIZE) * TILE_SIZE)


def group(expert_ids: Tensor, experts: int, tile_size: int) -> PairTiles:
    """Sorts the pairs by expert, and within an expert by token."""
    tokens, slots = expert_ids.shape
    programs = experts + 1
    num_tiles = tokens * slots // tile_size + programs
    tiles = PairTiles(experts=expert_ids.new_empty(num_tiles), pairs=expert_ids.new_empty(num_tiles, tile_size))
    launch(
        _group, (programs,), tiles.experts, tiles.pairs, expert_ids, tokens,
        slots, tile_size, _SCAN_TOKENS, triton.next_power_of_2(slots), num_warps=16,
    )  # fmt: skip
    return tiles
