"""The arena's memory. No byte is handed out before the system has backed it, so nobody meets SIGBUS."""

import asyncio
import ctypes
import fcntl
import os
import secrets
import sys
import time

from kvrelay.services.cache_store.extents import FreeExtents
from kvrelay.shared.errors import StartupError
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.memory import host_memory
from kvrelay.shared.settings import format_size
from kvrelay.shared.store_client.arena_map import HAS_MEMFD, ArenaMap

log = Logger(__name__)

ALIGNMENT = 4096
_GROWTH_BYTES = 16 << 20
_MAX_DEFAULT_BYTES = 8 << 30
# The arena takes at most this share of the available memory, since workers need some too.
_MAX_SHARE = 0.8
_RESTART_WAIT_SECONDS = 5


def slot_bytes(page_bytes: int) -> int:
    return -(-page_bytes // ALIGNMENT) * ALIGNMENT


def _affordable_bytes() -> int:
    return int(host_memory().available_bytes * _MAX_SHARE) // ALIGNMENT * ALIGNMENT


def open_arena(wanted_bytes: int | None) -> "Arena":
    """An arena of a stated size is backed at once. The default one takes memory only as it fills."""
    if wanted_bytes is None:
        arena = Arena(min(host_memory().available_bytes // 8, _MAX_DEFAULT_BYTES))
        arena.grow(_GROWTH_BYTES)
    else:
        # After a restart, workers need a moment to let go of the arena before this one.
        deadline = time.monotonic() + _RESTART_WAIT_SECONDS
        while _affordable_bytes() < wanted_bytes < host_memory().total_bytes * _MAX_SHARE:
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        arena = Arena(min(wanted_bytes, host_memory().total_bytes))
        arena.grow(arena.capacity)
    if not arena.capacity:
        raise StartupError("there is no memory left for the arena")
    return arena


class Arena:
    """Owns the shared memory and its holes. It belongs to the event loop, though any thread may call `copy_out`.

    `capacity` shrinks if memory runs short, but never below what is backed already.
    """

    def __init__(self, capacity: int) -> None:
        self.epoch = secrets.randbits(64)
        self.capacity = max(1, capacity // ALIGNMENT) * ALIGNMENT
        self.fd = _create_memfd(self.capacity)
        self.holes = FreeExtents()
        self._map = ArenaMap(self.fd, self.capacity)
        self._backed = 0
        self._backing = asyncio.Lock()

    def view(self, offset: int, size: int) -> memoryview:
        return self._map.view[offset : offset + size]

    def copy_out(self, offset: int, target: memoryview) -> None:
        """Unlike assigning to a slice, this lets the event loop run meanwhile."""
        ctypes.memmove(ctypes.addressof(ctypes.c_char.from_buffer(target)), self._map.address + offset, len(target))

    def allocate(self, page_bytes: int) -> int | None:
        size = slot_bytes(page_bytes)
        if size > self.capacity:
            return None
        while (offset := self.holes.take(size)) is None and self._backed < self.capacity:
            self.grow(max(size, _GROWTH_BYTES))
        return offset

    def grow(self, num_bytes: int) -> None:
        end = min(self._backed + num_bytes, self.capacity)
        self._extend(self._back(self._backed, end), end)

    async def back_all(self) -> None:
        async with self._backing:
            end = self.capacity
            self._extend(await asyncio.to_thread(self._back, self._backed, end), end)

    def _back(self, start: int, end: int) -> int:
        """Returns how far the range could be backed. A cgroup answers excess with the OOM killer, so ask first."""
        end = min(end, start + _affordable_bytes())
        if self.fd < 0:
            return end
        reached = self._map.populate(start, end)
        # Older kernels cannot populate a mapping, but have fallocate, which is slower.
        while sys.platform == "linux" and reached < end:
            step = min(_GROWTH_BYTES, end - reached)
            try:
                os.posix_fallocate(self.fd, reached, step)
            except OSError:
                break
            reached += step
        return reached

    def _extend(self, reached: int, wanted: int) -> None:
        reached = min(reached, self.capacity)
        if reached > self._backed:
            self.holes.give(self._backed, reached - self._backed)
            self._backed = reached
        if self._backed < min(wanted, self.capacity):
            was, self.capacity = self.capacity, self._backed
            log.warning("memory is short, so the arena is smaller", was=format_size(was), now=format_size(self._backed))


def _create_memfd(size: int) -> int:
    """Returns -1 on a system without memfds."""
    if sys.platform != "linux" or not HAS_MEMFD:
        return -1
    fd = os.memfd_create("kvrelay-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return fd
