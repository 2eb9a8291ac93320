"""The arena's free space, as ranges that merge when they meet, so that all of it serves whichever page size comes."""

from bisect import bisect_left, insort


class FreeExtents:
    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []  # (size, offset), sorted; short, since a full arena has few holes
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int | None:
        """The offset of `size` bytes, cut from the smallest range that has them."""
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        found, offset = self._by_size[index]
        self._remove(offset, offset + found)
        if found > size:
            self._insert(offset + size, offset + found)
        return offset

    def give(self, offset: int, size: int) -> None:
        start, end = offset, offset + size
        if (before := self._start_of.get(start)) is not None:
            self._remove(before, start)
            start = before
        if (after := self._end_of.get(end)) is not None:
            self._remove(end, after)
            end = after
        self._insert(start, end)

    def _insert(self, start: int, end: int) -> None:
        insort(self._by_size, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int, end: int) -> None:
        del self._by_size[bisect_left(self._by_size, (end - start, start))], self._end_of[start], self._start_of[end]
