"""What a backend must do, and the envelope in which the built-in ones keep a page."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from kvrelay.shared.cache.keys import KEY_BYTES


@dataclass(frozen=True)
class Record:
    key: bytes
    parent: bytes | None
    data: memoryview  # valid only during the call that passes it


class Miss(Enum):
    ABSENT = "absent"
    DAMAGED = "damaged"  # cut short, of another size, or not a page at all


@dataclass(frozen=True)
class BackendStatus:
    id: str = ""  # equal for all who see the same pages
    pages: int = 0
    used_bytes: int = 0
    capacity_bytes: int = 0  # zero without a limit
    evictions: int = 0


class Backend(Protocol):
    """Built as `Backend(url, capacity_bytes)`, which raises ValueError for a bad URL and must not need a network.

    Methods block, and run on several threads at once, though `set`, `delete` and `clear` never overlap. Any exception
    trips the store's breaker, so a miss or a lack of room is not one.
    """

    def status(self) -> BackendStatus:
        """Called every second, and doubles as the health check."""

    def exists(self, keys: Sequence[bytes]) -> list[bool]:
        """Counts as a use of the pages that it finds."""

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[Record | Miss]:
        """Fills each buffer with its page, which must be of exactly that size."""

    def peek(self, key: bytes, num_bytes: int) -> bytes | None:
        """The first bytes of a page."""

    def set(self, records: Sequence[Record]) -> int:
        """Stores or replaces each page atomically, in order. Returns how many leading ones there was room for."""

    def delete(self, keys: Sequence[bytes]) -> None: ...

    def clear(self) -> int:
        """Deletes every page, and nothing else. Returns how many."""


ENVELOPE = struct.Struct(f"<8sQ{KEY_BYTES}s{KEY_BYTES}s")  # magic and version, the page's size, key, parent
_MAGIC = b"kvrelay\x01"
_NO_PARENT = bytes(KEY_BYTES)


def seal(record: Record) -> bytes:
    return ENVELOPE.pack(_MAGIC, len(record.data), record.key, record.parent or _NO_PARENT)


def parent_in(envelope: bytes) -> bytes | None:
    parent = envelope[ENVELOPE.size - KEY_BYTES : ENVELOPE.size]
    return parent if len(parent) == KEY_BYTES and parent != _NO_PARENT else None


def unseal(envelope: bytes, stored_bytes: int, key: bytes, buffer: memoryview) -> Record | Miss:
    """Checks that a value of `stored_bytes` that starts with `envelope` is the page wanted for `buffer`."""
    record = Record(key, parent_in(envelope), buffer)
    return record if stored_bytes == ENVELOPE.size + len(buffer) and envelope == seal(record) else Miss.DAMAGED
