"""The eviction order of the arena and of the disk: least recently used, but never a page before its descendants.

A page is useless without the pages before it. Chains arrive heads first and over several calls, so plain LRU would
drop heads first. Here an entry that reaches the old end while it has children, or is held, is *parked*: it leaves the
order, and returns to the old end once it is free to go. Each use parks an entry at most once, so every operation
takes amortized constant time.

A *demoted* entry has a copy elsewhere. It goes before all others, even its descendants, unless it is used again first.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

# One conversation's page has no more children than this: its next pages, a window's page and a snapshot.
_FEW_CHILDREN = 4


@dataclass(slots=True, eq=False)
class Entry:
    key: bytes
    # The key of the entry that must outlive this one. That entry need not be present.
    parent: bytes | None
    size: int
    holds: int = 0


E = TypeVar("E", bound=Entry)


class ChainLru(Generic[E]):
    """Entries by key, in eviction order. They form trees: chains may branch, and have leaves. Not thread-safe."""

    def __init__(self) -> None:
        self.total_size = 0
        self._entries: dict[bytes, E] = {}
        # The entries that are not parked, oldest first.
        self._order: OrderedDict[bytes, E] = OrderedDict()
        self._demoted: OrderedDict[bytes, E] = OrderedDict()
        # Children are counted by key, so that a parent may come after them.
        self._num_children: dict[bytes, int] = {}
        # For some entries, a distant ancestor's key, which spares `_closes_loop` the walk up to it.
        self._shortcuts: dict[bytes, bytes | None] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[E]:
        return iter(self._entries.values())

    def get(self, key: bytes | None) -> E | None:
        return self._entries.get(key) if key else None

    def touch(self, key: bytes | None) -> E | None:
        """Like `get`, and counts as a use."""
        if entry := self.get(key):
            self._order[entry.key] = entry
            self._order.move_to_end(entry.key)
            self._demoted.pop(entry.key, None)
        return entry

    def demote(self, entry: E) -> None:
        """Demotes the entry and its ancestors, up to a prefix that many branches share."""
        above = entry if self.get(entry.key) is entry else None
        while above and above.key not in self._demoted and self._num_children.get(above.key, 0) <= _FEW_CHILDREN:
            self._demoted[above.key] = above
            above = self.get(above.parent)

    def add(self, entry: E) -> None:
        """The key must be absent."""
        if self._closes_loop(entry):
            entry.parent = None
        self._entries[entry.key] = self._order[entry.key] = entry
        self.total_size += entry.size
        if entry.parent:
            self._num_children[entry.parent] = self._num_children.get(entry.parent, 0) + 1

    def remove(self, entry: E) -> None:
        del self._entries[entry.key]
        self._order.pop(entry.key, None)
        self._demoted.pop(entry.key, None)
        self.total_size -= entry.size
        self._shortcuts.pop(entry.key, None)
        if entry.key in self._num_children:
            self._shortcuts.clear()
        if entry.parent:
            self._num_children[entry.parent] -= 1
            if not self._num_children[entry.parent]:
                del self._num_children[entry.parent]
                self._unpark(entry.parent)

    def replace(self, old: E, new: E) -> None:
        """Puts `new` in the place of the entry that has its key, which counts as a use."""
        if new.parent != old.parent:
            self.remove(old)
            self.add(new)
            return
        self._entries[new.key] = new
        self.total_size += new.size - old.size
        self.touch(new.key)

    def hold(self, entry: E) -> None:
        """Spares the entry, and so its ancestors, until a matching `release`."""
        entry.holds += 1

    def release(self, entry: E) -> None:
        entry.holds -= 1
        self._unpark(entry.key)

    def evict(self) -> E | None:
        """Removes and returns the next entry to go, or None if all are spared."""
        while self._demoted:
            _, entry = self._demoted.popitem(last=False)
            if not entry.holds:
                self.remove(entry)
                return entry
        while self._order:
            _, entry = self._order.popitem(last=False)
            if self._may_go(entry):
                self.remove(entry)
                return entry
        return None

    def _may_go(self, entry: E) -> bool:
        return not entry.holds and entry.key not in self._num_children

    def _unpark(self, key: bytes) -> None:
        if (entry := self._entries.get(key)) and key not in self._order and self._may_go(entry):
            self._order[key] = entry
            self._order.move_to_end(key, last=False)

    def _closes_loop(self, entry: E) -> bool:
        """Only a faulty writer makes a page its own ancestor, but such pages could never be evicted."""
        ancestor = entry.parent
        if entry.key in self._num_children:
            path = []
            while above := self.get(ancestor):
                path.append(above.key)
                ancestor = self._shortcuts.get(above.key, above.parent)
            self._shortcuts.update(dict.fromkeys(path, ancestor))
        return ancestor == entry.key
