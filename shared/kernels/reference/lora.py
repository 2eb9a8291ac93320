"""Adds adapters' B A x to a projection in plain torch, and makes the tiles that the Triton kernels work from.

An adapter is one flat tensor of values. For each target it has a locator, (rank, offset): at the offset lies A, as
[rank, inputs], and after it the scaled transpose of B, as [rank, outputs]. Ranks are padded with zeros to whole
RANK_STEPs, and are 0 where the adapter leaves a target alone. A fused projection's segments have consecutive locators.
"""

import numpy as np
from torch import Tensor

RANK_STEP = 16  # Tensor cores multiply nothing thinner.

Group = tuple[Tensor, Tensor, list[list[int]]]
"""The tokens that use one adapter, its values, and its locators."""


def add_adapters(parts: Tensor, x: Tensor, groups: list[Group], first_locator: int, widths: list[int]) -> Tensor:
    """Adds to the first of `parts` (see kernels.protocol), in place."""
    for tokens, values, locators in groups:
        own = x[tokens]
        for (rank, offset), segment in zip(locators[first_locator:], parts[0].split(widths, 1), strict=False):
            if rank:
                middle = offset + rank * x.shape[1]
                a, b = values[offset:middle], values[middle : middle + rank * segment.shape[1]]
                segment.index_add_(0, tokens, (own @ a.view(rank, -1).T @ b.view(rank, -1)).to(parts.dtype))
    return parts


def tiles_shape(num_tokens: int, num_slots: int) -> tuple[int, int]:
    """The shape of a table that fits any step of so many tokens. Its width depends only on their next power of two."""
    if num_tokens <= 64:
        size = 16
    elif num_tokens <= 512:
        size = 32
    else:
        size = 64
    return min(num_tokens, num_tokens // size + num_slots), 1 + size


def fill_tiles(tiles: np.ndarray, slots: np.ndarray) -> None:
    """Sorts tokens by their `slots` into a table of -1. A row gets a slot, and then tokens that use it."""
    size = tiles.shape[1] - 1
    tokens = np.argsort(slots, kind="stable")[np.count_nonzero(slots < 0) :]
    ordered = slots[tokens]
    columns = (np.arange(len(tokens)) - np.searchsorted(ordered, ordered)) % size
    rows = np.cumsum(columns == 0) - 1
    tiles[rows, 0], tiles[rows, 1 + columns] = ordered, tokens
