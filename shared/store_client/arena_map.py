"""What the store and its clients both need to know about the arena: how it is handed over, and how it is mapped."""

import contextlib
import ctypes
import mmap
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

HAS_MEMFD = sys.platform == "linux" and hasattr(os, "memfd_create")
# The store sends the epoch and the holder's id, together with the arena's file descriptor.
GREETING = struct.Struct("<QQ")

_MADV_POPULATE_WRITE = 23  # Linux has had this since 5.14.
_POPULATE_STEP = 64 << 20


def socket_address(advertised: str) -> str:
    return "\0" + advertised[1:] if advertised.startswith("@") else advertised


class ArenaMap:
    """Owns one process's mapping of the arena."""

    def __init__(self, fd: int, size: int) -> None:
        """Maps `size` bytes of the file, or of anonymous memory if `fd` is -1. The caller keeps `fd`."""
        self._map = mmap.mmap(fd, size)
        self.view = memoryview(self._map)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        with contextlib.suppress(AttributeError, OSError):  # Not every kernel has huge pages.
            self._map.madvise(mmap.MADV_HUGEPAGE)  # type: ignore[attr-defined, unused-ignore]

    def populate(self, start: int, end: int) -> int:
        """Faults the range in on all cores, and returns how far it got: a lack of memory is an error here, where
        touching the pages would be SIGBUS. Old kernels get nowhere."""
        madvise = ctypes.CDLL(None).madvise  # Unlike mmap's own method, this releases the GIL.
        madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

        def fails(offset: int) -> bool:
            return madvise(self.address + offset, min(_POPULATE_STEP, end - offset), _MADV_POPULATE_WRITE) != 0

        steps = range(start, end, _POPULATE_STEP)
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            return next((offset for offset, failed in zip(steps, pool.map(fails, steps), strict=True) if failed), end)

    def close(self) -> None:
        with contextlib.suppress(BufferError):  # Someone kept a view, and the mapping goes when that does.
            self.view.release()
            self._map.close()
