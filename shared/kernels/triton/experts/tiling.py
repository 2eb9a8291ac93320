"""How the two matmuls of a step's experts are divided among programs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

FEW_TOKENS = 16  # A step of up to this many tokens fits in one tile an expert, so its pairs need no grouping.


class MatmulTiling(NamedTuple):
    """A program multiplies `rows` rows of a matrix by a tile's pairs, and reads `inputs` columns at a time."""

    rows: int
    inputs: int
    warps: int
    stages: int


class Tiling(NamedTuple):
    gate_up: MatmulTiling
    down: MatmulTiling


Tilings = Mapping[int, Tiling]
"""By the pairs that make a tile. That of 1 is for a step of one token, whose tiles have room for FEW_TOKENS."""


def for_both(rows: int, inputs: int, *, warps: int, stages: int) -> Tiling:
    tiling = MatmulTiling(rows, inputs, warps, stages)
    return Tiling(gate_up=tiling, down=tiling)


def choose_tile_size(sizes: Collection[int], max_tokens: int, top_k: int, experts: int) -> int:
    """The smallest tile that holds twice an expert's average pairs, so that most experts' weights are read once."""
    if max_tokens <= FEW_TOKENS:
        return 1 if max_tokens == 1 and 1 in sizes else FEW_TOKENS
    wanted = max(2 * max_tokens * top_k // experts, FEW_TOKENS)
    return min((size for size in sizes if size >= wanted), default=max(sizes))
