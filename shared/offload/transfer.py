"""Moves pages between the pool and the store, and checks them. Everything here blocks, so it runs off the step loop."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.metrics import LATENCY_BUCKETS
from kvrelay.shared.store_client.client import PageEntry, StoreClient

log = Logger(__name__)

_CPU_BATCH_BYTES = 128 << 20
_CUDA_BATCH_BYTES = 512 << 20  # 12 ms over PCIe: long beside a call to the store, short beside a prompt
_BATCH_PAGES = 64


class ArenaSlots(NamedTuple):
    """Where a copy's buffers lie, so that other processes can reach them. All None if they travel in frames."""

    epoch: int | None
    offsets: list[int | None]


class Copier(Protocol):
    """See copier.PageCopier."""

    def save(
        self, pages: Sequence[int], buffers: Sequence[memoryview], slots: ArenaSlots
    ) -> list[list[int] | None]: ...
    def load(self, pages: Sequence[int], buffers: Sequence[memoryview], slots: ArenaSlots) -> list[list[int]]: ...


class PageTransfer:
    def __init__(
        self,
        store: StoreClient,
        copier: Copier,
        page_format: PageFormat,
        registry: CollectorRegistry,
        *,
        on_cuda: bool = False,
    ) -> None:
        self.store = store
        batch_bytes = _CUDA_BATCH_BYTES if on_cuda else _CPU_BATCH_BYTES
        self.batch_pages = max(1, min(_BATCH_PAGES, round(batch_bytes / page_format.page_bytes)))
        self._copier = copier
        self._format = page_format
        self._written = Counter(
            "kvrelay_pages_written",
            "Pages offered to the store, by what became of them.",
            ["result"],
            registry=registry,
        )
        self._pulled = Counter(
            "kvrelay_pages_pulled",
            "Pages asked of the store, by the tier that had them.",
            ["result"],
            registry=registry,
        )
        self._bytes = Counter(
            "kvrelay_transfer_bytes", "Bytes copied between the pool and the store.", ["direction"], registry=registry
        )
        self._seconds = Histogram(
            "kvrelay_transfer_seconds",
            "Time to move one batch of pages, store calls and checksums included.",
            ["direction"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        for family, labels in (
            (self._written, ("stored", "present", "dropped")),
            (self._pulled, ("memory", "backend", "missing", "damaged")),
            (self._bytes, ("write", "pull")),
            (self._seconds, ("write", "pull")),
        ):
            for label in labels:
                family.labels(label)

    @property
    def store_id(self) -> str | None:
        """None while the store cannot be used."""
        info = self.store.info
        return info.store_id if info and self.store.available else None

    def write(self, entries: list[PageEntry], pages: list[int], *, durable: bool) -> list[bool]:
        """Offers pages to the store, and says of each whether the store now has it."""
        began = time.monotonic()
        with self.store.write(entries, self._format.page_bytes, durable=durable) as lease:
            count = len(lease.buffers)
            new = {index: buffer for index, buffer in enumerate(lease.buffers) if buffer is not None}
            poisoned = False
            slots = ArenaSlots(lease.epoch, [lease.offsets[index] for index in new])
            all_sums = self._copier.save([pages[index] for index in new], list(new.values()), slots) if new else []
            for (index, buffer), sums in zip(new.items(), all_sums, strict=True):
                if sums is None:
                    count, poisoned = index, True
                    break
                buffer[: self._format.header_bytes] = self._format.header(entries[index].key, sums)
            committed = lease.commit(count) if count else 0
        stored = sum(index < committed for index in new)
        self._written.labels("stored").inc(stored)
        self._written.labels("present").inc(committed - stored)
        self._observe("write", stored, began)
        if poisoned and committed == count:  # the pages after it may be other requests'
            log.warning("a page has values that are not finite, and is not stored")
            self.count_dropped(1)
            rest = self.write(entries[count + 1 :], pages[count + 1 :], durable=durable) if pages[count + 1 :] else []
            return [True] * count + [False] + rest
        if 0 < committed == count < len(entries):  # a small arena leases only so much at a time
            return [True] * count + self.write(entries[count:], pages[count:], durable=durable)
        self.count_dropped(len(entries) - committed)
        return [index < committed for index in range(len(entries))]

    def count_dropped(self, num_pages: int) -> None:
        if self.store.is_wanted:
            self._written.labels("dropped").inc(num_pages)

    def pull(self, keys: list[bytes], pages: list[int]) -> list[str]:
        """Loads the first `len(pages)` of a chain's `keys`. Returns the tier of each leading page that is sound."""
        began = time.monotonic()
        tiers: list[str] = []
        damaged_header = None
        with self.store.read(keys[: len(pages)], self._format.page_bytes) as found:
            slots = ArenaSlots(found[0].epoch if found else None, [page.offset for page in found])
            all_sums = self._copier.load(pages[: len(found)], [page.data for page in found], slots) if found else []
            for key, page, sums in zip(keys, found, all_sums, strict=False):
                if (header := bytes(page.data[: self._format.header_bytes])) != self._format.header(key, sums):
                    damaged_header = header
                    break
                tiers.append(page.tier)
        for tier in set(tiers):
            self._pulled.labels(tier).inc(tiers.count(tier))
        self._observe("pull", len(tiers), began)
        if damaged_header is not None:
            log.warning("a stored page is damaged, and is dropped", key=keys[len(tiers)].hex())
            # Whatever hurt it may have hurt those after it. They are about to be computed again, so drop them too.
            self.store.drop(keys[len(tiers)], damaged_header, keys[len(tiers) + 1 :])
            self._pulled.labels("damaged").inc()
        elif not tiers:  # after a short batch, the caller asks again
            self._pulled.labels("missing").inc(len(keys))
        return tiers

    def _observe(self, direction: str, num_pages: int, began: float) -> None:
        if num_pages:
            self._bytes.labels(direction).inc(num_pages * self._format.page_bytes)
            self._seconds.labels(direction).observe(time.monotonic() - began)
