"""The arena's free space, as ranges that merge when they meet, so that all of it serves whichever page size comes."""

from bisect import bisect_left, insort


class FreeExtents:
    """A best-fit allocator of byte ranges. A free range is called a hole."""

    def __init__(self) -> None:
        self.total_size = 0
        # Sorted pairs of size and offset. The list stays short, since a full arena has few holes.
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int | None:
        """The offset of `size` bytes, cut from the start of the smallest hole that has them."""
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        hole_size, offset = self._by_size[index]
        self._remove(offset, offset + hole_size)
        if hole_size > size:
            self._insert(offset + size, offset + hole_size)
        return offset

    def take_hole(self, offset: int) -> int:
        """Takes the whole hole that starts at `offset`, and returns its size."""
        end = self._end_of[offset]
        self._remove(offset, end)
        return end - offset

    def give(self, offset: int, size: int) -> None:
        start, end = offset, offset + size
        if (before := self._start_of.get(start)) is not None:
            self._remove(before, start)
            start = before
        if (after := self._end_of.get(end)) is not None:
            self._remove(end, after)
            end = after
        self._insert(start, end)

    def hole_size(self, offset: int) -> int:
        """The size of the hole that starts at `offset`, or zero if none does."""
        return self._end_of.get(offset, offset) - offset

    def largest_holes(self, count: int) -> list[int]:
        """Their offsets, the largest hole's first."""
        return [offset for _, offset in reversed(self._by_size[-count:])]

    def _insert(self, start: int, end: int) -> None:
        insort(self._by_size, (end - start, start))
        self._end_of[start] = end
        self._start_of[end] = start
        self.total_size += end - start

    def _remove(self, start: int, end: int) -> None:
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        del self._end_of[start]
        del self._start_of[end]
        self.total_size -= end - start
