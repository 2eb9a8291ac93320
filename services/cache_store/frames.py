"""The store's end of BatchSet and BatchGet, in which the store itself copies pages from and to gRPC frames.

The caller sets the pace of these calls, so each holds only a little of the arena at a time, and ends if it stalls.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence

from grpc.aio import ServicerContext

from kvrelay.services.cache_store.arena import slot_bytes
from kvrelay.services.cache_store.memory_tier import Page, PageState
from kvrelay.services.cache_store.page_source import ReadHints
from kvrelay.services.cache_store.store import PageName, Store
from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.store_client.frames import FRAME_BYTES
from kvrelay.v1 import cache_store_pb2 as pb

# A caller has this long for each FRAME_BYTES of a page, however it cuts them into frames.
STALL_SECONDS = 10.0
# The pages that are still arriving may take this share of the arena together.
_MAX_ARRIVING_SHARE = 0.25
# A BatchGet holds at most this much of the arena at a time, or one page if that is larger.
_PART_BYTES = 64 << 20
_PART_PAGES = 1024


def tiers_of(pages: Sequence[Page], from_backend: Sequence[bool]) -> list[pb.StoreTier]:
    def tier_of(page: Page, is_loaded: bool) -> pb.StoreTier:
        if page.unchecked_from:
            return pb.STORE_TIER_PEER
        return pb.STORE_TIER_BACKEND if is_loaded else pb.STORE_TIER_MEMORY

    return list(map(tier_of, pages, from_backend))


async def next_frame(
    frames: AsyncIterator[pb.BatchSetRequest], deadline: float | None = None
) -> pb.BatchSetRequest | None:
    """None at the end of the stream."""
    try:
        async with asyncio.timeout_at(deadline or _stall_deadline()):
            return await anext(frames, None)
    except TimeoutError:
        raise _stalled() from None


class FrameTransfers:
    """Owns the slots of the pages that are arriving or leaving in frames. It runs on the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._memory = store.memory
        self._arriving_bytes = 0

    async def receive_page(
        self, name: PageName, page_bytes: int, data: bytes, frames: AsyncIterator[pb.BatchSetRequest]
    ) -> bool:
        """Takes the rest of the page that starts with `data`. Returns whether the arena has the page afterwards."""
        if len(data) > page_bytes:
            raise _too_long(page_bytes)
        if not data:
            return self._confirm(name.key, page_bytes)
        arriving_bytes = slot_bytes(page_bytes) if len(data) < page_bytes else 0
        limit = self._memory.arena.capacity * _MAX_ARRIVING_SHARE
        if arriving_bytes and self._arriving_bytes and self._arriving_bytes + arriving_bytes > limit:
            return False
        pages = self._store.reserve([name], page_bytes, max_slots=1)
        if not pages:
            return False
        self._arriving_bytes += arriving_bytes
        try:
            await self._fill(pages[0], data, frames)
            return self._store.commit(pages) == 1
        finally:
            self._arriving_bytes -= arriving_bytes
            self._memory.release(pages[0])

    async def send_pages(
        self, keys: Sequence[bytes], page_bytes: int, context: ServicerContext, peers: Sequence[str] = ()
    ) -> int:
        """Returns how many leading pages it sent."""
        part_pages = max(1, min(_PART_PAGES, _PART_BYTES // page_bytes))
        num_sent = 0
        while part := keys[num_sent : num_sent + part_pages]:
            pages, from_backend = await self._store.read(part, page_bytes, ReadHints(peers))
            try:
                for page, tier in zip(pages, tiers_of(pages, from_backend), strict=True):
                    await self._send_page(page, tier, context)
            finally:
                for page in pages:
                    self._memory.release(page)
            num_sent += len(pages)
            if len(pages) < len(part):
                break
        return num_sent

    def _confirm(self, key: bytes, page_bytes: int) -> bool:
        """A frame without data names a page that should be in the arena already."""
        page = self._memory.pages.touch(key)
        return page is not None and page.size == page_bytes and self._store.commit([page]) == 1

    async def _fill(self, page: Page, data: bytes, frames: AsyncIterator[pb.BatchSetRequest]) -> None:
        filled = 0
        deadline = _stall_deadline()
        while True:
            if filled + len(data) > page.size:
                raise _too_long(page.size)
            if page.state is PageState.RESERVED:
                self._memory.view(page)[filled : filled + len(data)] = data
            filled += len(data)
            if filled == page.size:
                return
            deadline = min(_stall_deadline(), deadline + STALL_SECONDS * len(data) / FRAME_BYTES)
            frame = await next_frame(frames, deadline)
            data = frame.data if frame and not frame.HasField("page") else b""
            if not data:
                raise invalid(f"a page ended after {filled} of its {page.size} bytes")

    async def _send_page(self, page: Page, tier: pb.StoreTier, context: ServicerContext) -> None:
        view = self._memory.view(page)
        for start in range(0, page.size, FRAME_BYTES):
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await context.write(pb.BatchGetResponse(data=bytes(view[start : start + FRAME_BYTES]), tier=tier))
            except TimeoutError:
                raise _stalled() from None


def _stall_deadline() -> float:
    return asyncio.get_running_loop().time() + STALL_SECONDS


def _stalled() -> RequestError:
    return RequestError(Code.DEADLINE_EXCEEDED, "the caller stalled between frames")


def _too_long(page_bytes: int) -> RequestError:
    return invalid(f"a page's frames hold more than its page_bytes, {page_bytes}")
