# mypy: allow-untyped-defs
"""Triton kernels that choose each token's experts, and group the resulting pairs by expert.

`reference.experts` says what a pair is, and what `route` computes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.reference import experts as reference
from kvrelay.shared.kernels.routing import RouterArgs, Scoring
from kvrelay.shared.kernels.triton.launch import await_inputs, launch

NO_EXPERT = tl.constexpr(reference.NO_EXPERT)
NO_PAIR = tl.constexpr(-1)
_NO_KEY = tl.constexpr(1 - 2**31)  # It is below the sort key of any float.
_LEAST_TOTAL = tl.constexpr(reference.LEAST_TOTAL)
_SCAN_TOKENS = 1024  # The grouping kernel reads the expert ids of this many tokens at a time.


class PairTiles(NamedTuple):
    """A step's pairs, in tiles that each belong to one expert. The number of tiles does not depend on the routing."""

    experts: Tensor  # This is int32 [tiles], with NO_EXPERT for an unused tile, whose pairs are garbage.
    pairs: Tensor  # This is int32 [tiles, tile size]. An expert's last tile is filled up with NO_PAIR.


@triton.jit
def _sort_keys(merits):
    """Integers in the order of these floats, with NaN on top. A maximum of floats might equal none of them."""
    bits = tl.where(merits == merits, merits, float("inf")).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _first_best(keys, indices):
    return tl.min(tl.where(keys == tl.max(keys), indices, keys.shape[0]))


