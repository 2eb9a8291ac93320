"""A bounded memory of the pages that were once cached, which tells an evicted page from one that is new."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

REMEMBERED_PAGES = 1 << 19  # They take 16 MiB.


class _Generation:
    """A set of 64-bit hashes, with open addressing. Unlike a `set`, it never pauses its thread to grow."""

    def __init__(self, num_slots: int) -> None:
        self.size = 0
        self._slots = np.zeros(num_slots, np.int64).data  # Zero marks a free slot.

    def __contains__(self, key: bytes) -> bool:
        return bool(self._slots[self._place(_fingerprint(key))])

    def add(self, key: bytes) -> None:
        """The key must be absent, and a slot must stay free."""
        fingerprint = _fingerprint(key)
        self._slots[self._place(fingerprint)] = fingerprint
        self.size += 1

    def depth(self, keys: Sequence[bytes]) -> int:
        """It has a chain's key only with all keys before it, so a binary search finds the first that it lacks."""
        return bisect_left(keys, True, key=lambda key: key not in self)

    def _place(self, fingerprint: int) -> int:
        slots = self._slots
        place = fingerprint % len(slots)
        while slots[place] not in (0, fingerprint):
            place = (place + 1) % len(slots)
        return place


class KeyHistory:
    """Remembers a chain of keys until at least `capacity` other keys have been added. It belongs to one thread."""

    def __init__(self, capacity: int = REMEMBERED_PAGES) -> None:
        self._capacity = capacity
        self._newer, self._older = _Generation(2 * capacity), _Generation(2 * capacity)

    def add(self, keys: Sequence[bytes]) -> None:
        """Takes a chain from its head, and keeps up to half of `capacity` of it. Only new keys cost time."""
        if self._newer.size >= self._capacity:
            self._newer, self._older = _Generation(2 * self._capacity), self._newer
        for key in keys[self._newer.depth(keys) : self._capacity // 2]:
            self._newer.add(key)

    def depth(self, keys: Sequence[bytes]) -> int:
        """How many leading keys of a chain it remembers."""
        return max(self._newer.depth(keys), self._older.depth(keys))


def _fingerprint(key: bytes) -> int:
    """Python salts its hashes, so nobody can choose prompts whose keys crowd into one run of slots."""
    return hash(key) or 1
