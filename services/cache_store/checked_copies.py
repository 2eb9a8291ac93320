"""Which of the backend's pages need not be written again when a worker offers them.

Only a reader can check a page's checksums, and it stops at the first page that is missing or damaged. So a damaged
copy could hide behind a gap, and shadow the sound page that a worker has just computed. Writing every offered page
would cure that, but workers offer long prefixes again and again. So a page is written unless its copy is known to be
good: this store wrote it or a reader took it, and nothing has cast doubt on it since.
"""

import itertools
from collections import OrderedDict
from typing import NamedTuple

_MAX_KEYS = 1 << 17


class _Check(NamedTuple):
    page_bytes: int
    # Later checks have higher numbers.
    number: int


class CheckedCopies:
    """Remembers the most recently used keys. Forgetting one costs only a write. It belongs to the event loop."""

    def __init__(self) -> None:
        self._checks: OrderedDict[bytes, _Check] = OrderedDict()
        self._numbers = itertools.count()

    def note_written(self, key: bytes, page_bytes: int) -> None:
        self._checks[key] = _Check(page_bytes, next(self._numbers))
        self._checks.move_to_end(key)
        if len(self._checks) > _MAX_KEYS:
            self._checks.popitem(last=False)

    def note_read(self, key: bytes, page_bytes: int) -> None:
        if key not in self._checks:
            self.note_written(key, page_bytes)

    def is_good(self, key: bytes, parent: bytes | None, page_bytes: int) -> bool:
        """A parent that had to be written again was a gap, behind which no reader has looked."""
        check = self._checks.get(key)
        if check is None or check.page_bytes != page_bytes:
            return False
        self._checks.move_to_end(key)
        parent_check = self._checks.get(parent) if parent else None
        return parent_check is None or parent_check.number < check.number

    def doubt(self, key: bytes) -> None:
        self._checks.pop(key, None)

    def doubt_all(self) -> None:
        self._checks.clear()
