"""A copy of pages on all ranks. Each copies and sums its own heads; rank 0 alone holds the lease and judges the sums.

rank 0                              follower
pages, and their arena slots   ->
                               <-   whether it has mapped that arena
its heads, if loading and not  ->
(copies)                            (copies)
                               <-   its sums
                               <-   its heads, if saving and not
"""

import contextlib
import threading
from collections.abc import Sequence
from itertools import chain
from typing import NoReturn

import numpy as np

from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.models.decoder import Shard
from kvrelay.shared.offload.copier import PageCopier
from kvrelay.shared.offload.transfer import ArenaSlots
from kvrelay.shared.parallel.pipe import RankPipe, RankPipes
from kvrelay.shared.store_client.client import StoreClient


class ParallelCopier:
    """Rank 0's side. It returns all heads' sums, so a page is sound only if every rank's part of it is."""

    def __init__(self, own: PageCopier, page_format: PageFormat, followers: Sequence[RankPipes]) -> None:
        self._own = own
        size = len(followers) + 1
        parts = [_part(page_format, Shard(rank, size)) for rank in range(1, size)]
        self._saves = {pipes.saves: part for pipes, part in zip(followers, parts, strict=True)}
        self._loads = {pipes.loads: part for pipes, part in zip(followers, parts, strict=True)}
        self._saving, self._loading = threading.Lock(), threading.Lock()

    def save(self, pages: Sequence[int], buffers: Sequence[memoryview], slots: ArenaSlots) -> list[list[int] | None]:
        with self._saving:
            unmapped = _announce(list(self._saves), pages, slots)
            by_rank = [self._own.save(pages, buffers), *(pipe.receive()["sums"] for pipe in self._saves)]
            for pipe in unmapped:
                for buffer in buffers:
                    pipe.receive_into(buffer[self._saves[pipe]])
        return [None if None in sums else list(chain(*sums)) for sums in zip(*by_rank, strict=True)]

    def load(self, pages: Sequence[int], buffers: Sequence[memoryview], slots: ArenaSlots) -> list[list[int]]:
        with self._loading:
            for pipe in _announce(list(self._loads), pages, slots):
                for buffer in buffers:
                    pipe.send_bytes(buffer[self._loads[pipe]])
            by_rank = [self._own.load(pages, buffers), *(pipe.receive()["sums"] for pipe in self._loads)]
        return [list(chain(*sums)) for sums in zip(*by_rank, strict=True)]


def _announce(pipes: list[RankPipe], pages: Sequence[int], slots: ArenaSlots) -> list[RankPipe]:
    """Starts a copy, and returns the followers whose heads must pass through their pipe."""
    for pipe in pipes:
        pipe.send(pages=pages, slots=slots)
    return [pipe for pipe in pipes if not pipe.receive()["mapped"]]


class CopyFollower:
    """A follower's side."""

    def __init__(self, copier: PageCopier, page_format: PageFormat, shard: Shard, store: StoreClient) -> None:
        self._copier, self._store = copier, store
        self._page_bytes, self._part = page_format.page_bytes, _part(page_format, shard)

    def follow_saves(self, pipe: RankPipe) -> NoReturn:
        while True:
            self._copy(pipe, saving=True)

    def follow_loads(self, pipe: RankPipe) -> NoReturn:
        while True:
            self._copy(pipe, saving=False)

    def _copy(self, pipe: RankPipe, *, saving: bool) -> None:
        request = pipe.receive()
        pages, slots, size = request["pages"], ArenaSlots(*request["slots"]), self._page_bytes
        with contextlib.nullcontext() if slots.epoch is None else self._store.arena(slots.epoch) as arena:
            pipe.send(mapped=arena is not None)
            if arena is not None:
                buffers = [arena[offset : offset + size] for offset in slots.offsets if offset is not None]
                passed = []
            else:
                buffers = [np.empty(size, np.uint8).data for _ in pages]  # other ranks' parts are never touched
                passed = [buffer[self._part] for buffer in buffers]
            if saving:
                pipe.send(sums=self._copier.save(pages, buffers))
                for part in passed:
                    pipe.send_bytes(part)
            else:
                for part in passed:
                    pipe.receive_into(part)
                pipe.send(sums=self._copier.load(pages, buffers))
            buffers.clear()  # an arena that still has views cannot be unmapped


def _part(page_format: PageFormat, shard: Shard) -> slice:
    """Where a rank's heads lie in a stored page."""
    heads = shard.part(page_format.num_heads)
    return slice(page_format.head_offset(heads.start), page_format.head_offset(heads.stop))
