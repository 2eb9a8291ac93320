"""Cache groups: which layers keep alike pages, what each group needs to resume, and where its pages lie.

A *page* holds one group's KV for `page_size` tokens, and an *edge* is the boundary after so many pages. The pool is
made of equal *slabs*, and a page takes one or more of them, so all groups draw on one budget.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.shared.cache.keys import stored_key
from kvrelay.shared.cache.page_format import PageFormat

_MAX_PADDING = 0.25  # The share by which a window's page may grow to fill whole slabs.


@dataclass(frozen=True)
class EveryPage:
    """Full attention resumes at an edge only with all pages before it."""

    name = "full"

    def reach(self, page_size: int) -> None:
        return None


@dataclass(frozen=True)
class Window:
    """Sliding attention resumes at an edge with the pages of its last window."""

    tokens: int  # How many a query sees, itself included.

    @property
    def name(self) -> str:
        return f"window {self.tokens}"

    def reach(self, page_size: int) -> int:
        return -(-(self.tokens - 1) // page_size)


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps for each token. Layers that declare the same form a group."""

    rule: EveryPage | Window
    num_heads: int  # Of the whole model, however many ranks share them.
    head_dim: int


class LayerPlace(NamedTuple):
    """Where one layer of a page lies in the pool."""

    slab: int  # Which of the page's slabs.
    layer: int  # Which of the layers in that slab.
    layers_per_slab: int


@dataclass(frozen=True, eq=False)
class PageKind:
    """A kind of stored page: how it is named, its bytes, and where in the pool each of its layers goes."""

    tag: bytes  # Empty where the page holds all of the model's layers.
    format: PageFormat
    places: tuple[LayerPlace, ...]

    @property
    def num_slabs(self) -> int:
        return 1 + max(place.slab for place in self.places)

    def stored_key(self, key: bytes) -> bytes:
        return stored_key(key, self.tag)


@dataclass(frozen=True, eq=False)
class CacheGroup(PageKind):
    layers: tuple[int, ...]
    reach: int | None  # How many pages before an edge it needs in order to resume there; None for all.
    tables: range  # The device has a page table for each of a page's slabs.

    def first_needed(self, edge: int) -> int:
        """The index of the first page that it needs in order to go on from `edge`, or from within the next page."""
        return 0 if self.reach is None else max(0, edge - self.reach)


class CacheLayout:
    """A model's cache groups. It follows from the config alone, so all workers and ranks agree on it."""

    def __init__(self, layers: Sequence[LayerCache], dtype: str, page_size: int) -> None:
        self.page_size = page_size
        members = {cache: tuple(i for i, other in enumerate(layers) if other == cache) for cache in layers}
        formats = {
            cache: PageFormat(dtype, cache.num_heads, len(indices), page_size, cache.head_dim)
            for cache, indices in members.items()
        }
        self.slab_bytes = _slab_bytes(formats)  # Of all ranks together.
        self.groups: list[CacheGroup] = []
        self.num_tables = 0
        for cache, indices in members.items():
            per_slab = self.slab_bytes // formats[cache].layer_bytes
            places = tuple(LayerPlace(i // per_slab, i % per_slab, per_slab) for i in range(len(indices)))
            tables = range(self.num_tables, self.num_tables + places[-1].slab + 1)
            tag = _tag(cache, indices) if len(members) > 1 else b""
            self.groups.append(CacheGroup(tag, formats[cache], places, indices, cache.rule.reach(page_size), tables))
            self.num_tables = tables.stop

        chains = [group for group in self.groups if group.reach is None]
        if len(chains) > 1:
            raise ValueError("the layers of full attention must all have heads of one number and size")
        self.chain = chains[0] if chains else None  # The group that keeps every page.
        self.windows = [group for group in self.groups if group.reach is not None]
        self.all_layers = self._all_layers(layers, dtype)
        self.kinds: list[PageKind] = [*self.groups, self.all_layers] if self.all_layers else [*self.groups]

    def locate(self, layer: int) -> tuple[CacheGroup, LayerPlace]:
        group = next(group for group in self.groups if layer in group.layers)
        return group, group.places[group.layers.index(layer)]

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def slabs_for(self, num_pages: float) -> float:
        """The fewest slabs with which a sequence of so many pages can run."""
        total = 0.0
        for group in self.groups:
            total += len(group.tables) * (num_pages if group.reach is None else min(num_pages, group.reach + 1))
        return total

    def slabs_to_grow(self, num_pages: float, more_pages: float) -> float:
        """By how much `slabs_for` rises with so many more pages."""
        total = len(self.chain.tables) * more_pages if self.chain else 0.0
        for group in self.windows:
            if group.reach is not None and num_pages < group.reach + 1:
                total += len(group.tables) * min(more_pages, group.reach + 1 - num_pages)
        return total

    def longest_sequence(self, num_slabs: int, limit: int) -> int:
        """The most tokens, up to `limit`, of a sequence that has a pool of `num_slabs` to itself."""
        num_pages = self.pages_for(limit)
        while self.slabs_for(num_pages) > num_slabs:
            num_pages -= 1
        return min(limit, num_pages * self.page_size)

    def _all_layers(self, layers: Sequence[LayerCache], dtype: str) -> PageKind | None:
        """Release 0.1 stored all layers in one page, under the chain's own key. Such pages are read, never written.

        Their slabs are those of all groups, in the order of the page tables.
        """
        if len(self.groups) == 1 or len({(cache.num_heads, cache.head_dim) for cache in layers}) > 1:
            return None
        located = map(self.locate, range(len(layers)))
        places = tuple(place._replace(slab=group.tables[place.slab]) for group, place in located)
        page_format = PageFormat(dtype, layers[0].num_heads, len(layers), self.page_size, layers[0].head_dim)
        return PageKind(b"", page_format, places)


def _tag(cache: LayerCache, layers: tuple[int, ...]) -> bytes:
    """Part of stored keys. It says what the page holds, so that a release with other groups names its pages apart."""
    return f"{cache.rule.name}, layers {' '.join(map(str, layers))}".encode()


def _slab_bytes(formats: dict[LayerCache, PageFormat]) -> int:
    """The largest size that pads no page of full attention, and pads those of windows only a little."""

    def fits(size: int, cache: LayerCache) -> bool:
        needed = formats[cache].layer_bytes * formats[cache].num_layers
        return -needed % size <= needed * (0 if isinstance(cache.rule, EveryPage) else _MAX_PADDING)

    unit = math.lcm(*(page.layer_bytes for page in formats.values()))
    largest = max(page.layer_bytes * page.num_layers for page in formats.values())
    sizes = range(unit, largest + 1, unit)
    return max((size for size in sizes if all(fits(size, cache) for cache in formats)), default=unit)
