"""Calls to the backend run on threads, behind a breaker: after one fails or stalls, the rest fail at once."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.base import Backend, BackendStatus, Miss
from kvrelay.services.cache_store.backends.sizes import stored_page_size
from kvrelay.services.cache_store.lookup_latency import LookupLatency
from kvrelay.services.cache_store.metrics import Counts
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.shared.store_client.patience import Patience

log = Logger(__name__)

T = TypeVar("T")

READ_STALL_SECONDS = 1.5
# A busy disk throttles writers, which should not stop reads.
WRITE_STALL_SECONDS = 10.0
# The most that a caller waits for the backend. By then a stalled call has tripped the breaker, so it waits only once.
BUDGET_SECONDS = READ_STALL_SECONDS + 0.2
# The most that one call to the backend reads, unless a single page is larger.
BATCH_BYTES = 16 << 20
BATCH_PAGES = 256
_PROBE_SECONDS = 1.0
# Several probes may be under way, since one can be stuck for long: a name look-up has no time-out.
_MAX_PROBES = 8
_THREADS = 16
_LOOKUP_KEYS = 1024


def batch_pages(page_bytes: int) -> int:
    """How many pages of one size a call to the backend may move."""
    return max(1, min(BATCH_PAGES, BATCH_BYTES // page_bytes))


def count_leading(values: Iterable[object]) -> int:
    """The number of true values before the first false one."""
    return sum(1 for _ in takewhile(bool, values))


class BackendUnavailable(Exception):
    """The call failed or the breaker is open. The message, if there is one, says why and is fit for a log."""


class Breaker:
    """Owns the backend's threads, and the verdict on its health. Only the event loop calls it."""

    def __init__(self, backend: Backend, url: BackendUrl, counts: Counts) -> None:
        self.backend = backend
        self.url = url
        # What the last probe found.
        self.status = BackendStatus()
        # This event is set while calls go through.
        self.closed = asyncio.Event()
        self._counts = counts
        self._pool = ThreadPoolExecutor(_THREADS, "backend")
        self._free_threads = asyncio.Semaphore(_THREADS)
        self._probe_pool = ThreadPoolExecutor(_MAX_PROBES, "backend-probe")
        self._probes: set[asyncio.Future[BackendStatus]] = set()
        self._stalled: set[asyncio.Future[Any]] = set()
        self._has_warned = False
        self._latency = LookupLatency()

    @property
    def available(self) -> bool:
        return self.closed.is_set()

    async def call(self, work: Callable[[], T], stall_seconds: float = READ_STALL_SECONDS) -> T:
        """Returns only when `work` has, however late, since it may be using a slot. Cancelling leaves it running."""
        if not self.available:
            raise BackendUnavailable
        # Calls wait here and not in the pool, so that a crowd of callers does not pass for a stalled backend.
        await self._free_threads.acquire()
        if not self.available:
            self._free_threads.release()
            raise BackendUnavailable
        future = self._start(self._pool, work, stall_seconds)
        future.add_done_callback(lambda _: self._free_threads.release())
        try:
            return await asyncio.shield(future)
        except Exception as error:
            raise BackendUnavailable(self.url.describe(error)) from None

    async def count_leading(self, keys: Sequence[bytes], patience: Patience | None = None) -> int:
        """The number of leading keys in the backend, or zero if it does not say in time."""
        return count_leading(await self._look_up(keys, patience, until=False))

    async def find_first(self, keys: Sequence[bytes], patience: Patience | None = None) -> int | None:
        """The index of the first key in the backend, or None if it finds none in time."""
        found = await self._look_up(keys, patience, until=True)
        return found.index(True) if any(found) else None

    async def page_size(self, key: bytes) -> int | Miss:
        """While the backend is unavailable, every page is absent."""
        try:
            return await self.call(partial(stored_page_size, self.backend, key))
        except BackendUnavailable:
            return Miss.ABSENT

    async def exists(self, keys: Sequence[bytes], *, until: bool | None = None) -> list[bool]:
        """The answers may end anywhere after the first that equals `until`."""
        found: list[bool] = []
        for start in range(0, len(keys), _LOOKUP_KEYS):
            with self._latency.timing():
                answers = await self.call(partial(self.backend.exists, keys[start : start + _LOOKUP_KEYS]))
            found += answers
            if until in answers:
                break
        return found

    async def probe(self) -> None:
        """Stops waiting for a probe that stalls, so that the next can overtake it."""
        if len(self._probes) < _MAX_PROBES:
            future = self._start(self._probe_pool, self.backend.status, READ_STALL_SECONDS)
            self._probes.add(future)
            future.add_done_callback(self._on_probed)
            await asyncio.wait([future], timeout=READ_STALL_SECONDS)

    async def keep_probing(self) -> None:
        while True:
            await self.probe()
            await asyncio.sleep(_PROBE_SECONDS)

    async def _look_up(self, keys: Sequence[bytes], patience: Patience | None, *, until: bool) -> list[bool]:
        """Like `exists`, but with no answers if the backend fails, or outlasts the budget or the caller's patience."""
        if not keys or not self.available:
            return []
        if patience is None:
            return await self._exists_within_budget(keys, until)
        if self._latency.expected_seconds() < patience.seconds:
            # It runs on after the caller has left, since its length tells later callers what to expect.
            lookup = spawn(self._exists_within_budget(keys, until), "look-up")
            await asyncio.wait([lookup], timeout=min(patience.seconds, BUDGET_SECONDS))
            if lookup.done() and lookup.result():  # It has no answers if the backend stalled.
                return lookup.result()
        elif self._latency.is_idle:  # Nothing else may find out that the backend has recovered.
            spawn(self._exists_within_budget(keys, until), "look-up")
        patience.run_out()
        return []

    async def _exists_within_budget(self, keys: Sequence[bytes], until: bool) -> list[bool]:
        try:
            return await asyncio.wait_for(self.exists(keys, until=until), BUDGET_SECONDS)
        except (TimeoutError, BackendUnavailable):
            return []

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
        # A stalled call that is not a probe may be holding slots, so the breaker stays open until it ends.
        if not self.available and self._stalled <= self._probes:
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
