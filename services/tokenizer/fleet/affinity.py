"""The front door's guess at what one worker has cached."""

from collections import OrderedDict
from collections.abc import Sequence


class PrefixIndex:
    """The keys of the pages last sent a worker's way. Like the worker's pool, it drops the oldest, tails first."""

    def __init__(self, capacity_pages: int = 0) -> None:
        self._capacity_pages = capacity_pages
        self._keys: OrderedDict[bytes, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._keys)

    def match(self, keys: Sequence[bytes]) -> int:
        """How many leading keys of a chain are here."""
        return next((count for count, key in enumerate(keys) if key not in self._keys), len(keys))

    def add(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity_pages:
            self._keys.popitem(last=False)

    def discard(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._keys.pop(key, None)

    def clear(self) -> None:
        self._keys.clear()
