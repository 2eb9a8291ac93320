"""A bounded log that readers follow at their own pace. The writer neither knows them nor waits for them."""

import secrets
import threading
from collections import deque
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Cursor(NamedTuple):
    """A reader's place. The default is that of a reader who has read nothing."""

    journal_id: int = 0  # Tells this journal from that of an earlier process.
    position: int = 0


class Excerpt(NamedTuple, Generic[T]):
    items: list[T]
    cursor: Cursor  # Where the next read begins.
    follows_gap: bool  # The reader's cursor was not among the items kept, so these begin at the oldest.


class Journal(Generic[T]):
    """Owns the latest items, up to a total weight. Any thread may call it."""

    def __init__(self, max_weight: int) -> None:
        self._id = 1 + secrets.randbits(63)
        self._max_weight = max_weight
        self._weight = 0
        self._items: deque[tuple[T, int]] = deque()
        self._num_appended = 0
        self._lock = threading.Lock()

    @property
    def end(self) -> Cursor:
        """The cursor of a reader who has read everything."""
        return Cursor(self._id, self._num_appended)

    def append(self, item: T, weight: int = 1) -> None:
        """The newest item is kept whatever it weighs."""
        with self._lock:
            while self._items and self._weight + weight > self._max_weight:
                self._weight -= self._items.popleft()[1]
            self._items.append((item, weight))
            self._weight += weight
            self._num_appended += 1

    def read(self, cursor: Cursor, max_weight: int) -> Excerpt[T]:
        """The items from `cursor` on, up to the one with which they reach `max_weight`."""
        with self._lock:
            oldest = self._num_appended - len(self._items)
            follows_gap = cursor.journal_id != self._id or not oldest <= cursor.position <= self._num_appended
            start = oldest if follows_gap else cursor.position
            newest_first = list(islice(reversed(self._items), self._num_appended - start))
        items: list[T] = []
        while newest_first and max_weight > 0:
            item, weight = newest_first.pop()
            items.append(item)
            max_weight -= weight
        return Excerpt(items, Cursor(self._id, start + len(items)), follows_gap)
