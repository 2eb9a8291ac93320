"""Adds adapters' share to a projection: in plain torch, and the tiles that the Triton kernels work from.

An adapter is one flat tensor of values. For each target it has a place, (rank, offset): at the offset lies A, as
[rank, inputs], and after it the scaled transpose of B, as [rank, outputs]. Ranks are padded with zeros to whole
RANK_STEPs, and are 0 where the adapter leaves a target alone. A fused projection's segments have consecutive places.
"""

import numpy as np
from torch import Tensor

RANK_STEP = 16  # the least that a matrix unit multiplies

Group = tuple[Tensor, Tensor, list[list[int]]]
"""The tokens that use one adapter, its values, and its places."""


def add_adapters(parts: Tensor, x: Tensor, groups: list[Group], first_place: int, widths: list[int]) -> Tensor:
    """Adds to the first of `parts` (see `twins`), in place."""
    for tokens, values, places in groups:
        own = x[tokens]
        for (rank, offset), segment in zip(places[first_place:], parts[0].split(widths, 1), strict=False):
            if rank:
                middle = offset + rank * x.shape[1]
                a, b = values[offset:middle], values[middle : middle + rank * segment.shape[1]]
                segment.index_add_(0, tokens, (own @ a.view(rank, -1).T @ b.view(rank, -1)).to(parts.dtype))
    return parts


def tiles_shape(num_tokens: int, num_slots: int) -> tuple[int, int]:
    """Of a table that is large enough for any step of so many tokens. The width depends on their next power of two."""
    size = 16 if num_tokens <= 64 else 32 if num_tokens <= 512 else 64
    return min(num_tokens, num_tokens // size + num_slots), 1 + size


def fill_tiles(tiles: np.ndarray, slots: np.ndarray) -> None:
    """Sorts tokens by their `slots` into a table of -1. A row gets a slot, and then tokens that use it."""
    size = tiles.shape[1] - 1
    tokens = np.argsort(slots, kind="stable")[np.count_nonzero(slots < 0) :]
    ordered = slots[tokens]
    columns = (np.arange(len(tokens)) - np.searchsorted(ordered, ordered)) % size
    rows = np.cumsum(columns == 0) - 1
    tiles[rows, 0], tiles[rows, 1 + columns] = ordered, tokens
