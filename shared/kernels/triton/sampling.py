"""The Triton form of `reference.sampling`. Each kernel compiles once for a vocabulary and dtype."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.shared.kernels.pinned_copy import to_device
from kvrelay.shared.kernels.reference import sampling
from kvrelay.shared.kernels.reference.sampling import SAMPLING_RECORD, SCRATCH_ROWS, Edit, uses_filters
from kvrelay.shared.kernels.triton.launch import is_compiling

BLOCK = 4096  # One program of the edit and sample kernels takes this many tokens.
FILTER_LANES = 4096

# The kernels see a SAMPLING_RECORD as 32-bit words.
WORDS = tl.constexpr(sampling.RECORD_WORDS)
KEY, TEMPERATURE, TOP_K, TOP_P, MIN_P, ROW, COUNT, DRAFT, EDITED, FLOOR = (
    tl.constexpr(SAMPLING_RECORD.fields[name][1] // 4)  # type: ignore[index]
    for name in ("key", "temperature", "top_k", "top_p", "min_p", "row", "count", "draft", "edited", "floor")
)
PENALTY = tl.constexpr(SAMPLING_RECORD.fields["repetition_penalty"][1] // 4)  # type: ignore[index]
HASH_1, HASH_2, HASH_3, HASH_4 = map(tl.constexpr, sampling.HASH_MULTIPLIERS)
FAILED = tl.constexpr(sampling.FAILED)
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3e38)
LN_2 = tl.constexpr(0.6931471805599453)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def sample_tokens(
    logits: Tensor, records: NDArray[np.void], edits: dict[int, Edit], last_tokens: Tensor, seen: Tensor
) -> Tensor:
    """See `reference.sampling.sample_tokens`. It only launches kernels, and never waits for the device."""
    if not logits.is_contiguous() or logits.data_ptr() % 16:  # Triton would compile anew for another alignment.
        logits = logits.clone(memory_format=torch.contiguous_format)
    num_rows, vocab = logits.shape
    device = logits.device
    num_blocks = -(-vocab // BLOCK)
    filtered = uses_filters(records)
    any_filtered = filtered.any()
    is_edited = records["repetition_penalty"] != 1
    if edits:
        is_edited[list(edits)] = True
    records["edited"] = is_edited
    any_edited = is_edited.any()
    device_records = to_device([records.view(np.int32)], device)
    winners = torch.empty((num_rows, 2, num_blocks), dtype=torch.float32, device=device)  # Scores, then token ids.
    tokens = torch.empty(num_rows, dtype=torch.int32, device=device)

    # Scratch has one size whatever the batch, so that torch's allocator reuses it.
    edited = winners.new_empty((SCRATCH_ROWS, vocab)) if any_edited else winners
    candidates = winners.new_empty((SCRATCH_ROWS, vocab)) if any_filtered else winners
    step = SCRATCH_ROWS if any_edited or any_filtered else num_rows
    for first in range(0, num_rows, step):
        count = min(step, num_rows - first)
        if any_edited and is_edited[first : first + count].any():
            packed = to_device(_pack_edits(edits, first, count), device)
            _edit_kernel[count, num_blocks](logits, edited, device_records, packed, seen, first, vocab, BLOCK)
        if any_filtered and filtered[first : first + count].any():
            _filter_kernel[(count,)](
                logits, edited, candidates, device_records, first, vocab, FILTER_LANES, num_warps=16
            )
        _sample_kernel[count, num_blocks](logits, edited, device_records, winners, first, vocab, BLOCK)
    padded_blocks = 1 << (num_blocks - 1).bit_length()
    _finish_kernel[(num_rows,)](
        device_records, winners, tokens, last_tokens, seen, vocab, num_blocks, padded_blocks, num_warps=1
    )
    return tokens


def sample_staged(logits: Tensor, records: Tensor, last_tokens: Tensor) -> Tensor:
    """`sample_tokens` for a CUDA graph: the records are on the device already, as words, and have no edits."""
    tokens = last_tokens.new_empty(len(logits))
    if is_compiling():  # The logits are not computed then, and `Sampler.warm_up` compiles the same kernels.
        return tokens
    logits = logits.contiguous()
    num_rows, vocab = logits.shape
    num_blocks = -(-vocab // BLOCK)
    winners = torch.empty((num_rows, 2, num_blocks), dtype=torch.float32, device=logits.device)
    candidates = winners.new_empty((min(num_rows, SCRATCH_ROWS), vocab))
    for first in range(0, num_rows, SCRATCH_ROWS):
        count = min(SCRATCH_ROWS, num_rows - first)
        _filter_kernel[(count,)](logits, winners, candidates, records, first, vocab, FILTER_LANES, num_warps=16)
        _sample_kernel[count, num_blocks](logits, winners, records, winners, first, vocab, BLOCK)
    padded_blocks = 1 << (num_blocks - 1).bit_length()
    _finish_kernel[(num_rows,)](
        records, winners, tokens, last_tokens, tokens, vocab, num_blocks, padded_blocks, num_warps=1
    )
    return tokens


def _pack_edits(edits: dict[int, Edit], first: int, count: int) -> list[NDArray[np.int32]]:
    """Three words for each of these records (where its mask starts or 0, where its offsets start and end), then data.

    Edits that share a mask or a table, as sequences at one place in a grammar do, share its words too.
    """
    header = [0] * (3 * count)
    arrays = []
    end = len(header)
    starts: dict[int, int] = {}  # The key is an array's address.

    def place(array: NDArray[np.generic]) -> int:
        nonlocal end
        if id(array) not in starts:
            starts[id(array)], end = end, end + array.size
            arrays.append(array.reshape(-1).view(np.int32))
        return starts[id(array)]

    for local in range(count if edits else 0):
        adjustments, allowed = edits.get(first + local, (None, None))
        if allowed is not None:
            header[3 * local] = place(allowed)
        if adjustments is not None:
            start = place(adjustments)
            header[3 * local + 1 : 3 * local + 3] = start, start + adjustments.size
    return [np.array(header, np.int32), *arrays]


@triton.jit
def _load_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _load_bits(words: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return ((tl.load(words + ids // 32, ids < VOCAB, other=0) >> (ids % 32)) & 1) != 0


@triton.jit(do_not_specialize=["first"])
def _edit_kernel(
    logits: tl.tensor,
    edited: tl.tensor,
    records: tl.tensor,
    packed: tl.tensor,
    seen: tl.tensor,
    first: tl.int32,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies a block of a row to `edited`, penalized and masked, then adds the offsets that fall in the block."""
    local = tl.program_id(0).to(tl.int64)
    record = records + (first + local) * WORDS
    if tl.load(record + EDITED) == 0:
        return
    header, target = packed + 3 * local, edited + local * VOCAB
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + (first + local) * VOCAB + ids, ids < VOCAB).to(tl.float32)
    penalty = _load_float(record + PENALTY)
    if penalty != 1:
        is_seen = _load_bits(seen + tl.load(record + ROW) * tl.cdiv(VOCAB, 32), ids, VOCAB)
        earlier = record
        while tl.load(earlier + COUNT) == 0:  # Back to the sequence's first record.
            earlier -= WORDS
            is_seen |= ids == tl.load(earlier + DRAFT)
        x = tl.where(is_seen, tl.where(x > 0, tl.div_rn(x, penalty), x * penalty), x)
    mask_start = tl.load(header)
    if mask_start > 0:
        x = tl.where(_load_bits(packed + mask_start, ids, VOCAB) | (x != x), x, -INF)
    tl.store(target + ids, x, ids < VOCAB)
    tl.debug_barrier()

    start = tl.load(header + 1)
    end = tl.load(header + 2)
    while start < end:
        at = start + 2 * tl.arange(0, 512)
        token = tl.load(packed + at, at < end, other=0).to(tl.float32, bitcast=True).to(tl.int32)
        here = (at < end) & (token // BLOCK == tl.program_id(1))
        offset = tl.load(packed + at + 1, here, other=0).to(tl.float32, bitcast=True)
        tl.store(target + token, tl.load(target + token, here, other=0.0) + offset, here)
        start += 2 * 512


@triton.jit(do_not_specialize=["first"])
def _filter_kernel(
    logits: tl.tensor,
    edited: tl.tensor,
    candidates: tl.tensor,
    records: tl.tensor,
    first: tl.int32,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fills in one record's floor."""
    local = tl.program_id(0).to(tl.int64)
    record = records + (first + local) * WORDS
    if (tl.load(record + TOP_K) > 0) | (_load_float(record + TOP_P) < 1) | (_load_float(record + MIN_P) > 0):
        if tl.load(record + EDITED) != 0:
            _filter_row(edited + local * VOCAB, candidates + local * VOCAB, record, VOCAB, LANES)
        else:
            _filter_row(logits + (first + local) * VOCAB, candidates + local * VOCAB, record, VOCAB, LANES)


@triton.jit
def _filter_row(
    row: tl.tensor, candidates: tl.tensor, record: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Reads the row twice: to bound the floor from below, and to set aside the few logits above the bound.

    Lane i sees the tokens i, i + LANES, ... and stacks its candidates at those same offsets, so lanes never meet.
    """
    temperature = _load_float(record + TEMPERATURE)
    top_k = tl.load(record + TOP_K).to(tl.float32)
    top_p = _load_float(record + TOP_P)
    min_p = _load_float(record + MIN_P)
    scale = 1 / (temperature * LN_2)
    lanes = tl.arange(0, LANES)

    lane_best = tl.full([LANES], -INF, tl.float32)
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        lane_best = tl.maximum(lane_best, _load_finite(row, start + lanes, VOCAB))
    best = tl.maximum(tl.max(lane_best), LOWEST)

    floor = tl.full([], LOWEST, tl.float32)
    if (top_k > 0) | (top_p < 1):
        if top_k > 0:  # The k-th best of the lanes' bests is no better than the k-th best of all.
            tl.store(candidates + lanes, lane_best, lanes < VOCAB)
            tl.debug_barrier()
            floor = _search(candidates, (lanes < VOCAB).to(tl.int32), floor, best, 0.0, top_k, LANES)
            tl.debug_barrier()
        else:  # Tokens below this weigh less than 1 - top_p all together.
            floor = best + temperature * tl.log((1 - top_p) / VOCAB)

        heights = tl.zeros([LANES], tl.int32)
        lane_mass = tl.zeros([LANES], tl.float32)
        ahead = _load_finite(row, lanes, VOCAB)
        for start in range(0, VOCAB, LANES):
            x = ahead
            ahead = _load_finite(row, start + LANES + lanes, VOCAB)
            lane_mass += tl.exp2((x - best) * scale)
            tl.store(candidates + heights * LANES + lanes, x, x >= floor)
            heights += (x >= floor).to(tl.int32)
        tl.debug_barrier()

        mass = tl.sum(lane_mass)
        if top_k > 0:
            floor = _search(candidates, heights, floor, best, 0.0, top_k, LANES)
            mass = _weigh(candidates, heights, floor, best, scale, LANES)[0]
        if top_p < 1:
            floor = _search(candidates, heights, floor, best, scale, top_p * mass, LANES)
    if min_p > 0:
        floor = tl.maximum(floor, best + temperature * tl.log(min_p))
    tl.store(record + FLOOR, tl.minimum(floor, best).to(tl.int32, bitcast=True))


@triton.jit
def _load_finite(row: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    x = tl.load(row + ids, ids < VOCAB, other=-INF).to(tl.float32)
    return tl.where(x < INF, x, -INF)


@triton.jit
def _search(
    candidates: tl.tensor,
    heights: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps a weight of `target`, or else `low`. Each bisection rules out a candidate."""
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((middle > low) & (middle < high), middle, high)
        weight, above, below = _weigh(candidates, heights, middle, best, scale, LANES)
        low = tl.where(weight >= target, above, low)
        high = tl.where(weight >= target, high, below)
    return low


@triton.jit
def _weigh(
    candidates: tl.tensor, heights: tl.tensor, floor: tl.tensor, best: tl.tensor, scale: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the candidates that reach `floor` (with scale 0, their number), the least of them, and the next."""
    weight = tl.zeros([LANES], tl.float32)
    above = tl.full([LANES], INF, tl.float32)
    below = tl.full([LANES], -INF, tl.float32)
    height = tl.max(heights)
    while height > 0:
        height -= 1
        x = tl.load(candidates + height * LANES + tl.arange(0, LANES), height < heights, other=-INF)
        weight += tl.where(x >= floor, tl.exp2((x - best) * scale), 0.0)
        above = tl.minimum(above, tl.where(x >= floor, x, INF))
        below = tl.maximum(below, tl.where(x >= floor, -INF, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit(do_not_specialize=["first"])
def _sample_kernel(
    logits: tl.tensor,
    edited: tl.tensor,
    records: tl.tensor,
    winners: tl.tensor,
    first: tl.int32,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the winner of one block of one row."""
    local = tl.program_id(0).to(tl.int64)
    record = records + (first + local) * WORDS
    winner = winners + (first + local) * 2 * tl.num_programs(1) + tl.program_id(1)
    if tl.load(record + EDITED) != 0:
        _sample_block(edited + local * VOCAB, record, winner, VOCAB, BLOCK)
    else:
        _sample_block(logits + (first + local) * VOCAB, record, winner, VOCAB, BLOCK)


@triton.jit
def _sample_block(
    row: tl.tensor, record: tl.tensor, winner: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(row + ids, ids < VOCAB, other=-INF).to(tl.float32)
    scores = tl.where(x < INF, x, INF)  # A NaN wins, and so fails the sample.
    temperature = _load_float(record + TEMPERATURE)
    if temperature > 0:
        noise = _gumbel_noise(tl.load(record + KEY), tl.load(record + KEY + 1), ids)
        scores = tl.where(scores >= _load_float(record + FLOOR), scores + temperature * noise, -INF)
    best = tl.max(scores)
    tl.store(winner, best)
    tl.store(winner + tl.num_programs(1), tl.min(tl.where(scores == best, ids, VOCAB)).to(tl.float32))


@triton.jit
def _gumbel_noise(key_low: tl.tensor, key_high: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = ids.to(tl.uint32) * HASH_1 + key_low.to(tl.uint32)
    bits = (bits ^ (bits >> 17)) * HASH_2 + key_high.to(tl.uint32)
    bits = (bits ^ (bits >> 11)) * HASH_3
    bits = (bits ^ (bits >> 15)) * HASH_4
    u = tl.minimum(bits.to(tl.float32) * 2.0**-32 + 2.0**-33, 1 - 2.0**-24)
    # -log(1 - u). For small u, where the winners are, its series is exact and the fast logarithm is not.
    exponential = tl.where(u < 2.0**-4, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -LN_2 * _fast_log2(1 - u))
    return -LN_2 * _fast_log2(exponential)


@triton.jit
def _fast_log2(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.log2(x)
    else:  # This is one instruction, where tl.log2 takes about twenty.
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _finish_kernel(
    records: tl.tensor,
    winners: tl.tensor,
    tokens: tl.tensor,
    last_tokens: tl.tensor,
    seen: tl.tensor,
    VOCAB: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Picks among the blocks' winners, for each record of the sequence that starts at this one."""
    first = tl.program_id(0)
    count = tl.load(records + first * WORDS + COUNT)
    blocks = tl.arange(0, PADDED_BLOCKS)
    row = tl.load(records + first * WORDS + ROW)
    is_penalized = _load_float(records + first * WORDS + PENALTY) != 1
    is_kept = count > 0  # It stays true up to the first token that differs from its draft.
    last = 0
    index = first
    while index < first + count:
        scores = tl.load(winners + 2 * index * NUM_BLOCKS + blocks, blocks < NUM_BLOCKS, other=-INF)
        ids = tl.load(winners + (2 * index + 1) * NUM_BLOCKS + blocks, blocks < NUM_BLOCKS, other=0.0)
        best = tl.max(scores)
        token = tl.where(tl.abs(best) < INF, tl.min(tl.where(scores == best, ids, INF)).to(tl.int32), FAILED)
        tl.store(tokens + index, token)
        if is_kept & is_penalized & (token != FAILED):
            tl.atomic_or(seen + row * tl.cdiv(VOCAB, 32) + token // 32, 1 << (token % 32), sem="relaxed")
        last = tl.where(is_kept, token, last)
        is_kept &= token == tl.load(records + index * WORDS + DRAFT)
        index += 1
    tl.store(last_tokens + row, tl.maximum(last, 0), count > 0)
