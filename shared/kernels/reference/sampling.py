"""Sampling tokens from logits by Gumbel-max: the records that the kernels read, and the numpy reference.

The sample is the token with the highest `logit + temperature * noise`. That follows softmax(logits / temperature)
without a division, and is greedy at temperature 0. The noise is a hash of the record's key and the token's id.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SAMPLING_RECORD = np.dtype(
    [
        ("key", "u8"),  # It seeds the noise.
        ("temperature", "f4"),
        ("top_k", "i4"),  # 0 is off.
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("row", "i4"),  # The sequence's row of last_tokens.
        ("count", "i4"),  # A sequence's first record says how many it has. Its others have 0.
        ("draft", "i4"),  # The token that the next record presumes this one gives, or NO_DRAFT.
        ("edited", "i4"),  # Whether it has an Edit or a penalty. The kernels fill this in.
        ("floor", "f4"),  # The least logit that passes top-k, top-p and min-p. The kernels raise it from -inf.
        ("repetition_penalty", "f4"),  # It applies to the row's seen tokens, and to the drafts before this record.
    ]
)
"""How to sample from one row of logits."""

RECORD_WORDS = SAMPLING_RECORD.itemsize // 4  # On the device, a record is so many int32s.
NO_DRAFT = -2
FAILED = -1
"""Stands for the token of a row whose logits hold NaN or +inf, or nothing finite."""

HASH_MULTIPLIERS = (0x9E3779B1, 0xED5AD4BB, 0xAC4C1B51, 0x31848BAB)
SCRATCH_ROWS = 128  # On CUDA, work that needs a copy of the logits takes this many rows at a time.


class Edit(NamedTuple):
    """What to change in a row of logits before sampling from it."""

    # [n, 2]: a token id, each at most once, and an offset that is added after the repetition penalty.
    adjustments: NDArray[np.float32] | None
    allowed: NDArray[np.uint32] | None  # There is a bit for each token, lowest first.


def sampling_record(
    *,
    key: int,
    row: int,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
) -> NDArray[np.void]:
    """The record of a sequence without drafts, as an array of no dimensions. The defaults are greedy."""
    record = np.zeros((), SAMPLING_RECORD)
    record["key"] = key
    record["temperature"] = temperature
    record["top_k"] = top_k
    record["top_p"] = top_p
    record["min_p"] = min_p
    record["repetition_penalty"] = repetition_penalty
    record["row"] = row
    record["count"] = 1
    record["draft"] = NO_DRAFT
    record["floor"] = -np.inf
    return record


def uses_filters(records: NDArray[np.void]) -> NDArray[np.bool_]:
    return (records["top_k"] > 0) | (records["top_p"] < 1) | (records["min_p"] > 0)


def random_bits(key: int, token_ids: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Three rounds of shift and multiply. With two, a few million samples show a bias between neighbouring ids."""
    bits = token_ids * np.uint32(HASH_MULTIPLIERS[0])
    bits += np.uint32(key & 0xFFFFFFFF)
    bits ^= bits >> 17
    bits *= np.uint32(HASH_MULTIPLIERS[1])
    bits += np.uint32(key >> 32)
    bits ^= bits >> 11
    bits *= np.uint32(HASH_MULTIPLIERS[2])
    bits ^= bits >> 15
    bits *= np.uint32(HASH_MULTIPLIERS[3])
    return bits


def gumbel_noise(bits: NDArray[np.uint32]) -> NDArray[np.float32]:
    """Falls from 22.9 to -2.8 as the bits rise."""
    # Winners come from uniforms near 0, where a float32 keeps all 32 bits. Near 1 it would keep only 24.
    uniform = np.minimum(bits.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33), np.float32(1 - 2**-24))
    return -np.log(-np.log1p(-uniform))


def _unpack(words: NDArray[np.integer], count: int) -> NDArray[np.bool_]:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(np.bool_)


def penalize(logits: NDArray[np.float32], token_ids: NDArray[np.intp], penalty: np.float32) -> NDArray[np.float32]:
    logits, old = logits.copy(), logits[token_ids]
    with np.errstate(over="ignore"):
        logits[token_ids] = np.where(old > 0, old / penalty, old * penalty)
    return logits


