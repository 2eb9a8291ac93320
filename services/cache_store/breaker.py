"""Calls to the backend run on threads, behind a breaker: after one fails or stalls, the rest fail at once."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.base import Backend, BackendStatus
from kvrelay.services.cache_store.metrics import Counts
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

T = TypeVar("T")

READ_STALL_SECONDS = 1.5
WRITE_STALL_SECONDS = 10.0  # a busy disk throttles writers, which should not stop reads
_PROBE_SECONDS = 1.0
_MAX_PROBES = 8  # at once: one may be stuck for long, as a name look-up has no time-out
_THREADS = 16
_LOOKUP_KEYS = 1024
_BATCH_BYTES = 16 << 20
_BATCH_PAGES = 256


def batch_pages(page_bytes: int) -> int:
    """How many pages one call to the backend may move."""
    return max(1, min(_BATCH_PAGES, _BATCH_BYTES // page_bytes))


class BackendUnavailable(Exception):
    pass


class Breaker:
    def __init__(self, backend: Backend, url: BackendUrl, counts: Counts) -> None:
        self.backend = backend
        self.url = url
        self.status = BackendStatus()  # as of the last probe
        self.closed = asyncio.Event()  # set while calls go through
        self._counts = counts
        self._pool = ThreadPoolExecutor(_THREADS, "backend")
        self._probe_pool = ThreadPoolExecutor(_MAX_PROBES, "backend-probe")
        self._probes: set[asyncio.Future[BackendStatus]] = set()
        self._stalled: set[asyncio.Future[Any]] = set()
        self._has_warned = False

    @property
    def available(self) -> bool:
        return self.closed.is_set()

    async def call(self, work: Callable[[], T], stall_seconds: float = READ_STALL_SECONDS) -> T:
        """Returns only when `work` has, however late, since it may be using a slot. Cancelling leaves it running."""
        if not self.available:
            raise BackendUnavailable
        future = self._start(self._pool, work, stall_seconds)
        try:
            return await asyncio.shield(future)
        except Exception:
            raise BackendUnavailable from None

    async def exists(self, keys: Sequence[bytes], *, leading: bool) -> list[bool]:
        """With `leading`, the answer may end anywhere after the first miss."""
        found: list[bool] = []
        for start in range(0, len(keys), _LOOKUP_KEYS):
            found += await self.call(partial(self.backend.exists, keys[start : start + _LOOKUP_KEYS]))
            if leading and not all(found):
                break
        return found

    async def probe(self) -> None:
        """Stops waiting for a probe that stalls, so that the next can overtake it."""
        if len(self._probes) < _MAX_PROBES:
            self._probes.add(future := self._start(self._probe_pool, self.backend.status, READ_STALL_SECONDS))
            future.add_done_callback(self._on_probed)
            await asyncio.wait([future], timeout=READ_STALL_SECONDS)

    async def keep_probing(self) -> None:
        while True:
            await self.probe()
            await asyncio.sleep(_PROBE_SECONDS)

    def _start(self, pool: ThreadPoolExecutor, work: Callable[[], T], stall_seconds: float) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        future = loop.run_in_executor(pool, work)
        future.add_done_callback(partial(self._on_done, loop.call_later(stall_seconds, self._on_stall, future)))
        return future

    def _on_probed(self, future: asyncio.Future[BackendStatus]) -> None:
        self._probes.remove(future)
        if future.exception():
            return
        self.status = future.result()
        self._counts.backend_evictions = self.status.evictions
        if not self.available and self._stalled <= self._probes:  # other stalled calls may be holding slots
            log.info("backend is available", backend=self.url)
            self._has_warned = False
            self.closed.set()

    def _on_stall(self, future: asyncio.Future[Any]) -> None:
        self._stalled.add(future)
        self._trip("it does not answer")

    def _on_done(self, timer: asyncio.TimerHandle, future: asyncio.Future[Any]) -> None:
        timer.cancel()
        if (error := future.exception()) and future not in self._stalled:
            self._trip(self.url.describe(error))
        self._stalled.discard(future)

    def _trip(self, reason: str) -> None:
        self._counts.backend_failures += 1
        self.closed.clear()
        if not self._has_warned:
            self._has_warned = True
            log.warning("backend is unavailable; serving from the arena alone", backend=self.url, reason=reason)
