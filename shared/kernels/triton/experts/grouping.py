# mypy: allow-untyped-defs
"""Triton kernels that group a step's pairs by expert. `reference.experts` says what a pair is."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.triton.experts.routing import NO_EXPERT
from kvrelay.shared.kernels.triton.launch import await_inputs, launch

NO_PAIR = tl.constexpr(-1)
_NO_TOKEN = tl.constexpr(2**30)  # As an id, it is above every expert's.
_SCAN_TOKENS = (256, 1024)  # Grouping reads the ids of the first number of tokens at once, or else of the second.


class PairTiles(NamedTuple):
    """A step's pairs, in tiles that each belong to one expert. The number of tiles does not depend on the routing."""

    experts: Tensor  # This is int32 [tiles], with NO_EXPERT for an unused tile, whose pairs are garbage.
    pairs: Tensor  # This is int32 [tiles, tile size]. An expert's last tile is filled up with NO_PAIR.


@triton.jit
def _load_slot(expert_ids, slot, token_indices, tokens):
    at = expert_ids + slot * tokens + token_indices
    return tl.load(at, token_indices < tokens, other=_NO_TOKEN)


@triton.jit
def _find_pairs(expert_ids, expert, token_indices, tokens, SLOTS: tl.constexpr):
    """Each of these tokens' pair with the expert, or NO_PAIR. A token chooses an expert at most once."""
    pairs = tl.full(token_indices.shape, NO_PAIR, tl.int32)
    for slot in tl.static_range(SLOTS):
        is_chosen = _load_slot(expert_ids, slot, token_indices, tokens) == expert
        pairs = tl.where(is_chosen, token_indices * SLOTS + slot, pairs)
    return pairs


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
        expert = tl.load(expert_ids + tile % SLOTS * tokens + tile // SLOTS)
    # Unlike `_find_pairs`, this is one load. Triton would repeat that one's loads for every layout that the matmul has.
    slots, token_indices = tl.arange(0, BLOCK_SLOTS)[:, None], tl.arange(0, TILE_SIZE)[None, :]
    ids = _load_slot(expert_ids, slots, tl.where(slots < SLOTS, token_indices, tokens), tokens)
    pairs = tl.max(tl.where(ids == expert, token_indices * SLOTS + slots, NO_PAIR), 0)
    first_pair = tl.min(tl.where(pairs == NO_PAIR, tokens * SLOTS, pairs))
    is_used = tl.where(tile_per_pair, first_pair == tile, first_pair < tokens * SLOTS)
    return tl.where(is_used, expert, NO_EXPERT), pairs


@triton.jit(do_not_specialize=["tokens"])
def _group(
    tile_experts, tile_pairs, expert_ids, tokens,
    SLOTS: tl.constexpr, TILE_SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr, CHAINED: tl.constexpr,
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
        for slot in tl.static_range(SLOTS):
            ids = _load_slot(expert_ids, slot, start + block, tokens)
            lower_by_token += (ids < expert).to(tl.int32)
            own_by_token += (ids == expert).to(tl.int32)
    lower, own = tl.sum(lower_by_token), tl.sum(own_by_token)
    first_tile = lower // TILE_SIZE + program
    end_tile = (lower + own) // TILE_SIZE + program + 1
    for tile in range(first_tile, end_tile):
        tl.store(tile_experts + tile, tl.where((tile - first_tile) * TILE_SIZE < own, expert, NO_EXPERT))

    if expert != NO_EXPERT:
        filled = first_tile * TILE_SIZE
        for start in range(0, tokens, BLOCK_TOKENS):
            pairs = _find_pairs(expert_ids, expert, start + block, tokens, SLOTS)
            found = (pairs != NO_PAIR).to(tl.int32)
            tl.store(tile_pairs + filled + tl.cumsum(found, 0) - 1, pairs, pairs != NO_PAIR)
            filled += tl.sum(found)
        rest = filled + tl.arange(0, TILE_SIZE)
        tl.store(tile_pairs + rest, NO_PAIR, rest < tl.cdiv(filled, TILE_SIZE) * TILE_SIZE)


def group(expert_ids: Tensor, experts: int, tile_size: int) -> PairTiles:
    """Sorts the pairs by expert, and within an expert by token. `expert_ids` lies as `route` leaves it."""
    tokens, slots = expert_ids.shape
    programs = experts + 1
    num_tiles = tokens * slots // tile_size + programs
    tiles = PairTiles(experts=expert_ids.new_empty(num_tiles), pairs=expert_ids.new_empty(num_tiles, tile_size))
    scanned = min((size for size in _SCAN_TOKENS if tokens <= size), default=max(_SCAN_TOKENS))
    launch(_group, (programs,), *tiles, expert_ids, tokens, slots, tile_size, scanned, num_warps=min(16, scanned // 32))
    return tiles
