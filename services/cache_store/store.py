"""The store's two tiers as one. All of it runs on the event loop; only the backend's own calls run on threads."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from prometheus_client import CollectorRegistry

from kvrelay.services.cache_store.arena import Arena
from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.base import Backend, Miss, Record
from kvrelay.services.cache_store.breaker import (
    READ_STALL_SECONDS,
    WRITE_STALL_SECONDS,
    BackendUnavailable,
    Breaker,
    batch_pages,
)
from kvrelay.services.cache_store.leases import Holders
from kvrelay.services.cache_store.memory_tier import MemoryTier, Page, State
from kvrelay.services.cache_store.metrics import Counts, Rate, Transfers
from kvrelay.services.cache_store.write_behind import WriteBehind, is_backed
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.metrics import HitRatio

log = Logger(__name__)

# The most that a caller waits for the backend. By then a stalled call has tripped the breaker, so it waits only once.
BUDGET_SECONDS = READ_STALL_SECONDS + 0.2
_PARALLEL_LOADS = 4
_FLUSH_DRAIN_SECONDS = 5.0
_CLEAR_STALL_SECONDS = 600.0

Name = tuple[bytes, bytes | None]  # a key, and the key before it


def leading(values: Iterable[object]) -> int:
    return sum(1 for _ in takewhile(bool, values))


class Store:
    def __init__(
        self, arena: Arena, backend: Backend, url: BackendUrl, queue_bytes: int, registry: CollectorRegistry
    ) -> None:
        self.counts = Counts()
        registry.register(self.counts)
        self.transfers = Transfers(registry)
        self.hit_ratio = HitRatio(registry)
        self.memory = MemoryTier(arena, self.counts)
        self.holders = Holders(self.memory)
        self.breaker = Breaker(backend, url, self.counts)
        self.write_behind = WriteBehind(self.memory, self.breaker, queue_bytes, self.counts, self.transfers)
        self.read_rate = Rate()
        self.pulling_pages = 0
        self._load_turns = asyncio.Semaphore(_PARALLEL_LOADS)
        self._tasks: set[asyncio.Task[None]] = set()

    async def exists(self, keys: Sequence[bytes]) -> int:
        """The number of leading keys in either tier."""
        missing = [index for index, key in enumerate(keys) if not self.memory.pages.touch(key)]
        num_stored = await self._count_in_backend([keys[index] for index in missing])
        count = missing[num_stored] if num_stored < len(missing) else len(keys)
        self.counts.memory_hits += count - num_stored
        self.counts.backend_hits += num_stored
        self.counts.misses += len(keys) - count
        self.hit_ratio.observe(count, len(keys))
        return count

    async def read(self, keys: Sequence[bytes], page_bytes: int) -> tuple[list[Page], list[bool]]:
        """The leading pages, which the caller must release, and whether each came from the backend."""
        held = {key: self.memory.hold(key, page_bytes) for key in dict.fromkeys(keys)}
        missing = [key for key, page in held.items() if not page]

        def keep(key: bytes) -> None:
            if key in held:  # it is emptied when the caller stops waiting
                held[key] = self.memory.hold(key, page_bytes)

        try:
            if missing and self.breaker.available:
                await self._within_budget(self._load(missing, page_bytes, keep))
            pages = [page for key in takewhile(held.get, keys) if (page := held[key])]
            for page in pages:
                self.memory.pages.hold(page)
        finally:
            for page in filter(None, held.values()):
                self.memory.release(page)
            held.clear()
        loaded = set(missing)
        return pages, [page.key in loaded for page in pages]

    def reserve(self, names: Sequence[Name], page_bytes: int, max_slots: int) -> list[Page]:
        """A held page for each leading name: the stored one, or else a slot to write. Never asks the backend."""
        stored = [self.memory.hold(key, page_bytes) for key, _ in names]  # first, so that none of them is evicted
        pages = []
        for (key, parent), page in zip(names, stored, strict=True):
            if not page and max_slots > 0:
                page, max_slots = self.memory.reserve(key, parent, page_bytes), max_slots - 1
            if not page:
                break
            pages.append(page)
        for page in filter(None, stored[len(pages) :]):
            self.memory.release(page)
        return pages

    def commit(self, pages: Sequence[Page]) -> int:
        """Publishes reserved pages. Returns how many leading ones can be read now."""
        published = [self.memory.publish(page) for page in pages]
        for page in filter(None, published):
            self.write_behind.offer(page)
        return leading(published)

    async def persist(self, keys: Sequence[bytes]) -> int:
        """The number of leading keys that are in the backend once the budget is spent, or all is written."""
        started = time.monotonic()
        pages = [self.memory.pages.get(key) for key in keys]
        if not self.breaker.available:
            return 0
        if num_evicted := leading(page is None for page in pages):  # perhaps after they were written
            return await self._count_in_backend(keys[:num_evicted])
        present = [page for page in pages[: leading(pages)] if page]
        await self._within_budget(self.write_behind.write_now(present))
        return leading(is_backed(page, started) for page in present)

    async def drop(self, key: bytes, header: bytes, following: Sequence[bytes]) -> bool:
        deadline = time.monotonic() + BUDGET_SECONDS
        start = None
        if page := self.memory.pages.get(key):
            start = bytes(self.memory.view(page)[: len(header)])
        else:
            with contextlib.suppress(TimeoutError, BackendUnavailable):
                async with asyncio.timeout(BUDGET_SECONDS):
                    start = await self.breaker.call(partial(self.breaker.backend.peek, key, len(header)))
        if start != header:
            return False
        for page in filter(None, map(self.memory.pages.get, (key, *following))):
            self.memory.remove(page)
        await asyncio.wait([self._discard_damaged([key], following)], timeout=max(0, deadline - time.monotonic()))
        return True

    async def pin(self, keys: Sequence[bytes], page_bytes: int, seconds: float) -> int:
        if not seconds:
            for page in filter(None, map(self.memory.pages.get, keys)):
                self.memory.unpin(page)
            return 0
        fitting = keys[: self.memory.arena.capacity // 2 // page_bytes] if page_bytes else []
        if missing := [key for key in fitting if not self.memory.pages.touch(key)]:
            await self._within_budget(self._load(missing, page_bytes, lambda _: None))
        return leading(page and self.memory.pin(page, seconds) for page in map(self.memory.pages.touch, keys))

    async def flush_memory(self) -> int:
        await self.write_behind.drain(_FLUSH_DRAIN_SECONDS)  # so that the backend loses nothing by it
        return self.memory.flush()

    async def flush_backend(self) -> int:
        """Raises BackendUnavailable."""
        if not self.breaker.available:
            raise BackendUnavailable
        async with self.write_behind.lock:
            self.write_behind.forget()
            count = await self.breaker.call(self.breaker.backend.clear, _CLEAR_STALL_SECONDS)
        await self.breaker.probe()
        return count

    async def keep_house(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            self.memory.expire_pins()
            self.holders.expire_reads()

    async def _count_in_backend(self, keys: Sequence[bytes]) -> int:
        with contextlib.suppress(TimeoutError, BackendUnavailable):
            async with asyncio.timeout(BUDGET_SECONDS):
                return leading(await self.breaker.exists(keys, leading=True))
        return 0

    async def _load(self, keys: list[bytes], page_bytes: int, on_loaded: Callable[[bytes], None]) -> None:
        """Looks the keys up first, so that a miss evicts nothing. Starts no new batch once the caller has gone."""
        started = time.monotonic()
        keys = keys[: await self._count_in_backend(keys)]
        step = batch_pages(page_bytes)
        self.pulling_pages += len(keys)
        try:
            batches = (keys[start : start + step] for start in range(0, len(keys), step))
            loads = (self._load_batch(batch, page_bytes, on_loaded, started + BUDGET_SECONDS) for batch in batches)
            self.read_rate.observe(sum(await asyncio.gather(*loads)), time.monotonic() - started)
        finally:
            self.pulling_pages -= len(keys)

    async def _load_batch(
        self, keys: list[bytes], page_bytes: int, on_loaded: Callable[[bytes], None], deadline: float
    ) -> int:
        """Returns the bytes loaded."""
        async with self._load_turns:
            if (started := time.monotonic()) > deadline or not self.breaker.available:
                return 0
            pages = self.reserve([(key, None) for key in keys], page_bytes, len(keys))
            slots = [page for page in pages if page.state is State.RESERVED]
            try:
                get = partial(self.breaker.backend.get, [page.key for page in slots], [*map(self.memory.view, slots)])
                results = await self.breaker.call(get) if slots else []
                for page, result in zip(slots, results, strict=True):
                    if isinstance(result, Record):
                        page.follows, page.backed_at = result.parent, time.monotonic()
                        self.memory.publish(page)
                for page in pages:
                    on_loaded(page.key)
            except BackendUnavailable:
                return 0
            finally:
                for page in pages:
                    self.memory.release(page)
        num_bytes = page_bytes * sum(isinstance(result, Record) for result in results)
        self.transfers.observe("backend", "read", num_bytes, time.monotonic() - started)
        if damaged := [page.key for page, result in zip(slots, results, strict=True) if result is Miss.DAMAGED]:
            await self._discard_damaged(damaged, ())
        return num_bytes

    def _discard_damaged(self, keys: Sequence[bytes], following: Sequence[bytes]) -> asyncio.Task[None]:
        log.warning("dropped damaged pages", pages=len(keys), first_key=keys[0].hex())
        self.counts.damaged += len(keys)
        for key in keys:
            self.write_behind.distrust(key)

        async def delete() -> None:
            async with self.write_behind.lock:
                with contextlib.suppress(BackendUnavailable):
                    work = partial(self.breaker.backend.delete, [*keys, *following])
                    await self.breaker.call(work, WRITE_STALL_SECONDS)

        return self._spawn(delete())

    async def _within_budget(self, work: Coroutine[Any, Any, None]) -> None:
        """Waits for `work` only so long. It runs on to its end regardless, since a thread may be using its slots."""
        await asyncio.wait([self._spawn(work)], timeout=BUDGET_SECONDS)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
