"""What a backend must do, and the envelope in which the built-in ones keep a page."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from kvrelay.shared.cache.keys import KEY_BYTES


@dataclass(frozen=True)
class Record:
    """A page on its way to or from a backend. `data` is valid only during the call that passes it."""

    key: bytes
    parent: bytes | None
    data: memoryview


class Miss(Enum):
    """Why `get` did not fill a buffer."""

    ABSENT = "absent"
    # The value is cut short, of another size, or not a page at all. The store finds out which before it deletes one.
    DAMAGED = "damaged"


@dataclass(frozen=True)
class BackendStatus:
    """`id` is equal for all who see the same pages. `capacity_bytes` is zero if there is no limit."""

    id: str = ""
    pages: int = 0
    used_bytes: int = 0
    capacity_bytes: int = 0
    evictions: int = 0


class Backend(Protocol):
    """Built as `Backend(url, capacity_bytes)`, which raises ValueError for a bad URL and must not need a network.

    Methods block, and run on several threads at once, though `set`, `delete` and `clear` never overlap. Any exception
    trips the store's breaker, so a miss or a lack of room is not one.

    `set` gets copies of the pages. A class with `takes_slots = True` promises to leave `Record.data` unchanged, and may
    get the arena's own memory instead.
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


# The fields are the magic, the version, the page's size, its key and its parent's key.
ENVELOPE = struct.Struct(f"<7sBQ{KEY_BYTES}s{KEY_BYTES}s")
_MAGIC = b"kvrelay"
_VERSION = 1
_NO_PARENT = bytes(KEY_BYTES)


def seal(record: Record) -> bytes:
    return ENVELOPE.pack(_MAGIC, _VERSION, len(record.data), record.key, record.parent or _NO_PARENT)


def unseal(envelope: bytes, stored_bytes: int, key: bytes, buffer: memoryview) -> Record | Miss:
    """Checks that a value of `stored_bytes` that starts with `envelope` is the page wanted for `buffer`."""
    if page_size_in(envelope, stored_bytes, key) != len(buffer):
        return Miss.DAMAGED
    return Record(key, parent_in(envelope), buffer)


def page_size_in(envelope: bytes, stored_bytes: int, key: bytes) -> int | Miss:
    """The size of the page in a value of `stored_bytes` that starts with `envelope`.

    A later release's value is absent as far as this release is concerned: it cannot be read, but is not damaged.
    """
    if envelope.startswith(_MAGIC) and envelope[len(_MAGIC) : len(_MAGIC) + 1] > bytes([_VERSION]):
        return Miss.ABSENT
    if len(envelope) != ENVELOPE.size:
        return Miss.DAMAGED
    magic, version, page_bytes, stored_key, _ = ENVELOPE.unpack(envelope)
    if (magic, version, stored_key) != (_MAGIC, _VERSION, key) or stored_bytes != ENVELOPE.size + page_bytes:
        return Miss.DAMAGED
    return page_bytes or Miss.DAMAGED


def parent_in(envelope: bytes) -> bytes | None:
    parent = envelope[ENVELOPE.size - KEY_BYTES : ENVELOPE.size]
    return parent if len(parent) == KEY_BYTES and parent != _NO_PARENT else None
