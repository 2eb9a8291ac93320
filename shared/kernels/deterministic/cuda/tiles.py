"""Cuts a step's attention into tiles, on the host. The cut decides who does the work, and never how it is rounded.

A sequence's keys are dealt to `NUM_SPLITS` splits by their positions alone: runs of `RUN_KEYS` go to one split after
another, round and round. A program takes either all the splits of a tile, or one.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvrelay.shared.kernels.batch import Bound
from kvrelay.shared.kernels.spans import Spans, ranges
from kvrelay.shared.kernels.step_input import HostStep, Section, Staged, StepInput, StepShape

# These two decide the bits of every result. Shorter runs suit a lone decode, and longer ones suit prefill.
RUN_KEYS = 1024
NUM_SPLITS = 16

TILE_FIELDS = 6
"""Row, start, count and offset as in `Spans`, then which of the tile's programs this is, of how many. 0 if unused."""

_ROW, _START, _COUNT, _OFFSET, _PROGRAM, _NUM_PROGRAMS = range(TILE_FIELDS)
_NO_TILES = np.empty((0, TILE_FIELDS), np.int32)
_MAX_SPLIT_PROGRAMS = 128  # Each needs room for its result, and a graph launches it even if it is unused.


class TileShape(NamedTuple):
    """A layer has one shape for decoding and prefill, so that both run the same instructions."""

    tokens: int  # A tile has up to this many tokens.
    rows: int  # Its matmuls have this many rows: at least tokens × the heads that share a KV head.
    keys: int  # One turn of the kernel's loop takes this many keys.
    enough: int  # So many programs for each KV head fill the GPU.
    warps: int
    stages: int
    tma: bool  # K and V are loaded by the tensor memory accelerator.
    window: int  # A token sees so many keys at most, unless this is 0.


class Tiles(NamedTuple):
    shape: TileShape
    table: Tensor  # int32 [programs, TILE_FIELDS]
    num_split: int  # Only the first so many programs can belong to tiles that have several.


class TilesInput(StepInput):
    """Stages a table for all tokens and one for the outputs. A graph has only the first, and uses it for both."""

    def __init__(self, shape: TileShape, max_rows: int) -> None:
        self._shape, self._max_rows = shape, max_rows

    def reserve(self, max_tokens: int) -> int:
        return 2 * (max_tokens + _MAX_SPLIT_PROGRAMS + 1) * TILE_FIELDS

    def stage(self, step: HostStep, graph: StepShape | None) -> Staged:
        if graph:
            return self._padded(cut(step.spans, self._shape), graph)
        wanted = [step.spans] if step.shape.decodes_only else [step.spans, step.wanted]
        tables = [cut(spans, self._shape) for spans in wanted]
        return Staged([Section(table, table.size) for table in tables], details=list(map(count_split, tables)))

    def idle(self, shape: StepShape) -> list[Staged]:
        return [self._padded(_NO_TILES, shape)]

    def bind(self, staged: Staged, views: list[Tensor]) -> Bound:
        tiles = [
            Tiles(self._shape, view.view(-1, TILE_FIELDS), num_split)
            for view, num_split in zip(views, staged.details, strict=True)
        ]
        return Bound(tiles[0], tiles[-1])

    def _padded(self, table: np.ndarray, graph: StepShape) -> Staged:
        num_tiles = min(graph.num_tokens, self._max_rows + graph.num_tokens // self._shape.tokens)
        num_split = min(_MAX_SPLIT_PROGRAMS, num_tiles * NUM_SPLITS)
        return Staged([Section(table, (num_tiles + num_split) * TILE_FIELDS)], details=[num_split])


def cut(spans: Spans, shape: TileShape) -> np.ndarray:
    """The programs, longest tile first. A tile with more than its share of the keys gets one for each split."""
    if not len(spans.rows):
        return _NO_TILES
    tiles = np.zeros((len(spans.rows), TILE_FIELDS), np.int32)
    tiles[:, _ROW], tiles[:, _START], tiles[:, _COUNT], tiles[:, _OFFSET] = spans
    if spans.counts.max() > shape.tokens:
        pieces = -(-spans.counts // shape.tokens)
        tiles = tiles.repeat(pieces, 0)
        skipped = ranges(np.zeros_like(pieces), pieces) * shape.tokens
        tiles[:, _START] += skipped
        tiles[:, _COUNT] = np.minimum(tiles[:, _COUNT] - skipped, shape.tokens)
        tiles[:, _OFFSET] += skipped
    newest = tiles[:, _START] + tiles[:, _COUNT].astype(np.int64) - 1
    oldest = np.maximum(tiles[:, _START] - shape.window + 1, 0) if shape.window else 0
    keys = newest + 1 - oldest
    splits = np.minimum(newest // RUN_KEYS - oldest // RUN_KEYS + 1, NUM_SPLITS)
    programs = np.where(keys * shape.enough > keys.sum(), splits, 1)
    order = np.lexsort((-keys, programs == 1))
    tiles, programs = tiles.take(order, 0), programs.take(order)
    programs[programs.cumsum() > _MAX_SPLIT_PROGRAMS] = 1
    tiles[:, _NUM_PROGRAMS] = programs
    if programs[0] > 1:
        tiles = tiles.repeat(programs, 0)
        tiles[:, _PROGRAM] = ranges(np.zeros_like(programs), programs)
    return tiles


def count_split(table: np.ndarray) -> int:
    return int(np.count_nonzero(table[:, _NUM_PROGRAMS] > 1))
