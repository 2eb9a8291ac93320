"""Cuts a step's attention into tiles of similar cost, on the host. One program runs one tile for one KV head."""

import heapq
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvrelay.shared.kernels.batch import Bound, PrefixSharing
from kvrelay.shared.kernels.spans import NO_PREFIXES, Prefixes, Spans, ranges
from kvrelay.shared.kernels.step_input import HostStep, Section, Staged, StepInput, StepShape

TILE_FIELDS = 7
"""Row, start, count and offset as in `Spans`; which split of the keys this is, of how many; and how many leading keys
are shared. All 0 if unused.

A span's tile with shared keys has one token of each of several sequences, and attends only to those keys. Its start is
the last of them. A single token's tile attends only to the keys that follow them.
"""

_ROW, _START, _COUNT, _OFFSET, _SPLIT, _NUM_SPLITS, SHARED_FIELD = range(TILE_FIELDS)
_NO_TILES = np.empty((0, TILE_FIELDS), np.int32)
GRAPH_SPANS = 16  # A mixed graph always has room for so many spans of several tokens. Unused tiles are not free.
MAX_WAVES = 3  # The splits of a persistent kernel's tiles fill its lanes at most so many times.
_EXTRA_WAVES = 4  # A lane of short tiles may take so many more of them than the average lane.
_SMALL_STEP_TOKENS = 64  # Up to here, a persistent kernel loses more by its slower start than it gains.
_WAVE_KEYS = 384  # Starting a split, storing its result and merging that take about as long as so many keys.
_SHARED_KEYS_UNIT = 128  # Shared keys end on the edge of every kernel's blocks.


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
    lanes: int = 0  # Of a persistent kernel. Lane i takes tiles i, i + lanes, … until one is unused.


class Tiles(NamedTuple):
    shape: TileShape
    table: Tensor  # int32 [tiles, TILE_FIELDS]
    num_split: int  # No tile after the first `num_split` is split.


class TilesInput(StepInput):
    """Stages four tables: tiles of single tokens and of longer spans, for all tokens and then for the outputs.

    A graph has only the first two, and so its last layer attends for all tokens.
    """

    def __init__(
        self,
        single: TileShape,
        span: TileShape,
        max_rows: int,
        sharing: PrefixSharing | None = None,
        persistent: TileShape | None = None,
    ) -> None:
        """`persistent` takes the place of `span` in all but small steps."""
        self._single, self._max_rows = single, max_rows
        self._small_span, self._large_span = span, persistent or span
        self.prefix_sharing = sharing

    def reserve(self, max_tokens: int) -> int:
        spare = max(self._spare_tiles(self._small_span), self._spare_tiles(self._large_span))
        return 4 * (max_tokens + self._single.enough + spare) * TILE_FIELDS

    def stage(self, step: HostStep, graph: StepShape | None) -> Staged:
        prefixes = step.prefixes if self.prefix_sharing else NO_PREFIXES
        shapes = self._single, self._span(graph or step.shape)
        if step.shape.decodes_only:
            tables = [cut(step.spans, self._single), _NO_TILES]
        else:
            tables = cut_both(step.spans, prefixes, *shapes)
        if graph:
            return self._padded(tables, graph)
        if not step.shape.decodes_only:
            tables += cut_both(step.wanted, prefixes, *shapes)
        details = list(zip(shapes * 2, map(count_split, tables), strict=False))
        return Staged([Section(table, table.size) for table in tables], details=details)

    def idle(self, shape: StepShape) -> list[Staged]:
        return [self._padded([_NO_TILES, _NO_TILES], shape)]

    def bind(self, staged: Staged, views: list[Tensor]) -> Bound:
        tiles = [
            Tiles(shape, view.view(-1, TILE_FIELDS), num_split)
            for view, (shape, num_split) in zip(views, staged.details, strict=True)
        ]
        for_all = [each for each in tiles[:2] if len(each.table)]
        for_outputs = [each for each in tiles[2:] if len(each.table)]
        return Bound(for_all, for_outputs or for_all)

    def _span(self, step: StepShape) -> TileShape:
        return self._small_span if step.num_tokens <= _SMALL_STEP_TOKENS else self._large_span

    def _spare_tiles(self, span: TileShape) -> int:
        """A graph's room for the tiles that are not full: splits, the ends of spans, groups, and gaps in lanes."""
        max_groups = self.prefix_sharing.max_groups if self.prefix_sharing and span.lanes else 0
        return span.enough + GRAPH_SPANS + max_groups + _EXTRA_WAVES * span.lanes

    def _padded(self, tables: list[np.ndarray], graph: StepShape) -> Staged:
        """Its key says whether the tiles fit the graph."""
        single, span = self._single, self._span(graph)
        num_single = min(graph.num_tokens, self._max_rows) + single.enough
        num_span = 0 if graph.decodes_only else graph.num_tokens // span.tokens + self._spare_tiles(span)
        sections = [Section(tables[0], num_single * TILE_FIELDS), Section(tables[1], num_span * TILE_FIELDS)]
        details = [(single, single.enough), (span, span.enough)]
        return Staged(sections, key=len(tables[1]) <= num_span, details=details)


