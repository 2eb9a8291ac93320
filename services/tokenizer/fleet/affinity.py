"""The front door's guess at what one worker, arena or backend has cached."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

_SNAPSHOT = b" snapshot"  # It follows a page's key in the entry for the snapshot at that page's end.


class PrefixIndex:
    """The keys of the pages last sent a worker's way. Like the worker's pool, it drops the oldest, tails first.

    A model with recurrent state resumes only at a snapshot. So the index also lists the snapshots that the worker is
    sure to take, and counts their room: those near a chain's end, and the one where it left an earlier chain.
    """

    def __init__(self, capacity_pages: int = 0, snapshot_pages: int = 0) -> None:
        self._capacity_pages, self._snapshot_pages = capacity_pages, snapshot_pages
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # In pages.
        self._num_pages = 0

    def __len__(self) -> int:
        return self._num_pages

    def match(self, keys: Sequence[bytes]) -> int:
        """How many leading pages of a chain the worker need not compute."""
        edge = self.chain_depth(keys)
        while self._snapshot_pages and edge and keys[edge - 1] + _SNAPSHOT not in self._sizes:
            edge -= 1
        return edge

    def chain_depth(self, keys: Sequence[bytes]) -> int:
        """How many leading pages of a chain the worker has, whether or not it can resume after them.

        Every request asks every index, so this is a binary search. Only `discard` can leave a gap in a chain, and a
        search that passes one is right too: the request that listed the later pages computes those in the gap.
        """
        if not keys or keys[0] not in self._sizes:
            return 0
        return bisect_left(keys, True, key=lambda key: key not in self._sizes)

    def add(self, keys: Sequence[bytes]) -> None:
        snapshots = {self.chain_depth(keys), len(keys) - 1, len(keys)} if self._snapshot_pages else ()
        for edge in range(len(keys), 0, -1):
            if edge in snapshots:
                self._touch(keys[edge - 1] + _SNAPSHOT, self._snapshot_pages)
            self._touch(keys[edge - 1], 1)
        self._trim()

    def resize(self, capacity_pages: int, snapshot_pages: int) -> None:
        self._capacity_pages, self._snapshot_pages = capacity_pages, snapshot_pages
        self._trim()

    def discard(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._num_pages -= self._sizes.pop(key, 0) + self._sizes.pop(key + _SNAPSHOT, 0)

    def clear(self) -> None:
        self._sizes.clear()
        self._num_pages = 0

    def _trim(self) -> None:
        while self._num_pages > self._capacity_pages:
            self._num_pages -= self._sizes.popitem(last=False)[1]

    def _touch(self, key: bytes, size: int) -> None:
        if key in self._sizes:
            self._sizes.move_to_end(key)
        else:
            self._sizes[key] = size
            self._num_pages += size
