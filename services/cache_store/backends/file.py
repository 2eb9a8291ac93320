"""One file a page, at DIR/ab/abcd….page.

The files are the truth: reads go straight to them, so they see other stores' pages. The index only orders evictions,
and is rebuilt from each file's envelope and modification time, at start and whenever the ledger disagrees with it.
Being unable to write is no failure: the folder goes on serving the pages that it has.
"""

import contextlib
import errno
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from kvrelay.services.cache_store.backends.base import (
    ENVELOPE,
    BackendStatus,
    Miss,
    Record,
    page_size_in,
    parent_in,
    seal,
    unseal,
)
from kvrelay.services.cache_store.backends.ledger import Ledger
from kvrelay.services.cache_store.lru import ChainLru, Entry
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

_SHARD = re.compile(r"[0-9a-f]{2}")
_FILE = re.compile(r"([0-9a-f]{64})\.(page|[0-9a-f]{8}\.partial)")
_BLOCK_BYTES = 4096
# Scans pause for this many times the last scan's length, so that they take at most a twentieth of the time.
_SCAN_PAUSE = 20
_WARNING_SECONDS = 600.0
# On a full disk, a write may evict twice its size and this much more. If it still fails, eviction is not helping.
_FULL_DISK_MARGIN_BYTES = 64 << 10
_FULL_DISK_PAUSE_SECONDS = 60.0
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
# These are faults of one file, which should not trip the breaker at every read.
_UNREADABLE = (errno.EIO, errno.EACCES)


def _on_disk(file_bytes: int) -> int:
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


