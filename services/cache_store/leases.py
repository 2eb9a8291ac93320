"""Who holds which slots of the arena.

A holder is a process that has mapped the arena; it lasts as long as its socket. A frozen holder loses its read leases,
since a reader checks what it has read. It keeps its write leases, since it may yet wake and write.
"""

import itertools
import time
from collections.abc import Container
from dataclasses import dataclass

from kvrelay.services.cache_store.arena import slot_bytes
from kvrelay.services.cache_store.memory_tier import MemoryTier, Page, PageState
from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

READ_LEASE_SECONDS = 10.0
# Each holder may have this many leases, and reserve this share of the arena.
MAX_LEASES = 1024
_MAX_WRITE_SHARE = 0.25


@dataclass(frozen=True)
class Lease:
    pages: list[Page]
    writable: bool
    reserved_bytes: int


class Holder:
    """Owns one process's leases, and through them its holds on pages. Only the event loop calls it."""

    def __init__(self, holder_id: int, memory: MemoryTier) -> None:
        self.id = holder_id
        self.leases: dict[int, Lease] = {}
        self.heard_at = time.monotonic()
        self.connected = True
        self._memory = memory

    def writable_pages(self, page_bytes: int) -> int:
        """How many more slots it may reserve. However large a page is, it may have one."""
        size = slot_bytes(page_bytes)
        cap = max(size, int(self._memory.arena.capacity * _MAX_WRITE_SHARE))
        return max(0, cap - sum(lease.reserved_bytes for lease in self.leases.values())) // size

    def grant(self, number: int, pages: list[Page], *, writable: bool) -> None:
        """Takes over the holds on `pages`, even if it raises."""
        if number in self.leases or not self.connected or len(self.leases) >= MAX_LEASES:
            for page in pages:
                self._memory.release(page)
            raise invalid(f"lease {number} is in use, or its holder has left or has {MAX_LEASES} leases already")
        if pages:
            reserved = sum(slot_bytes(page.size) for page in pages if page.state is PageState.RESERVED)
            self.leases[number] = Lease(pages, writable, reserved)

    def release(self, number: int) -> None:
        for page in self.leases.pop(number).pages:
            self._memory.release(page)

    def renew(self, next_lease: int, kept: Container[int]) -> None:
        """Numbers are never reused, so a stale or repeated message releases nothing that is still wanted."""
        self.heard_at = time.monotonic()
        for number in [number for number in self.leases if number < next_lease and number not in kept]:
            self.release(number)


class Holders:
    """All holders whose sockets are open."""

    def __init__(self, memory: MemoryTier) -> None:
        self._memory = memory
        self._holders: dict[int, Holder] = {}
        self._ids = itertools.count(1)

    def join(self) -> Holder:
        holder = Holder(next(self._ids), self._memory)
        self._holders[holder.id] = holder
        return holder

    def leave(self, holder: Holder) -> None:
        holder.connected = False
        for number in list(self._holders.pop(holder.id).leases):
            holder.release(number)

    def find(self, epoch: int, holder_id: int) -> Holder:
        if epoch != self._memory.arena.epoch or holder_id not in self._holders:
            raise RequestError(Code.FAILED_PRECONDITION, "the caller has not mapped this store's arena")
        return self._holders[holder_id]

    def expire_reads(self) -> None:
        for holder in self._holders.values():
            if time.monotonic() - holder.heard_at > READ_LEASE_SECONDS:
                for number in [number for number, lease in holder.leases.items() if not lease.writable]:
                    log.warning("a silent worker's read lease expired", holder=holder.id)
                    holder.release(number)

    def leased_pages(self) -> int:
        return sum(len(lease.pages) for holder in self._holders.values() for lease in holder.leases.values())
