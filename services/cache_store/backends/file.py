"""One file a page, at DIR/ab/abcd….page.

The files are the truth: reads go straight to them, so they see other stores' pages. The index only orders evictions,
and is rebuilt from each file's envelope and modification time, at start and whenever the ledger disagrees with it.
"""

import contextlib
import errno
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from kvrelay.services.cache_store.backends.base import ENVELOPE, BackendStatus, Miss, Record, parent_in, seal, unseal
from kvrelay.services.cache_store.backends.ledger import Ledger
from kvrelay.services.cache_store.lru import ChainLru, Entry

_SHARD = re.compile(r"[0-9a-f]{2}")
_FILE = re.compile(r"([0-9a-f]{64})\.(page|[0-9a-f]{8}\.partial)")
_BLOCK_BYTES = 4096
_SCAN_PAUSE = 20  # times the last scan's length, so that scanning takes at most a twentieth of the time
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNREADABLE = (errno.EIO, errno.EACCES)  # the fault of one file, which should not trip the breaker at every read


def _on_disk(file_bytes: int) -> int:
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


class FileBackend:
    def __init__(self, url: str, capacity_bytes: int) -> None:
        path = unquote(url.removeprefix("file://").removeprefix("localhost"))
        if not path.startswith(("/", "~")):
            raise ValueError("expected an absolute path, as in file:///var/cache/kvrelay")
        self._folder = Path(path).expanduser()
        self._capacity = capacity_bytes
        self._ledger = Ledger(self._folder)
        self._index: ChainLru[Entry] = ChainLru()
        self._index_lock = threading.Lock()  # never held during I/O, so that reads do not wait for writes
        self._next_scan = 0.0
        self._evictions = 0
        with _unless_full_or_locked(), self._ledger.locked():
            self._scan()
            self._make_room(0, None)

    def status(self) -> BackendStatus:
        folder_id, used = self._ledger.glance()
        return BackendStatus(folder_id.hex(), len(self._index), max(0, used), self._capacity, self._evictions)

    def exists(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._touch(key) for key in keys]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[Record | Miss]:
        return [self._read(key, buffer) for key, buffer in zip(keys, buffers, strict=True)]

    def peek(self, key: bytes, num_bytes: int) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(self._path(key), "rb") as file:
            return file.read(ENVELOPE.size + num_bytes)[ENVELOPE.size :]
        return None

    def set(self, records: Sequence[Record]) -> int:
        count = 0
        with _unless_full_or_locked(), self._ledger.locked():
            self._scan_if_stale()
            while count < len(records) and self._store(records[count]):
                count += 1
        return count

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._ledger.locked():
            for key in keys:
                self._unlink(key)

    def clear(self) -> int:
        with self._ledger.locked():
            keys = [key for key, _ in self._list()]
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
        with self._index_lock:
            self._index.touch(key)
        return True

    def _read(self, key: bytes, buffer: memoryview) -> Record | Miss:
        try:
            with open(self._path(key), "rb") as file:
                found = unseal(file.read(ENVELOPE.size), os.fstat(file.fileno()).st_size, key, buffer)
                return found if isinstance(found, Record) and file.readinto(buffer) == len(buffer) else Miss.DAMAGED
        except FileNotFoundError:
            return Miss.ABSENT
        except OSError as error:
            if error.errno not in _UNREADABLE:
                raise
            return Miss.DAMAGED

    # What follows runs under the ledger's lock.

    def _store(self, record: Record) -> bool:
        size = _on_disk(ENVELOPE.size + len(record.data))
        if size > self._capacity:
            return False
        self._unlink(record.key)
        while self._make_room(size, record.parent):
            try:
                self._write(record, size)
            except OSError as error:
                if error.errno not in _DISK_FULL:
                    raise
                if self._evict(record.parent):  # the disk is a tighter cap than ours
                    continue
                return False
            with self._index_lock:
                self._index.add(Entry(record.key, record.parent, size))
            return True
        return False

    def _write(self, record: Record, size: int) -> None:
        """Not synced: a page that a power cut tears fails its reader's checks, like any other damage."""
        path = Path(self._path(record.key))
        partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
        self._ledger.record(self._ledger.used_bytes + size)
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(seal(record))
                file.write(record.data)
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            self._ledger.record(self._ledger.used_bytes - size)
            raise

    def _make_room(self, size: int, parent: bytes | None) -> bool:
        while self._ledger.used_bytes + size > self._capacity:
            if not self._evict(parent):
                if self._ledger.used_bytes == self._index.total_size:
                    return False
                self._scan()  # the rest is another store's
        return True

    def _evict(self, spared_key: bytes | None) -> bool:
        """Spares the new page's ancestors: a chain longer than the cap keeps its head."""
        with self._index_lock:
            if spared := self._index.get(spared_key):
                self._index.hold(spared)
            victim = self._index.evict()
            if spared:
                self._index.release(spared)
        if victim and self._unlink(victim.key):
            self._evictions += 1
        elif victim:
            self._scan_if_stale()
        return victim is not None

    def _unlink(self, key: bytes) -> bool:
        with self._index_lock:
            if entry := self._index.get(key):
                self._index.remove(entry)
        try:
            size = _on_disk(os.stat(path := self._path(key)).st_size)
            os.unlink(path)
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
        found = []
        for key, item in self._list():
            with contextlib.suppress(FileNotFoundError):
                stat = item.stat()
                if known := self._index.get(key):
                    parent = known.parent
                else:
                    parent = None
                    with contextlib.suppress(OSError), open(item.path, "rb", buffering=0) as file:
                        parent = parent_in(file.read(ENVELOPE.size))
                found.append((stat.st_mtime_ns, Entry(key, parent, _on_disk(stat.st_size))))
        index: ChainLru[Entry] = ChainLru()
        for _, entry in sorted(found, key=lambda pair: pair[0]):
            index.add(entry)
        self._index = index
        self._ledger.record(index.total_size)
        self._next_scan = time.monotonic() + _SCAN_PAUSE * (time.monotonic() - started)

    def _list(self) -> Iterator[tuple[bytes, os.DirEntry[str]]]:
        """Our pages, and nothing else that the folder may hold. Removes what a killed writer left half done."""
        for shard in self._folder.iterdir():
            if _SHARD.fullmatch(shard.name) and shard.is_dir():
                for item in list(os.scandir(shard)):
                    if (match := _FILE.fullmatch(item.name)) and item.name.startswith(shard.name):
                        if match[2] == "page":
                            yield bytes.fromhex(match[1]), item
                        else:
                            os.unlink(item.path)


@contextlib.contextmanager
def _unless_full_or_locked() -> Iterator[None]:
    """Being unable to write for now is no failure: reads go on."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL and not isinstance(error, TimeoutError):
            raise
