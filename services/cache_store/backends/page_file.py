"""One page's file, written or read in as few system calls as can be: each one hands the GIL over and back."""

import errno
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from kvrelay.services.cache_store.backends.base import ENVELOPE, Miss, Record, seal, unseal

_BLOCK_BYTES = 4096


def on_disk(file_bytes: int) -> int:
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def file_size(record: Record) -> int:
    return on_disk(ENVELOPE.size + len(record.data))


class PartialFile:
    """A page's file while it is being written, under a name that no reader looks for."""

    def __init__(self, record: Record, page_path: Path) -> None:
        self.record = record
        self.size = file_size(record)
        self.page_path = page_path
        self.path = page_path.with_suffix(f".{secrets.token_hex(4)}.partial")

    def fill(self) -> None:
        try:
            self._create()
        except FileNotFoundError:
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            self._create()

    def _create(self) -> None:
        file_bytes = ENVELOPE.size + len(self.record.data)
        fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if _transfer(os.writev, fd, [memoryview(seal(self.record)), self.record.data], file_bytes) < file_bytes:
                raise OSError(errno.EIO, "the file took only a part of the page")
        finally:
            os.close(fd)


def fill_files(partials: Sequence[PartialFile]) -> list[OSError | None]:
    """Stops at the first failure, which is then the result of those after it too."""
    for index, partial in enumerate(partials):
        try:
            partial.fill()
        except OSError as error:
            return [None] * index + [error] * (len(partials) - index)
    return [None] * len(partials)


def read_page(path: str, key: bytes, buffer: memoryview) -> Record | Miss:
    """Raises OSError. The buffer may be overwritten even if the file turns out not to be the page."""
    # The spare byte is filled only by a file that is too long.
    envelope, spare = memoryview(bytearray(ENVELOPE.size)), memoryview(bytearray(1))
    fd = os.open(path, os.O_RDONLY)
    try:
        stored_bytes = _transfer(os.readv, fd, [envelope, buffer, spare], ENVELOPE.size + len(buffer))
    finally:
        os.close(fd)
    return unseal(bytes(envelope), stored_bytes, key, buffer)


def _transfer(
    call: Callable[[int, list[memoryview]], int], fd: int, buffers: list[memoryview], wanted_bytes: int
) -> int:
    """Repeats `readv` or `writev` until `wanted_bytes` have moved or the file ends. Returns how many moved."""
    total = 0
    while total < wanted_bytes and (count := call(fd, buffers)):
        total += count
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        if buffers:
            buffers[0] = buffers[0][count:]
    return total
