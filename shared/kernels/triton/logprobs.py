# mypy: allow-untyped-defs
"""The Triton form of `reference.logprobs`. It reads the logits once, and compiles once for a vocabulary and dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.request import MAX_TOP_LOGPROBS

BLOCK = 4096  # One program of the first kernel takes this many tokens.
_MAX_TOP = tl.constexpr(triton.next_power_of_2(MAX_TOP_LOGPROBS))
_LOWEST = tl.constexpr(-3e38)
_NO_RANK = tl.constexpr(1 - 2**63)
_LAST_ID = tl.constexpr(2**31 - 1)


def score_rows(logits: Tensor, token_ids: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """It only launches kernels, and never waits for the device."""
    if not logits.is_contiguous() or logits.data_ptr() % 16:  # Another alignment would be summed in another order.
        logits = logits.clone(memory_format=torch.contiguous_format)
    num_rows, vocab = logits.shape
    num_blocks = triton.cdiv(vocab, BLOCK)
    sums = logits.new_empty(num_rows, 2, num_blocks, dtype=torch.float32)  # Each block's best logit, then its mass.
    ranks = logits.new_empty(num_rows, num_blocks, _MAX_TOP.value, dtype=torch.int64)
    ids, logprobs = ranks.new_empty(num_rows, 1 + top), sums.new_empty(num_rows, 1 + top)
    _scan_blocks[num_rows, num_blocks](logits, sums, ranks, top, vocab, BLOCK)
    _join_blocks[(num_rows,)](
        ids, logprobs, logits, token_ids.int(), sums, ranks, top, vocab, num_blocks, triton.next_power_of_2(num_blocks)
    )
    return ids, logprobs


@triton.jit
def _ranks_of(logits, ids):
    """Integers in the order of the logits, with NaN on top, and among equal logits in the reverse order of the ids."""
    bits = tl.where(logits == 0, 0.0, tl.where(logits == logits, logits, float("inf"))).to(tl.int32, bitcast=True)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) + (_LAST_ID - ids)


@triton.jit(do_not_specialize=["top"])
def _scan_blocks(logits, sums, best_ranks, top, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row, block, num_blocks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * VOCAB + ids, ids < VOCAB, other=-float("inf")).to(tl.float32)
    best = tl.maximum(tl.max(x), _LOWEST)
    tl.store(sums + 2 * row * num_blocks + block, best)
    tl.store(sums + (2 * row + 1) * num_blocks + block, tl.sum(tl.exp(x - best)))
    ranks = _ranks_of(x, ids)  # Those past the vocabulary's end come last.
    for place in range(top):
        rank = tl.max(ranks)
        tl.store(best_ranks + (row * num_blocks + block) * _MAX_TOP + place, rank)
        ranks = tl.where(ranks == rank, _NO_RANK, ranks)


@triton.jit(do_not_specialize=["top"], do_not_specialize_on_alignment=["token_ids"])
def _join_blocks(
    ids, logprobs, logits, token_ids, sums, best_ranks, top,
    VOCAB: tl.constexpr, NUM_BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
):  # fmt: skip
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS)
    bests = tl.load(sums + 2 * row * NUM_BLOCKS + blocks, blocks < NUM_BLOCKS, other=_LOWEST)
    masses = tl.load(sums + (2 * row + 1) * NUM_BLOCKS + blocks, blocks < NUM_BLOCKS, other=0.0)
    best = tl.max(bests)
    log_mass = tl.log(tl.sum(masses * tl.exp(bests - best)))

    candidates = tl.arange(0, PADDED_BLOCKS * _MAX_TOP)
    exists = (candidates < NUM_BLOCKS * _MAX_TOP) & (candidates % _MAX_TOP < top)
    ranks = tl.load(best_ranks + row * NUM_BLOCKS * _MAX_TOP + candidates, exists, other=_NO_RANK)
    places = tl.arange(0, 2 * _MAX_TOP)
    chosen = tl.zeros_like(places) + tl.load(token_ids + row)
    for place in range(top):
        rank = tl.max(ranks)
        chosen = tl.where(places == 1 + place, _LAST_ID - (rank & _LAST_ID).to(tl.int32), chosen)
        ranks = tl.where(ranks == rank, _NO_RANK, ranks)
    x = tl.load(logits + row * VOCAB + chosen, places <= top, other=0.0).to(tl.float32)
    tl.store(ids + row * (1 + top) + places, chosen, places <= top)
    tl.store(logprobs + row * (1 + top) + places, x - best - log_mass, places <= top)