def apply_edit(logits: NDArray[np.float32], edit: Edit) -> NDArray[np.float32]:
    logits = logits.copy()
    if edit.allowed is not None:
        allowed = _unpack(edit.allowed, len(logits))
        logits = np.where(allowed | np.isnan(logits), logits, np.float32(-np.inf))
    if edit.adjustments is not None:
        ids, offsets = edit.adjustments.T
        with np.errstate(over="ignore", invalid="ignore"):
            logits[ids.astype(np.intp)] += offsets
    return logits


def filter_floor(logits: NDArray[np.float32], temperature: float, top_k: int, top_p: float, min_p: float) -> float:
    """The least logit that passes top-k, then top-p, then min-p. Tokens with equal logits pass or fail together."""
    best = float(logits.max())
    floor = float(np.partition(logits, -top_k)[-top_k]) if top_k else -math.inf
    if top_p < 1:
        kept = logits[logits >= floor] if top_k else logits
        total = np.exp((kept - best) / temperature).sum(dtype=np.float64)
        # Tokens below this weigh less than 1 - top_p all together, so they need no sorting.
        negligible = best + temperature * math.log((1 - top_p) / len(logits))
        kept = np.sort(kept[kept >= negligible])[::-1]
        mass = np.exp((kept - best) / temperature).cumsum(dtype=np.float64)
        floor = float(kept[min(int(mass.searchsorted(top_p * total)), len(kept) - 1)])
    return max(floor, best + temperature * math.log(min_p)) if min_p > 0 else floor


def sample_tokens(
    logits: Tensor, records: NDArray[np.void], edits: dict[int, Edit], last_tokens: Tensor, seen: Tensor
) -> Tensor:
    """Returns the token of each row of `logits` [N, vocab] as int32, or FAILED. `edits` is keyed by row.

    Each sequence's last token, that of its first record to differ from its draft, also goes to `last_tokens`. If it
    has a repetition penalty, its tokens up to that one join its row of `seen`, which has a bit for each token.
    """
    tokens = []
    draft_ids: list[int] = []  # Those that the record presumes.
    for index, record in enumerate(records):
        row = logits[index].float().numpy()
        if record["count"]:
            draft_ids = []
        if record["repetition_penalty"] != 1:
            is_seen = _unpack(seen.numpy()[record["row"]], len(row))
            is_seen[draft_ids] = True
            row = penalize(row, np.flatnonzero(is_seen), record["repetition_penalty"])
        if record["draft"] != NO_DRAFT:
            draft_ids.append(record["draft"])
        tokens.append(_sample_token(apply_edit(row, edits[index]) if index in edits else row, record))
    for first in np.flatnonzero(records["count"]):
        last = first
        while tokens[last] == records["draft"][last]:
            last += 1
        last_tokens.numpy()[records["row"][first]] = max(tokens[last], 0)
        if records["repetition_penalty"][first] != 1:
            seen_bytes = seen.numpy()[records["row"][first]].view(np.uint8)
            for token_id in set(tokens[first : last + 1]) - {FAILED}:
                seen_bytes[token_id // 8] |= 1 << token_id % 8
    return torch.tensor(tokens, dtype=torch.int32)


def _sample_token(logits: NDArray[np.float32], record: np.void) -> int:
    key, temperature = int(record["key"]), float(record["temperature"])
    likeliest = int(logits.argmax())  # This finds a NaN, if there is one.
    best = float(logits[likeliest])
    if not math.isfinite(best):
        return FAILED
    if temperature == 0:
        return likeliest
    floor = filter_floor(logits, temperature, int(record["top_k"]), float(record["top_p"]), float(record["min_p"]))
    if floor > -math.inf:
        ids = np.flatnonzero(logits >= floor)
        bits = random_bits(key, ids.astype(np.uint32))
    else:
        bits = random_bits(key, np.arange(len(logits), dtype=np.uint32))
        # Skip the logarithms for tokens that cannot beat the likeliest: from 2**26 up, the noise is under 4.2.
        ids = np.flatnonzero((bits < 2**26) | (logits >= best - temperature * (4.2 + 2.9)))
        bits = bits[ids]
    return int(ids[(logits[ids] + temperature * gumbel_noise(bits)).argmax()])
