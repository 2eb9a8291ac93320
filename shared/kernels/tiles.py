"""Cuts a step's attention into tiles of similar cost, on the host. One program runs one tile for one KV head."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvrelay.shared.kernels.batch import Spans, ranges

TILE_FIELDS = 6
"""Row, start, count and offset as in `Spans`, then which split of the keys this is, of how many. All 0 if unused."""


class TileShape(NamedTuple):
    tokens: int  # per tile
    rows: int  # of the matrix products: at least tokens × the heads that share a KV head
    keys: int  # per turn of the loop
    enough: int  # tiles that fill the GPU. With fewer, their keys are split among several.
    max_splits: int
    min_split_keys: int
    warps: int
    stages: int
    tma: bool


class Tiles(NamedTuple):
    shape: TileShape
    table: Tensor  # int32 [tiles, TILE_FIELDS]
    num_split: int  # no tile after the first `num_split` is split


def cut(spans: Spans, shape: TileShape) -> np.ndarray:
    """The tiles, longest first, so that short ones fill the end of the launch. At most `shape.enough` are split."""
    if not len(spans.rows):
        return np.empty((0, TILE_FIELDS), np.int32)
    tiles = np.empty((len(spans.rows), TILE_FIELDS), np.int32)
    tiles[:, 0], tiles[:, 1], tiles[:, 2], tiles[:, 3] = spans
    tiles[:, 4] = 0
    if shape.tokens > 1:
        pieces = -(-spans.counts // shape.tokens)
        tiles = tiles.repeat(pieces, 0)
        skipped = ranges(np.zeros_like(pieces), pieces) * shape.tokens
        tiles[:, 1] += skipped
        tiles[:, 2] = np.minimum(tiles[:, 2] - skipped, shape.tokens)
        tiles[:, 3] += skipped
    keys = tiles[:, 1] + tiles[:, 2].astype(np.int64)
    fair = np.minimum(keys * shape.enough // keys.sum(), -(-keys // shape.min_split_keys))
    tiles[:, 5] = np.maximum(np.minimum(fair, shape.max_splits), 1)
    tiles = tiles.take((-keys).argsort(), 0)
    if tiles[0, 5] > 1:
        splits = tiles[:, 5]
        tiles = tiles.repeat(splits, 0)
        tiles[:, 4] = ranges(np.zeros_like(splits), splits)
    return tiles


def count_split(tiles: np.ndarray) -> int:
    return int(np.count_nonzero(tiles[:, 5] > 1))
