"""Writing the arena's pages to the backend, heads first, without anyone waiting for it.

A queued page is not held, so it never blocks an eviction. The writer copies it out of its slot and then checks that it
is still published and has not moved. A slot is reused only after one of those has changed, so a copy that passes is
whole.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from functools import partial

from kvrelay.services.cache_store.backends.base import Record
from kvrelay.services.cache_store.breaker import (
    BATCH_BYTES,
    BATCH_PAGES,
    WRITE_STALL_SECONDS,
    BackendUnavailable,
    Breaker,
)
from kvrelay.services.cache_store.checked_copies import CheckedCopies
from kvrelay.services.cache_store.memory_tier import MemoryTier, Page, PageState
from kvrelay.services.cache_store.metrics import Counts, Rate, Transfers
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

_REMEMBERED_DAMAGE = 4096
# A page that was seen in the backend is taken to stay there for this long.
_TRUST_SECONDS = 1.0
_MAX_DROPPED_KEYS = 1 << 16


class WriteBehind:
    """Owns the queue, and makes all changes to the backend's pages. It runs on the event loop, but for the copying."""

    def __init__(
        self, memory: MemoryTier, breaker: Breaker, max_bytes: int, counts: Counts, transfers: Transfers
    ) -> None:
        self.rate = Rate()
        self.checked = CheckedCopies()
        # Whoever changes the backend holds this lock.
        self.lock = asyncio.Lock()
        self._memory = memory
        self._breaker = breaker
        self._max_bytes = max_bytes
        self._counts = counts
        # The last pages that were dropped as damaged, for readers that ask why they did not get one.
        self.damaged_keys: deque[bytes] = deque(maxlen=_REMEMBERED_DAMAGE)
        self._transfers = transfers
        # Pages stay in the queue while they are being written.
        self._queue: OrderedDict[Page, None] = OrderedDict()
        self._queued_bytes = 0
        self._has_work = asyncio.Event()
        self._staging = bytearray()
        # The keys that were dropped since the queue was last empty. Their descendants would be useless.
        self._dropped: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._queue)

    def offer(self, page: Page) -> None:
        if page.in_backend_at is not None or page in self._queue:
            return
        if page.follows in self._dropped or self._queued_bytes + page.size > self._max_bytes:
            self._drop(page)
            return
        self._dropped.discard(page.key)
        self._queue[page] = None
        self._queued_bytes += page.size
        self._has_work.set()

    def forget(self) -> None:
        """The backend is being emptied: nothing is in it, and nothing from before should follow."""
        self._dequeue(list(self._queue))
        self.checked.doubt_all()
        for page in self._memory.pages:
            page.in_backend_at = None

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            await self._breaker.closed.wait()
            async with self.lock:
                batch = _first_batch(self._queue)
                await self._write(self._without_lost_pages(batch))
                for page in batch:
                    if page.in_backend_at is None:
                        self._drop(page)
                self._dequeue(batch)

    async def write_now(self, pages: Sequence[Page], deadline: float) -> None:
        """Goes ahead of the queue, unless its turn comes too late. Each page's `in_backend_at` shows the progress."""
        async with self.lock:
            if time.monotonic() < deadline:
                await self._write(pages)

    async def delete_damaged(self, keys: Sequence[bytes], following: Sequence[bytes]) -> None:
        log.warning("dropped damaged pages", pages=len(keys), first_key=keys[0].hex())
        self._counts.damaged += len(keys)
        self.damaged_keys.extend(keys)
        # Whatever hurt these pages may have hurt any other.
        self.checked.doubt_all()
        doomed = [*keys, *following]
        async with self.lock:
            with contextlib.suppress(BackendUnavailable):
                for start in range(0, len(doomed), BATCH_PAGES):
                    delete = partial(self._breaker.backend.delete, doomed[start : start + BATCH_PAGES])
                    await self._breaker.call(delete, WRITE_STALL_SECONDS)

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

    def _without_lost_pages(self, pages: Sequence[Page]) -> list[Page]:
        """Leaves out the pages that left the arena before they were written, and their descendants."""
        kept = []
        for page in pages:
            if page.in_backend_at is None and (page.state is PageState.GONE or page.follows in self._dropped):
                self._mark_dropped(page)
            else:
                kept.append(page)
        return kept

    def _drop(self, page: Page) -> None:
        self._counts.dropped_writes += 1
        if self._queue:
            self._mark_dropped(page)

    def _mark_dropped(self, page: Page) -> None:
        if self._memory.pages.get(page.key) not in (page, None):
            return  # Another page has taken over the key, so its descendants are still of use.
        if len(self._dropped) >= _MAX_DROPPED_KEYS:
            self._dropped.clear()
        self._dropped.add(page.key)

    async def _write(self, pages: Sequence[Page]) -> None:
        """Looking the ancestors up as well keeps heads at least as recent as their tails in the backend's own LRU,
        and restores those that it has lost."""
        pages = self._with_ancestors(pages)
        with contextlib.suppress(BackendUnavailable):
            found = await self._breaker.exists([page.key for page in pages])
            unwritten: OrderedDict[bytes, Page] = OrderedDict()
            for page, has_copy in zip(pages, found, strict=True):
                if has_copy and not self._should_replace_copy(page, is_after_gap=page.follows in unwritten):
                    page.in_backend_at = time.monotonic()
                else:
                    page.in_backend_at = None
                    unwritten[page.key] = page
            while (batch := _first_batch(unwritten.values())) and await self._write_batch(batch):
                for page in batch:
                    del unwritten[page.key]

    def _should_replace_copy(self, page: Page, *, is_after_gap: bool) -> bool:
        """Whether a page that a worker has just written is better than the backend's copy of it."""
        if page.in_backend_at is not None or page.is_unchecked:
            return False
        return is_after_gap or not self.checked.is_good(page.key, page.follows, page.size)

    def _with_ancestors(self, pages: Sequence[Page]) -> list[Page]:
        """Heads first, without the pages that were in the backend a moment ago."""
        ordered: list[Page] = []
        seen: set[Page] = set()
        for last in pages:
            chain: list[Page] = []
            page: Page | None = last
            while page and not page.unchecked_from and page not in seen and not is_in_backend(page, time.monotonic()):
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
            page.in_backend_at = now
            if not page.is_unchecked:
                self.checked.note_written(page.key, page.size)
        num_bytes = sum(page.size for page in written)
        self.rate.observe(num_bytes, now - started)
        self._transfers.observe("backend", "write", num_bytes, now - started)
        return has_room

    def _copy_and_set(self, batch: list[Page]) -> tuple[list[Page], bool]:
        """Runs on a thread. Returns the pages that it wrote, and whether the backend had room for all that it got."""
        needed = sum(page.size for page in batch)
        if len(self._staging) < needed:
            self._staging = bytearray(needed)
        space = memoryview(self._staging)
        whole, records = [], []
        for page in batch:
            copy, space = space[: page.size], space[page.size :]
            if self._copy_out(page, copy):
                whole.append(page)
                records.append(Record(page.key, page.follows, copy))
        count = self._breaker.backend.set(records) if records else 0
        return whole[:count], count == len(whole)

    def _copy_out(self, page: Page, copy: memoryview) -> bool:
        """Runs on a thread. Returns False if the page has left the arena."""
        while True:
            num_moves = page.num_moves
            self._memory.arena.copy_out(page.offset, copy)
            if page.state is not PageState.PUBLISHED:
                return False
            if page.num_moves == num_moves:
                return True


def is_in_backend(page: Page, now: float) -> bool:
    return page.in_backend_at is not None and page.in_backend_at > now - _TRUST_SECONDS


def _first_batch(pages: Iterable[Page]) -> list[Page]:
    """As many leading pages as one call to the backend may move, and at least one if there are any."""
    batch: list[Page] = []
    num_bytes = 0
    for page in pages:
        num_bytes += page.size
        if batch and (num_bytes > BATCH_BYTES or len(batch) == BATCH_PAGES):
            break
        batch.append(page)
    return batch
