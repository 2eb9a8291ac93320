"""The pages in the arena. A slot is reserved, written, published, and freed once it is gone and nobody holds it."""

import math
import time
from collections import OrderedDict
from dataclasses import dataclass
from enum import Enum

from kvrelay.services.cache_store.arena import Arena, slot_bytes
from kvrelay.services.cache_store.lru import ChainLru, Entry
from kvrelay.services.cache_store.metrics import Counts

_MAX_PINNED_SHARE = 0.5
_REMEMBERED_EVICTIONS = 4096

State = Enum("State", "RESERVED PUBLISHED GONE")  # only ever in this order


@dataclass(slots=True, eq=False)
class Page(Entry):
    """`parent` is the nearest ancestor in the arena, which is nearly always `follows`."""

    offset: int = 0
    follows: bytes | None = None  # the key before this one in its chain
    state: State = State.RESERVED
    backed_at: float | None = None  # when it was last known to be in the backend


class MemoryTier:
    def __init__(self, arena: Arena, counts: Counts) -> None:
        self.arena = arena
        self.pages: ChainLru[Page] = ChainLru()
        self.pins: dict[Page, float] = {}  # to when each ends
        self._counts = counts
        self._pinned_bytes = 0
        self._next_unpin = math.inf
        self._evicted_parents: OrderedDict[bytes, bytes | None] = OrderedDict()

    def view(self, page: Page) -> memoryview:
        return self.arena.view(page.offset, page.size)

    def hold(self, key: bytes, page_bytes: int) -> Page | None:
        """The page, kept in place until `release`. One of another size is foreign, and is dropped."""
        page = self.pages.touch(key)
        if page and page.size != page_bytes:
            self._counts.damaged += 1
            self.remove(page)
            return None
        if page:
            self.pages.hold(page)
        return page

    def reserve(self, key: bytes, follows: bytes | None, page_bytes: int) -> Page | None:
        """A held slot that nobody else can see, or None if eviction cannot make room."""
        if slot_bytes(page_bytes) > self.arena.capacity:
            return None
        self.pages.touch(follows)
        while (offset := self.arena.allocate(page_bytes)) is None:
            if not (victim := self.pages.evict()):
                return None
            self._counts.memory_evictions += 1
            self._evicted_parents[victim.key] = victim.parent
            if len(self._evicted_parents) > _REMEMBERED_EVICTIONS:
                self._evicted_parents.popitem(last=False)
            self._retire(victim)
        self._evicted_parents.pop(key, None)
        return Page(key, None, page_bytes, holds=1, offset=offset, follows=follows)

    def publish(self, page: Page) -> Page | None:
        """Makes a reserved page visible, unless another write came first. Returns the page that has the key now."""
        if page.state is State.RESERVED:
            if self.pages.get(page.key):
                page.state = State.GONE
            else:
                page.state, page.parent = State.PUBLISHED, self._nearest_ancestor(page)
                self.pages.add(page)
        return self.pages.get(page.key)

    def release(self, page: Page) -> None:
        self.pages.release(page)
        if page.state is not State.PUBLISHED:
            self._retire(page)

    def remove(self, page: Page) -> None:
        """Hides the page at once. Its slot stays untouched for those who hold it."""
        self.unpin(page)
        self.pages.remove(page)
        self._retire(page)

    def flush(self) -> int:
        unpinned = [page for page in self.pages if page not in self.pins]
        for page in unpinned:
            self.remove(page)
        return len(unpinned)

    def pin(self, page: Page, seconds: float) -> bool:
        if page not in self.pins:
            if self._pinned_bytes + slot_bytes(page.size) > self.arena.capacity * _MAX_PINNED_SHARE:
                return False
            self._pinned_bytes += slot_bytes(page.size)
            self.pages.hold(page)
        self.pins[page] = max(self.pins.get(page, 0), time.monotonic() + seconds)
        self._next_unpin = min(self._next_unpin, self.pins[page])
        return True

    def unpin(self, page: Page) -> None:
        if self.pins.pop(page, None) is not None:
            self._pinned_bytes -= slot_bytes(page.size)
            self.pages.release(page)

    def expire_pins(self) -> None:
        if (now := time.monotonic()) >= self._next_unpin:
            for page in [page for page, end in self.pins.items() if end <= now]:
                self.unpin(page)
            self._next_unpin = min(self.pins.values(), default=math.inf)

    def _retire(self, page: Page) -> None:
        page.state = State.GONE
        if not page.holds:
            self.arena.free(page.offset, page.size)

    def _nearest_ancestor(self, page: Page) -> bytes | None:
        """A chain longer than the arena evicts its own tail to go on. Hanging the newcomers on what is left of it
        makes them the next to go, where as orphans they would push its head out."""
        key = page.follows
        while key and not self.pages.get(key):
            key = self._evicted_parents.pop(key, None)
        return key or page.follows