@triton.jit
def _in_best_groups(merits, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, RANKED_BY: tl.constexpr):
    """Says of each expert whether its group is among the best."""
    experts = tl.arange(0, merits.shape[0])
    groups = experts // (EXPERTS // GROUPS)
    group_merits = tl.zeros_like(merits)  # Each expert holds that of its group.
    for group in tl.static_range(GROUPS):
        keys, total = tl.where(groups == group, _sort_keys(merits), _NO_KEY), 0.0
        for _ in tl.static_range(RANKED_BY):
            is_best = experts == _first_best(keys, experts)
            total += tl.sum(tl.where(is_best, merits, 0.0))
            keys = tl.where(is_best, _NO_KEY, keys)
        group_merits = tl.where(groups == group, total, group_merits)
    keys = tl.where(experts < EXPERTS, _sort_keys(group_merits), _NO_KEY)
    for _ in tl.static_range(KEPT):
        keys = tl.where(groups == _first_best(keys, groups), _NO_KEY, keys)
    return keys == _NO_KEY


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows"])
def _route(
    expert_ids, weights, logit_parts, rows, choice_bias, expert_scales, scale, tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PARTS: tl.constexpr, RENORMALIZE: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, RANKED_BY: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_RANKS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program routes one token."""
    token, experts, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_RANKS)
    exists = experts < EXPERTS
    await_inputs(CHAINED)
    if rows is not None:
        is_padding = tl.load(rows + token) < 0
    logits = tl.zeros((BLOCK_EXPERTS,), tl.float32)
    for part in tl.static_range(PARTS):
        at = logit_parts + (part * tokens + token) * EXPERTS + experts
        logits += tl.load(at, exists, other=float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        exponentials = tl.exp(logits - tl.max(logits))
        scores = exponentials / tl.sum(exponentials)
    merits = scores
    if choice_bias is not None:
        merits += tl.load(choice_bias + experts, exists, other=0.0)
    if GROUPS > 1:
        exists &= _in_best_groups(merits, EXPERTS, GROUPS, KEPT, RANKED_BY)

    keys = tl.where(exists, _sort_keys(merits), _NO_KEY)
    chosen_ids = tl.zeros((BLOCK_RANKS,), tl.int32)
    for rank in tl.static_range(TOP_K):
        best_id = _first_best(keys, experts)
        chosen_ids = tl.where(ranks == rank, best_id, chosen_ids)
        keys = tl.where(experts == best_id, _NO_KEY, keys)

    chosen_weights = tl.where(ranks < TOP_K, tl.gather(scores, chosen_ids, 0), 0.0)
    if RENORMALIZE:
        chosen_weights /= tl.sum(chosen_weights) + _LEAST_TOTAL
    chosen_weights *= scale
    if expert_scales is not None:
        chosen_weights *= tl.load(expert_scales + chosen_ids)
    if rows is not None:
        chosen_ids = tl.where(is_padding, NO_EXPERT, chosen_ids)
        chosen_weights = tl.where(is_padding, 0.0, chosen_weights)
    tl.store(expert_ids + token * TOP_K + ranks, chosen_ids, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, chosen_weights, ranks < TOP_K)


def route(router_logits: Tensor, rows: Tensor | None, router: RouterArgs) -> tuple[Tensor, Tensor]:
    (parts, tokens, experts), top_k = router_logits.shape, router.top_k
    expert_ids = router_logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = router_logits.new_empty(tokens, top_k, dtype=torch.float32)
    if tokens:
        launch(
            _route, (tokens,), expert_ids, weights, router_logits, rows,
            router.choice_bias, router.expert_scales, router.scale, tokens,
            experts, top_k, parts, router.renormalize, router.scoring is Scoring.SIGMOID, *(router.groups or (1, 1, 1)),
            triton.next_power_of_2(experts), triton.next_power_of_2(top_k), num_warps=1,
        )  # fmt: skip
    return expert_ids, weights


@triton.jit
def _load_expert_ids(expert_ids, token_indices, tokens, TOP_K: tl.constexpr, BLOCK_RANKS: tl.constexpr):
    """These tokens' pairs, the pairs' experts, and which of the pairs exist: each [tokens, BLOCK_RANKS]."""
    ranks = tl.arange(0, BLOCK_RANKS)[None, :]
    pairs = token_indices[:, None] * TOP_K + ranks
    exists = (token_indices[:, None] < tokens) & (ranks < TOP_K)
    return pairs, tl.load(expert_ids + pairs, exists, other=NO_EXPERT), exists


@triton.jit
def _find_pairs(expert_ids, expert, token_indices, tokens, TOP_K: tl.constexpr, BLOCK_RANKS: tl.constexpr):
    """Each of these tokens' pair with the expert, or NO_PAIR. A token chooses an expert at most once."""
    pairs, ids, _ = _load_expert_ids(expert_ids, token_indices, tokens, TOP_K, BLOCK_RANKS)
    return tl.max(tl.where((ids == expert) & (ids != NO_EXPERT), pairs, NO_PAIR), 1)


@triton.jit
def find_tile(
    expert_ids, tile, tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, TILE_SIZE: tl.constexpr, BLOCK_RANKS: tl.constexpr,
):  # fmt: skip
    """A tile's expert and pairs as in `PairTiles`, for a step of at most TILE_SIZE tokens. It saves `group`'s launch.

    There is a tile for each expert, or one for each pair if that makes fewer. In the second case, the tile of an
    expert's first pair takes all of that expert's pairs.
    """
    tile_per_pair = tokens * TOP_K < EXPERTS
    expert = tile
    if tile_per_pair:
        expert = tl.load(expert_ids + tile)
    pairs = _find_pairs(expert_ids, expert, tl.arange(0, TILE_SIZE), tokens, TOP_K, BLOCK_RANKS)
    first_pair = tl.min(tl.where(pairs == NO_PAIR, tokens * TOP_K, pairs))
    is_used = tl.where(tile_per_pair, first_pair == tile, first_pair < tokens * TOP_K)
    return tl.where(is_used, expert, NO_EXPERT), pairs


@triton.jit(do_not_specialize=["tokens"])
def _group(
    tile_experts, tile_pairs, expert_ids, tokens,
    TOP_K: tl.constexpr, TILE_SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_RANKS: tl.constexpr,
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
        _, ids, exists = _load_expert_ids(expert_ids, start + block, tokens, TOP_K, BLOCK_RANKS)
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
            pairs = _find_pairs(expert_ids, expert, start + block, tokens, TOP_K, BLOCK_RANKS)
            found = (pairs != NO_PAIR).to(tl.int32)
            tl.store(tile_pairs + filled + tl.cumsum(found, 0) - 1, pairs, pairs != NO_PAIR)
            filled += tl.sum(found)
        rest = filled + tl.arange(0, TILE_SIZE)
        tl.store(tile_pairs + rest, NO_PAIR, rest < tl.cdiv(filled, TILE_SIZE) * TILE_SIZE)


def group(expert_ids: Tensor, experts: int, tile_size: int) -> PairTiles:
    """Sorts the pairs by expert, and within an expert by token."""
    tokens, top_k = expert_ids.shape
    programs = experts + 1
    num_tiles = tokens * top_k // tile_size + programs
    tiles = PairTiles(experts=expert_ids.new_empty(num_tiles), pairs=expert_ids.new_empty(num_tiles, tile_size))
    launch(
        _group, (programs,), tiles.experts, tiles.pairs, expert_ids, tokens,
        top_k, tile_size, _SCAN_TOKENS, triton.next_power_of_2(top_k), num_warps=16,
    )  # fmt: skip
    return tiles
