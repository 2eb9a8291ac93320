"""A copy of pages on all ranks. Each copies and checksums its own heads; rank 0 alone holds the lease and judges.

A head that several ranks hold is saved by the first of them, and loaded by all.

rank 0                                           follower
pages, and their arena offsets              ->
                                            <-   whether it has mapped that arena
the follower's heads, to load unmapped      ->
(copies)                                         (copies)
                                            <-   its checksums
                                            <-   its heads, to save unmapped
"""

import contextlib
import threading
from collections.abc import Sequence
from itertools import chain
from typing import NoReturn

import numpy as np

from kvrelay.shared.cache.groups import CacheLayout, PageKind
from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.cache.radix import Slabs
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.offload.copier import PageCopier
from kvrelay.shared.offload.transfer import ArenaOffsets
from kvrelay.shared.parallel.pipe import RankPipe, RankPipes
from kvrelay.shared.store_client.client import StoreClient


class ParallelCopier:
    """Owns rank 0's ends of the pipes for copies. Any thread may call it, and one save and one load run at a time.

    It returns all heads' checksums, so a page is sound only if every rank's heads are.
    """

    def __init__(self, own: PageCopier, layout: CacheLayout, followers: Sequence[RankPipes]) -> None:
        self._own, self._layout = own, layout
        meshes = [Mesh(rank, len(followers) + 1) for rank in range(1, len(followers) + 1)]
        self._saves = {pipes.saves: mesh for pipes, mesh in zip(followers, meshes, strict=True)}
        self._loads = {pipes.loads: mesh for pipes, mesh in zip(followers, meshes, strict=True)}
        self._saving, self._loading = threading.Lock(), threading.Lock()

    def save(
        self, kind: PageKind, pages: Sequence[Slabs], buffers: Sequence[memoryview], arena: ArenaOffsets
    ) -> list[list[int] | None]:
        with self._saving:
            pipes = [pipe for pipe, mesh in self._saves.items() if mesh.is_first_holder(kind.format.num_heads)]
            unmapped = self._announce(pipes, kind, pages, arena)
            by_rank = [self._own.save(kind, pages, buffers), *(pipe.receive()["checksums"] for pipe in pipes)]
            for pipe in unmapped:
                for buffer in buffers:
                    pipe.receive_into(buffer[_head_bytes(kind.format, self._saves[pipe])])
        return [None if None in checksums else list(chain(*checksums)) for checksums in zip(*by_rank, strict=True)]

    def load(
        self, kind: PageKind, pages: Sequence[Slabs], buffers: Sequence[memoryview], arena: ArenaOffsets
    ) -> list[list[int]]:
        with self._loading:
            for pipe in self._announce(list(self._loads), kind, pages, arena):
                for buffer in buffers:
                    pipe.send_bytes(buffer[_head_bytes(kind.format, self._loads[pipe])])
            by_rank = [self._own.load(kind, pages, buffers), *(pipe.receive()["checksums"] for pipe in self._loads)]
        return [_agreed(checksums, kind.format.num_heads) for checksums in zip(*by_rank, strict=True)]

    def _announce(
        self, pipes: list[RankPipe], kind: PageKind, pages: Sequence[Slabs], arena: ArenaOffsets
    ) -> list[RankPipe]:
        """Starts a copy, and returns the followers whose heads must pass through their pipe."""
        for pipe in pipes:
            pipe.send(kind=self._layout.kinds.index(kind), pages=pages, arena=arena)
        return [pipe for pipe in pipes if not pipe.receive()["mapped"]]


class CopyFollower:
    """Repeats rank 0's copies for a follower's own heads. Saves and loads each have a thread."""

    def __init__(self, copier: PageCopier, layout: CacheLayout, mesh: Mesh, store: StoreClient) -> None:
        self._copier, self._layout, self._mesh, self._store = copier, layout, mesh, store

    def follow_saves(self, pipe: RankPipe) -> NoReturn:
        while True:
            self._copy(pipe, saving=True)

    def follow_loads(self, pipe: RankPipe) -> NoReturn:
        while True:
            self._copy(pipe, saving=False)

    def _copy(self, pipe: RankPipe, *, saving: bool) -> None:
        request = pipe.receive()
        kind, pages = self._layout.kinds[request["kind"]], request["pages"]
        epoch, offsets = request["arena"]
        size = kind.format.page_bytes
        with contextlib.nullcontext() if epoch is None else self._store.arena(epoch) as arena:
            pipe.send(mapped=arena is not None)
            if arena is not None:
                buffers = [arena[offset : offset + size] for offset in offsets if offset is not None]
                passed = []
            else:
                buffers = [np.empty(size, np.uint8).data for _ in pages]  # Other ranks' heads are never touched.
                passed = [buffer[_head_bytes(kind.format, self._mesh)] for buffer in buffers]
            if saving:
                pipe.send(checksums=self._copier.save(kind, pages, buffers))
                for heads in passed:
                    pipe.send_bytes(heads)
            else:
                for heads in passed:
                    pipe.receive_into(heads)
                pipe.send(checksums=self._copier.load(kind, pages, buffers))
            buffers.clear()  # An arena that still has views cannot be unmapped.


def _agreed(by_rank: Sequence[list[int]], num_heads: int) -> list[int]:
    """Each head's checksum. If the ranks that hold a head disagree, it is changed so that the page fails."""
    checksums = list(chain(*by_rank))
    num_copies = len(checksums) // num_heads
    copies = [checksums[first : first + num_copies] for first in range(0, len(checksums), num_copies)]
    return [each[0] if len(set(each)) == 1 else each[0] + 1 for each in copies]


def _head_bytes(page_format: PageFormat, mesh: Mesh) -> slice:
    """Where a rank's heads lie in a stored page."""
    heads = mesh.heads(page_format.num_heads)
    return slice(page_format.head_offset(heads.start), page_format.head_offset(heads.stop))
