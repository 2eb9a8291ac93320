"""Writing the arena's pages to the backend, heads first, without anyone waiting for it.

A queued page is not held, so it never blocks an eviction. The writer copies it out of its slot and then checks that it
is still published; a slot is reused only after that has changed, so a copy that passes is whole.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial

from kvrelay.services.cache_store.backends.base import Record
from kvrelay.services.cache_store.breaker import WRITE_STALL_SECONDS, BackendUnavailable, Breaker, batch_pages
from kvrelay.services.cache_store.memory_tier import MemoryTier, Page, State
from kvrelay.services.cache_store.metrics import Counts, Rate, Transfers

_TRUST_SECONDS = 1.0  # how long a page is taken to stay in the backend once seen there
_MAX_MARKED_KEYS = 1 << 16


class WriteBehind:
    def __init__(
        self, memory: MemoryTier, breaker: Breaker, max_bytes: int, counts: Counts, transfers: Transfers
    ) -> None:
        self.rate = Rate()
        self.lock = asyncio.Lock()  # held by whoever changes the backend
        self._memory = memory
        self._breaker = breaker
        self._max_bytes = max_bytes
        self._counts = counts
        self._transfers = transfers
        self._queue: OrderedDict[Page, None] = OrderedDict()  # pages stay in it while they are being written
        self._queued_bytes = 0
        self._has_work = asyncio.Event()
        self._staging = bytearray()
        self._dropped: set[bytes] = set()  # since the queue was last empty; their descendants would be useless
        self._suspects: set[bytes] = set()  # damaged keys and their descendants, whose stored copies get replaced

    def __len__(self) -> int:
        return len(self._queue)

    def offer(self, page: Page) -> None:
        if page.backed_at is not None or page in self._queue:
            return
        if page.follows in self._dropped or self._queued_bytes + page.size > self._max_bytes:
            self._drop(page)
            return
        self._dropped.discard(page.key)
        self._queue[page] = None
        self._queued_bytes += page.size
        self._has_work.set()

    def distrust(self, key: bytes) -> None:
        _mark(self._suspects, key)

    def forget(self) -> None:
        """The backend is being emptied: nothing is in it, and nothing from before should follow."""
        self._dequeue(list(self._queue))
        for page in self._memory.pages:
            page.backed_at = None

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            await self._breaker.closed.wait()
            async with self.lock:
                batch = _first_batch(self._queue)
                await self._write([page for page in batch if not self._is_lost(page)])
                for page in batch:
                    if page.backed_at is None:
                        self._drop(page)
                self._dequeue(batch)

    async def write_now(self, pages: Sequence[Page]) -> None:
        """Goes ahead of the queue. Each page's `backed_at` shows the progress."""
        async with self.lock:
            await self._write(pages)

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._queue and self._breaker.available and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _dequeue(self, pages: Sequence[Page]) -> None:
        for page in pages:
            del self._queue[page]
            self._queued_bytes -= page.size
        if not self._queue:
            self._has_work.clear()
            self._dropped.clear()

    def _is_lost(self, page: Page) -> bool:
        if lost := page.backed_at is None and (page.state is State.GONE or page.follows in self._dropped):
            _mark(self._dropped, page.key)
        return lost

    def _drop(self, page: Page) -> None:
        self._counts.dropped_writes += 1
        if self._queue:
            _mark(self._dropped, page.key)

    async def _write(self, pages: Sequence[Page]) -> None:
        """Looking the ancestors up as well keeps heads at least as recent as their tails in the backend's own LRU,
        and restores those that it has lost."""
        pages = self._with_ancestors(pages)
        with contextlib.suppress(BackendUnavailable):
            found = await self._breaker.exists([page.key for page in pages], leading=False)
            missing: OrderedDict[Page, None] = OrderedDict()
            for page, is_stored in zip(pages, found, strict=True):
                if is_suspect := page.backed_at is None and not self._suspects.isdisjoint((page.key, page.follows)):
                    self.distrust(page.key)
                page.backed_at = time.monotonic() if is_stored and not is_suspect else None
                if page.backed_at is None:
                    missing[page] = None
            while (batch := _first_batch(missing)) and await self._write_batch(batch):
                for page in batch:
                    del missing[page]

    def _with_ancestors(self, pages: Sequence[Page]) -> list[Page]:
        """Heads first, without the pages that were in the backend a moment ago."""
        ordered: list[Page] = []
        seen: set[Page] = set()
        for last in pages:
            chain: list[Page] = []
            page: Page | None = last
            while page and page not in seen and not is_backed(page, time.monotonic()):
                seen.add(page)
                chain.append(page)
                page = self._memory.pages.get(page.follows)
            ordered += reversed(chain)
        return ordered

    async def _write_batch(self, batch: list[Page]) -> bool:
        """Returns False if the backend had no room."""
        started = time.monotonic()
        written, has_room = await self._breaker.call(partial(self._copy_and_set, batch), WRITE_STALL_SECONDS)
        now = time.monotonic()
        for page in written:
            page.backed_at = now
        num_bytes = sum(page.size for page in written)
        self.rate.observe(num_bytes, now - started)
        self._transfers.observe("backend", "write", num_bytes, now - started)
        return has_room

    def _copy_and_set(self, batch: list[Page]) -> tuple[list[Page], bool]:
        """Runs on a thread."""
        if len(self._staging) < (needed := sum(page.size for page in batch)):
            self._staging = bytearray(needed)
        space = memoryview(self._staging)
        whole, records = [], []
        for page in batch:
            copy, space = space[: page.size], space[page.size :]
            self._memory.arena.copy_out(page.offset, copy)
            if page.state is State.PUBLISHED:
                whole.append(page)
                records.append(Record(page.key, page.follows, copy))
        count = self._breaker.backend.set(records) if records else 0
        return whole[:count], count == len(whole)


def is_backed(page: Page, now: float) -> bool:
    return page.backed_at is not None and page.backed_at > now - _TRUST_SECONDS


def _first_batch(pages: Iterable[Page]) -> list[Page]:
    batch: list[Page] = []
    largest = 0
    for page in pages:
        largest = max(largest, page.size)
        if len(batch) >= batch_pages(largest):
            break
        batch.append(page)
    return batch


def _mark(keys: set[bytes], key: bytes) -> None:
    if len(keys) >= _MAX_MARKED_KEYS:
        keys.clear()
    keys.add(key)
