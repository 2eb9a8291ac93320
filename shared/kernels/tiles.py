"""Cuts a step's attention into tiles of similar cost, on the host. One program runs one tile for one KV head."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvrelay.shared.kernels.batch import Bound
from kvrelay.shared.kernels.spans import Spans, ranges
from kvrelay.shared.kernels.step_input import HostStep, Section, Staged, StepInput, StepShape

TILE_FIELDS = 6
"""Row, start, count and offset as in `Spans`, then which split of the keys this is, of how many. All 0 if unused."""

_ROW, _START, _COUNT, _OFFSET, _SPLIT, _NUM_SPLITS = range(TILE_FIELDS)
_NO_TILES = np.empty((0, TILE_FIELDS), np.int32)
_GRAPH_SPANS = 16  # A mixed graph always has room for so many spans of several tokens. Unused tiles are not free.


class TileShape(NamedTuple):
    """The sizes of one kind of tile, and how its kernel is launched."""

    tokens: int  # A tile has up to this many tokens.
    rows: int  # Its matmuls have this many rows: at least tokens × the heads that share a KV head.
    keys: int  # One turn of the kernel's loop takes this many keys.
    enough: int  # So many tiles fill the GPU. With fewer, their keys are split among several (flash-decoding).
    max_splits: int
    min_split_keys: int
    warps: int
    stages: int
    tma: bool  # K and V are loaded by the tensor memory accelerator.
    window: int = 0  # A token sees so many keys at most, unless this is 0.


class Tiles(NamedTuple):
    shape: TileShape
    table: Tensor  # int32 [tiles, TILE_FIELDS]
    num_split: int  # No tile after the first `num_split` is split.


class TilesInput(StepInput):
    """Stages four tables: tiles of single tokens and of longer spans, for all tokens and then for the outputs.

    A graph has only the first two, and so its last layer attends for all tokens.
    """

    def __init__(self, single: TileShape, span: TileShape, max_rows: int) -> None:
        self._single, self._span, self._max_rows = single, span, max_rows

    def reserve(self, max_tokens: int) -> int:
        return 4 * (max_tokens + _GRAPH_SPANS + self._single.enough + self._span.enough) * TILE_FIELDS

    def stage(self, step: HostStep, graph: StepShape | None) -> Staged:
        tables = [cut(step.spans, self._single), _NO_TILES] if step.shape.decodes_only else self._cut(step.spans)
        if graph:
            return self._padded(tables, graph)
        if not step.shape.decodes_only:
            tables += self._cut(step.wanted)
        return Staged([Section(table, table.size) for table in tables], details=list(map(count_split, tables)))

    def idle(self, shape: StepShape) -> list[Staged]:
        return [self._padded([_NO_TILES, _NO_TILES], shape)]

    def bind(self, staged: Staged, views: list[Tensor]) -> Bound:
        tiles = [
            Tiles(shape, view.view(-1, TILE_FIELDS), num_split)
            for shape, view, num_split in zip((self._single, self._span) * 2, views, staged.details, strict=False)
        ]
        for_all = [each for each in tiles[:2] if len(each.table)]
        for_outputs = [each for each in tiles[2:] if len(each.table)]
        return Bound(for_all, for_outputs or for_all)

    def _cut(self, spans: Spans) -> list[np.ndarray]:
        is_single = spans.counts == 1
        return [cut(spans.where(is_single), self._single), cut(spans.where(~is_single), self._span)]

    def _padded(self, tables: list[np.ndarray], graph: StepShape) -> Staged:
        """Its key says whether the tiles fit the graph."""
        single, span = self._single, self._span
        num_single = min(graph.num_tokens, self._max_rows) + single.enough
        num_span = 0 if graph.decodes_only else graph.num_tokens // span.tokens + _GRAPH_SPANS + span.enough
        sections = [Section(tables[0], num_single * TILE_FIELDS), Section(tables[1], num_span * TILE_FIELDS)]
        return Staged(sections, key=len(tables[1]) <= num_span, details=[single.enough, span.enough])


def cut(spans: Spans, shape: TileShape) -> np.ndarray:
    """The tiles, longest first, so that short ones fill the end of the launch. At most `shape.enough` are split."""
    if not len(spans.rows):
        return _NO_TILES
    tiles = np.empty((len(spans.rows), TILE_FIELDS), np.int32)
    tiles[:, _ROW], tiles[:, _START], tiles[:, _COUNT], tiles[:, _OFFSET] = spans
    tiles[:, _SPLIT] = 0
    if spans.counts.max() > shape.tokens:
        pieces = -(-spans.counts // shape.tokens)
        tiles = tiles.repeat(pieces, 0)
        skipped = ranges(np.zeros_like(pieces), pieces) * shape.tokens
        tiles[:, _START] += skipped
        tiles[:, _COUNT] = np.minimum(tiles[:, _COUNT] - skipped, shape.tokens)
        tiles[:, _OFFSET] += skipped
    keys = tiles[:, _START] + tiles[:, _COUNT].astype(np.int64)
    if shape.window:
        keys = np.minimum(keys, shape.window - 1 + tiles[:, _COUNT].astype(np.int64))
    fair = np.minimum(keys * shape.enough // keys.sum(), -(-keys // shape.min_split_keys))
    tiles[:, _NUM_SPLITS] = np.maximum(np.minimum(fair, shape.max_splits), 1)
    tiles = tiles.take((-keys).argsort(), 0)
    if tiles[0, _NUM_SPLITS] > 1:
        splits = tiles[:, _NUM_SPLITS]
        tiles = tiles.repeat(splits, 0)
        tiles[:, _SPLIT] = ranges(np.zeros_like(splits), splits)
    return tiles


def count_split(tiles: np.ndarray) -> int:
    return int(np.count_nonzero(tiles[:, _NUM_SPLITS] > 1))