class FileBackend:
    """A `Backend` that owns a folder's eviction order. Any thread may read; changes take the ledger's lock."""

    def __init__(self, url: str, capacity_bytes: int) -> None:
        path = unquote(url.removeprefix("file://").removeprefix("localhost"))
        if not path.startswith(("/", "~")):
            raise ValueError("expected an absolute path, as in file:///var/cache/kvrelay")
        self._folder = Path(path).expanduser()
        self._capacity = capacity_bytes
        self._ledger = Ledger(self._folder)
        self._index: ChainLru[Entry] = ChainLru()
        # This lock is never held during I/O, so that reads do not wait for writes.
        self._index_lock = threading.Lock()
        self._next_scan = 0.0
        self._evictions = 0
        self._evict_for_disk_after = 0.0
        self._warned_at: dict[str, float] = {}
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
        with self._unless_unwritable(), self._ledger.locked():
            self._scan()
            self._make_room(0, spared_keys=())
            return
        with contextlib.suppress(FileNotFoundError):
            self._index = self._read_index(remove_partials=False)

    def status(self) -> BackendStatus:
        folder_id, used_bytes = self._ledger.glance()
        return BackendStatus(
            id=folder_id.hex(),
            pages=len(self._index),
            used_bytes=used_bytes if used_bytes >= 0 else self._index.total_size,
            capacity_bytes=self._capacity,
            evictions=self._evictions,
        )

    def exists(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._touch(key) for key in keys]

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [os.path.exists(self._path(key)) for key in keys]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[Record | Miss]:
        return [self._read(key, buffer) for key, buffer in zip(keys, buffers, strict=True)]

    def peek(self, key: bytes, num_bytes: int) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(self._path(key), "rb") as file:
            return file.read(ENVELOPE.size + num_bytes)[ENVELOPE.size :]
        return None

    def stored_page_size(self, key: bytes) -> int | Miss:
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                return page_size_in(file.read(ENVELOPE.size), os.fstat(file.fileno()).st_size, key)
        except OSError as error:
            return _miss_for(error)

    def set(self, records: Sequence[Record]) -> int:
        count = 0
        with self._unless_unwritable(), self._ledger.locked():
            self._scan_if_stale()
            while count < len(records) and self._store(records[count]):
                count += 1
        return count

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._unless_unwritable(), self._ledger.locked():
            for key in keys:
                self._unlink(key)

    def clear(self) -> int:
        with self._ledger.locked():
            keys = [key for key, _ in self._list(remove_partials=True)]
            for key in keys:
                self._unlink(key)
            self._scan()
        return len(keys)

    def _path(self, key: bytes) -> str:
        return f"{self._folder}/{key[:1].hex()}/{key.hex()}.page"

    def _touch(self, key: bytes) -> bool:
        try:
            os.utime(self._path(key))
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno not in _READ_ONLY + _DISK_FULL:
                raise
            if not os.path.exists(self._path(key)):
                return False
        with self._index_lock:
            self._index.touch(key)
        return True

    def _read(self, key: bytes, buffer: memoryview) -> Record | Miss:
        try:
            with open(self._path(key), "rb") as file:
                found = unseal(file.read(ENVELOPE.size), os.fstat(file.fileno()).st_size, key, buffer)
                return found if isinstance(found, Record) and file.readinto(buffer) == len(buffer) else Miss.DAMAGED
        except OSError as error:
            return _miss_for(error)

    def _size_on_disk(self, key: bytes) -> int:
        try:
            return _on_disk(os.stat(self._path(key)).st_size)
        except FileNotFoundError:
            return 0

    @contextlib.contextmanager
    def _unless_unwritable(self) -> Iterator[None]:
        """Ends the block with a warning if the disk is full or read-only, or another store is frozen with the lock."""
        try:
            yield
        except OSError as error:
            if error.errno not in _DISK_FULL + _READ_ONLY and not isinstance(error, TimeoutError):
                raise
            self._warn("the backend's folder takes no writes; still reading from it", error)

    def _warn(self, event: str, error: OSError) -> None:
        if time.monotonic() > self._warned_at.get(event, -math.inf) + _WARNING_SECONDS:
            self._warned_at[event] = time.monotonic()
            log.warning(event, folder=self._folder, reason=error.strerror or error)

    # The methods below change the folder, and run under the ledger's lock.

    def _store(self, record: Record) -> bool:
        """Returns False if the cap leaves no room, and raises if the disk does not."""
        size = _on_disk(ENVELOPE.size + len(record.data))
        # Sparing the new page's ancestors makes a chain that is longer than the cap keep its head.
        spared_keys = (record.key, record.parent)
        if size > self._capacity or not self._make_room(size - self._size_on_disk(record.key), spared_keys):
            return False
        evicted_bytes = 0
        while True:
            try:
                self._write(record, size)
                return True
            except OSError as error:
                if error.errno not in _DISK_FULL or time.monotonic() < self._evict_for_disk_after:
                    raise
                if evicted_bytes >= 2 * size + _FULL_DISK_MARGIN_BYTES:
                    # Something else takes the room as it is freed, and going on would empty the cache for nothing.
                    self._evict_for_disk_after = time.monotonic() + _FULL_DISK_PAUSE_SECONDS
                    raise
                if not (victim := self._evict(spared_keys)):
                    raise
                evicted_bytes += victim.size
                self._warn("the backend's disk is full, so it keeps less than --backend-bytes", error)

    def _write(self, record: Record, size: int) -> None:
        """The file is not synced: a page that a power cut tears fails its reader's checks, like any other damage."""
        path = Path(self._path(record.key))
        partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
        replaced_size = self._size_on_disk(record.key)
        self._ledger.record(self._ledger.used_bytes + size)
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(seal(record))
                file.write(record.data)
            partial.replace(path)
        except OSError:
            self._ledger.record(self._ledger.used_bytes - size)
            partial.unlink(missing_ok=True)
            raise
        if replaced_size:
            self._ledger.record(self._ledger.used_bytes - replaced_size)
        entry = Entry(record.key, record.parent, size)
        with self._index_lock:
            if replaced := self._index.get(record.key):
                self._index.replace(replaced, entry)
            else:
                self._index.add(entry)

    def _make_room(self, size: int, spared_keys: Sequence[bytes | None]) -> bool:
        while self._ledger.used_bytes + size > self._capacity:
            if not self._evict(spared_keys):
                if self._ledger.used_bytes == self._index.total_size:
                    return False
                self._scan()  # Another store has written pages that the index lacks.
        return True

    def _evict(self, spared_keys: Sequence[bytes | None]) -> Entry | None:
        with self._index_lock:
            spared = [entry for key in spared_keys if (entry := self._index.get(key))]
            for entry in spared:
                self._index.hold(entry)
            victim = self._index.evict()
            for entry in spared:
                self._index.release(entry)
        if victim and self._unlink(victim.key):
            self._evictions += 1
        elif victim:
            self._scan_if_stale()
        return victim

    def _unlink(self, key: bytes) -> bool:
        with self._index_lock:
            if entry := self._index.get(key):
                self._index.remove(entry)
        size = self._size_on_disk(key)
        try:
            os.unlink(self._path(key))
        except FileNotFoundError:
            return False
        self._ledger.record(self._ledger.used_bytes - size)
        return True

    def _scan_if_stale(self) -> None:
        used = self._ledger.used_bytes
        if used < 0 or (used != self._index.total_size and time.monotonic() >= self._next_scan):
            self._scan()

    def _scan(self) -> None:
        started = time.monotonic()
        self._index = self._read_index(remove_partials=True)
        self._ledger.record(self._index.total_size)
        self._next_scan = time.monotonic() + _SCAN_PAUSE * (time.monotonic() - started)

    def _read_index(self, *, remove_partials: bool) -> ChainLru[Entry]:
        found = []
        for key, item in self._list(remove_partials=remove_partials):
            with contextlib.suppress(FileNotFoundError):
                stat = item.stat()
                known = self._index.get(key)
                parent = known.parent if known else _read_parent(item.path)
                found.append((stat.st_mtime_ns, Entry(key, parent, _on_disk(stat.st_size))))
        index: ChainLru[Entry] = ChainLru()
        for _, entry in sorted(found, key=lambda pair: pair[0]):
            index.add(entry)
        return index

    def _list(self, *, remove_partials: bool) -> Iterator[tuple[bytes, os.DirEntry[str]]]:
        """Our pages, and nothing else that the folder may hold. Under the lock, a partial file is a dead writer's."""
        for shard in self._folder.iterdir():
            if not (_SHARD.fullmatch(shard.name) and shard.is_dir()):
                continue
            for item in list(os.scandir(shard)):
                match = _FILE.fullmatch(item.name)
                if not match or not item.name.startswith(shard.name):
                    continue
                if match[2] == "page":
                    yield bytes.fromhex(match[1]), item
                elif remove_partials:
                    os.unlink(item.path)


def _read_parent(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return parent_in(file.read(ENVELOPE.size))
    except OSError:
        return None


def _miss_for(error: OSError) -> Miss:
    """What a failed read says about its page. An error that concerns the whole disk is raised again."""
    if isinstance(error, FileNotFoundError):
        return Miss.ABSENT
    if error.errno in _UNREADABLE:
        return Miss.DAMAGED
    raise error