def cut_both(spans: Spans, prefixes: Prefixes, single: TileShape, span: TileShape) -> list[np.ndarray]:
    """The tiles of single tokens, and those of longer spans and of `prefixes`, which need `span.tokens` above 1."""
    is_single = spans.counts == 1
    singles, longer = spans.where(is_single), spans.where(~is_single)
    if not len(prefixes.counts):
        return [cut(singles, single), cut(longer, span)]
    lengths = prefixes.lengths - prefixes.lengths % _SHARED_KEYS_UNIT
    skipped = np.zeros_like(singles.counts)  # Decoding tokens come first, and so have the same indices among these.
    skipped[ranges(prefixes.offsets, prefixes.counts)] = lengths.repeat(prefixes.counts)
    groups = Spans(spans.rows[prefixes.offsets], lengths - 1, prefixes.counts, prefixes.offsets).where(lengths > 0)
    shared = np.concatenate((groups.starts + 1, np.zeros_like(longer.counts)))
    together = Spans(*map(np.concatenate, zip(groups, longer, strict=True)))
    return [cut(singles, single, skipped), cut(together, span, shared)]


def cut(spans: Spans, shape: TileShape, shared: np.ndarray | None = None) -> np.ndarray:
    """The split tiles, of which there are at most `shape.enough`, and then the others.

    The longest go first, so that short ones fill the end of the launch. `shared` has each span's shared keys.
    """
    if not len(spans.rows):
        return _NO_TILES
    tiles = np.zeros((len(spans.rows), TILE_FIELDS), np.int32)
    tiles[:, _ROW], tiles[:, _START], tiles[:, _COUNT], tiles[:, _OFFSET] = spans
    if shared is not None:
        tiles[:, SHARED_FIELD] = shared
    if spans.counts.max() > shape.tokens:
        pieces = -(-spans.counts // shape.tokens)
        tiles = tiles.repeat(pieces, 0)
        skipped = ranges(np.zeros_like(pieces), pieces) * shape.tokens
        tiles[:, _START] += skipped * (tiles[:, SHARED_FIELD] == 0)
        tiles[:, _COUNT] = np.minimum(tiles[:, _COUNT] - skipped, shape.tokens)
        tiles[:, _OFFSET] += skipped
    keys = tiles[:, _START] + tiles[:, _COUNT].astype(np.int64)
    if shape.window:
        keys = np.minimum(keys, shape.window - 1 + tiles[:, _COUNT].astype(np.int64))
    elif shared is not None and shape.tokens == 1:
        keys -= shared
    elif shared is not None:
        keys = np.where(tiles[:, SHARED_FIELD] > 0, tiles[:, SHARED_FIELD], keys)
    order = (-keys).argsort()
    tiles, keys = tiles.take(order, 0), keys[order]
    splits = _splits_in_waves(keys, shape) if shape.lanes else _splits(keys, shape.enough, shape)
    tiles[:, _NUM_SPLITS] = splits
    if shape.lanes:  # It may have split the shortest.
        order = (splits == 1).argsort(kind="stable")
        tiles, keys, splits = tiles.take(order, 0), keys[order], splits[order]
    if splits[0] > 1:
        tiles = tiles.repeat(splits, 0)
        tiles[:, _SPLIT] = ranges(np.zeros_like(splits), splits)
    if 0 < shape.lanes < len(tiles):
        return _deal(tiles, (keys // splits).repeat(splits) + _WAVE_KEYS, shape.lanes)
    return tiles


def _splits(keys: np.ndarray, total: int, shape: TileShape) -> np.ndarray:
    """Shares out `total` splits among tiles with so many keys."""
    return np.maximum(np.minimum(keys * total // keys.sum(), _most_splits(keys, shape)), 1)


def _most_splits(keys: np.ndarray, shape: TileShape) -> np.ndarray:
    return np.minimum(-(-keys // shape.min_split_keys), shape.max_splits)


def _splits_in_waves(keys: np.ndarray, shape: TileShape) -> np.ndarray:
    """Splits the tiles that would leave lanes idle, so that they fill whole waves. `keys` is in descending order."""
    splits, lanes = np.ones_like(keys), shape.lanes
    chosen = _to_split(keys, lanes)
    rest = keys[chosen]
    if not len(rest) or rest[0] <= 2 * _WAVE_KEYS:
        return splits

    def fill(waves: int) -> np.ndarray:
        option = _splits(rest, waves * lanes, shape)
        num_left = max(0, waves * lanes - option.sum())  # Rounding down has left these. The longest pieces get them.
        option[(-rest // option).argsort()[:num_left]] += 1
        return np.minimum(option, _most_splits(rest, shape))

    def duration(option: np.ndarray) -> int:
        pieces = np.sort((rest // option).repeat(option))[::-1]
        return int((pieces[::lanes] + _WAVE_KEYS).sum())

    splits[chosen] = min(map(fill, range(1, MAX_WAVES + 1)), key=duration)
    return splits


def _to_split(keys: np.ndarray, lanes: int) -> slice:
    """All tiles if one exceeds a lane's share. Otherwise the last wave of long ones, unless short ones fill it."""
    if keys[0] * lanes > keys.sum():
        return slice(None)
    num_long = int(np.count_nonzero(2 * keys > keys[0]))
    idle_keys = -num_long % lanes * keys[num_long - 1]
    return slice(0) if keys[num_long:].sum() >= idle_keys else slice(num_long - num_long % lanes, num_long)


def _deal(tiles: np.ndarray, costs: np.ndarray, lanes: int) -> np.ndarray:
    """Leaves the split tiles in their places, and gives each of the others to the lane that has the least work."""
    num_split, end = count_split(tiles), len(tiles) + _EXTRA_WAVES * lanes
    places = list(range(num_split))
    loads = np.bincount(np.arange(num_split) % lanes, costs[:num_split], lanes).tolist()
    free = sorted((loads[place % lanes], place) for place in range(num_split, num_split + lanes))
    for cost in costs[num_split:].tolist():
        load, place = heapq.heappop(free)
        places.append(place)
        if place + lanes < end:
            heapq.heappush(free, (load + cost, place + lanes))
    dealt = np.zeros((max(places) + 1, TILE_FIELDS), np.int32)
    dealt[places] = tiles
    return dealt


def count_split(tiles: np.ndarray) -> int:
    return int(np.count_nonzero(tiles[:, _NUM_SPLITS] > 1))
