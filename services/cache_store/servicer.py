"""The store's gRPC edge: checks each message, and turns it into a call on the store."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from grpc.aio import ServicerContext

from kvrelay.services.cache_store.breaker import BackendUnavailable
from kvrelay.services.cache_store.leases import READ_LEASE_SECONDS, Holder
from kvrelay.services.cache_store.memory_tier import State
from kvrelay.services.cache_store.store import Name, Store
from kvrelay.shared.cache.keys import KEY_BYTES
from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.request import MAX_PIN_SECONDS
from kvrelay.shared.rpc.auth import abort
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tracing import Span, read_request_metadata
from kvrelay.shared.store_client.frames import FRAME_BYTES
from kvrelay.v1 import cache_store_pb2 as pb
from kvrelay.v1.cache_store_pb2_grpc import CacheStoreServiceServicer

log = Logger(__name__)

MAX_KEYS = 1 << 18
MAX_PAGE_BYTES = 1 << 30


class StoreServicer(CacheStoreServiceServicer):
    def __init__(self, store: Store, arena_socket: str) -> None:
        self._store = store
        self._memory = store.memory
        self._arena_socket = arena_socket
        self._store_id = f"{store.memory.arena.epoch:016x}"
        self._oversized_bytes = 0

    async def BatchExists(self, request: pb.BatchExistsRequest, context: ServicerContext) -> pb.BatchExistsResponse:
        async with _refusing(context):
            keys = _keys(request.keys)
        in_memory = [self._memory.pages.get(key) is not None for key in keys]
        count = [*in_memory, False].index(False) if request.memory_only else await self._store.exists(keys)
        return pb.BatchExistsResponse(count=count, in_memory=in_memory)

    async def BatchSet(
        self, frames: AsyncIterator[pb.BatchSetRequest], context: ServicerContext
    ) -> pb.BatchSetResponse:
        started, count, num_bytes, is_stored = time.monotonic(), 0, 0, True
        frames = aiter(frames)
        async with _refusing(context):
            while first := await _next_frame(frames):
                if is_stored := is_stored and await self._receive_page(first, frames):
                    count += 1
                    num_bytes += first.page_bytes if first.data else 0
        self._moved(context, "grpc", "write", num_bytes, started)
        return pb.BatchSetResponse(count=count)

    async def BatchGet(self, request: pb.BatchGetRequest, context: ServicerContext) -> None:
        started = time.monotonic()
        async with _refusing(context):
            pages, from_backend = await self._store.read(_keys(request.keys), self._page_bytes(request.page_bytes))
            try:
                for page, tier in zip(pages, _tiers(from_backend), strict=True):
                    view = self._memory.view(page)
                    for start in range(0, page.size, FRAME_BYTES):
                        frame = pb.BatchGetResponse(data=bytes(view[start : start + FRAME_BYTES]), tier=tier)
                        async with asyncio.timeout(READ_LEASE_SECONDS):
                            await context.write(frame)
            finally:
                for page in pages:
                    self._memory.release(page)
        self._moved(context, "grpc", "read", len(pages) * request.page_bytes, started)

    async def Persist(self, request: pb.PersistRequest, context: ServicerContext) -> pb.PersistResponse:
        async with _refusing(context):
            return pb.PersistResponse(count=await self._store.persist(_keys(request.keys)))

    async def DropPages(self, request: pb.DropPagesRequest, context: ServicerContext) -> pb.DropPagesResponse:
        async with _refusing(context):
            key, *following = _keys([request.key, *request.following])
            return pb.DropPagesResponse(dropped=await self._store.drop(key, request.header, following))

    async def Heartbeat(self, request: pb.HeartbeatRequest, context: ServicerContext) -> pb.HeartbeatResponse:
        with contextlib.suppress(RequestError):  # the reply tells a holder of an older arena all that it needs
            self._holder(request.holder)
        breaker = self._store.breaker
        return pb.HeartbeatResponse(
            store_id=self._store_id,
            epoch=self._memory.arena.epoch,
            arena_socket=self._arena_socket,
            backend_id=breaker.status.id if breaker.available else "",
            backend_read_bytes_per_second=self._store.read_rate.value,
            backend_write_bytes_per_second=self._store.write_behind.rate.value,
        )

    async def BackArena(self, request: pb.BackArenaRequest, context: ServicerContext) -> pb.BackArenaResponse:
        await self._memory.arena.back_all()
        return pb.BackArenaResponse(arena_bytes=self._memory.arena.capacity)

    async def LeaseRead(self, request: pb.LeaseReadRequest, context: ServicerContext) -> pb.LeaseReadResponse:
        started = time.monotonic()
        async with _refusing(context):
            holder = self._holder(request.holder)
            pages, from_backend = await self._store.read(_keys(request.keys), self._page_bytes(request.page_bytes))
            holder.grant(request.lease, pages, writable=False)
        self._moved(context, "arena", "read", len(pages) * request.page_bytes, started)
        return pb.LeaseReadResponse(offsets=[page.offset for page in pages], tiers=_tiers(from_backend))

    async def LeaseWrite(self, request: pb.LeaseWriteRequest, context: ServicerContext) -> pb.LeaseWriteResponse:
        async with _refusing(context):
            holder, page_bytes = self._holder(request.holder), self._page_bytes(request.page_bytes)
            pages = self._store.reserve(_names(request.pages), page_bytes, holder.writable_pages(page_bytes))
            holder.grant(request.lease, pages, writable=True)
        return pb.LeaseWriteResponse(offsets=[page.offset if page.state is State.RESERVED else -1 for page in pages])

    async def CommitWrite(self, request: pb.CommitWriteRequest, context: ServicerContext) -> pb.CommitWriteResponse:
        started = time.monotonic()
        async with _refusing(context):
            holder = self._holder(request.holder)
            lease = holder.leases.get(request.lease)
            if not lease or not lease.writable or request.count > len(lease.pages):
                raise invalid(f"the caller has no write lease {request.lease} of {request.count} pages or more")
        pages = lease.pages[: request.count]
        num_bytes = sum(page.size for page in pages if page.state is State.RESERVED)
        count = self._store.commit(pages)
        if len(pages) == len(lease.pages):
            holder.release(request.lease)
        self._moved(context, "arena", "write", num_bytes, started)
        return pb.CommitWriteResponse(count=count)

    async def GetStoreStats(
        self, request: pb.GetStoreStatsRequest, context: ServicerContext
    ) -> pb.GetStoreStatsResponse:
        store, counts, breaker = self._store, self._store.counts, self._store.breaker
        return pb.GetStoreStatsResponse(
            store_id=self._store_id,
            memory=pb.StoreTierStats(
                pages=len(self._memory.pages),
                used_bytes=self._memory.pages.total_size,
                capacity_bytes=self._memory.arena.capacity,
                hits=counts.memory_hits,
                misses=counts.backend_hits + counts.misses,
                evictions=counts.memory_evictions,
            ),
            backend=pb.StoreTierStats(
                pages=breaker.status.pages,
                used_bytes=breaker.status.used_bytes,
                capacity_bytes=breaker.status.capacity_bytes,
                hits=counts.backend_hits,
                misses=counts.misses,
                evictions=counts.backend_evictions,
            ),
            backend_url=repr(breaker.url),
            backend_available=breaker.available,
            hit_ratio=store.hit_ratio.value(),
            backing_up_pages=len(store.write_behind),
            leased_pages=store.holders.leased_pages(),
            pinned_pages=len(self._memory.pins),
            damaged_pages=counts.damaged,
            dropped_writes=counts.dropped_writes,
        )

    async def FlushTier(self, request: pb.FlushTierRequest, context: ServicerContext) -> pb.FlushTierResponse:
        async with _refusing(context):
            if request.tier not in (pb.STORE_TIER_MEMORY, pb.STORE_TIER_BACKEND):
                raise invalid("tier must be STORE_TIER_MEMORY or STORE_TIER_BACKEND")
            is_memory = request.tier == pb.STORE_TIER_MEMORY
            count = await (self._store.flush_memory() if is_memory else self._store.flush_backend())
        log.info("flushed", tier="memory" if is_memory else "backend", pages=count)
        return pb.FlushTierResponse(pages=count)

    async def PinPages(self, request: pb.PinPagesRequest, context: ServicerContext) -> pb.PinPagesResponse:
        async with _refusing(context):
            if not 0 <= request.seconds <= MAX_PIN_SECONDS:
                raise invalid(f"seconds must be from 0 to {MAX_PIN_SECONDS}")
            page_bytes = request.page_bytes and self._page_bytes(request.page_bytes)
            return pb.PinPagesResponse(count=await self._store.pin(_keys(request.keys), page_bytes, request.seconds))

    async def _receive_page(self, first: pb.BatchSetRequest, frames: AsyncIterator[pb.BatchSetRequest]) -> bool:
        """The store does the writing here, so a caller that fails half-way costs no slot."""
        data = first.data
        pages = self._store.reserve(_names([first.page]), self._page_bytes(first.page_bytes), 1 if data else 0)
        if not pages:
            return False
        page, filled = pages[0], 0
        try:
            while data:
                if filled + len(data) > page.size:
                    raise invalid(f"a page's frames hold more than its page_bytes, {page.size}")
                if page.state is State.RESERVED:
                    self._memory.view(page)[filled : filled + len(data)] = data
                if (filled := filled + len(data)) == page.size:
                    break
                frame = await _next_frame(frames)
                if not frame or frame.HasField("page") or not (data := frame.data):
                    raise invalid(f"a page ended after {filled} of its {page.size} bytes")
            return self._store.commit(pages) == 1
        finally:
            self._memory.release(page)

    def _moved(self, context: ServicerContext, path: str, direction: str, num_bytes: int, started: float) -> None:
        """Pulls and hand-offs name their request; pages written behind belong to none."""
        seconds = time.monotonic() - started
        self._store.transfers.observe(path, direction, num_bytes, seconds)
        request_id, traceparent = read_request_metadata(context.invocation_metadata())
        if request_id:
            fields = {"request_id": request_id, "path": path, "direction": direction, "bytes": num_bytes}
            log.info("pages moved", **fields, seconds=seconds)
            Span(f"store {direction}", traceparent, seconds_ago=seconds).end(fields)

    def _holder(self, message: pb.LeaseHolder) -> Holder:
        holder = self._store.holders.find(message.epoch, message.holder_id)
        holder.renew(message.next_lease, set(message.leases))
        return holder

    def _page_bytes(self, page_bytes: int) -> int:
        if not 0 < page_bytes <= MAX_PAGE_BYTES:
            raise invalid(f"page_bytes must be from 1 to {MAX_PAGE_BYTES}")
        if page_bytes > self._memory.arena.capacity and page_bytes != self._oversized_bytes:
            self._oversized_bytes = page_bytes
            log.warning("a page is larger than the whole arena; raise --memory-bytes", page_bytes=page_bytes)
        return page_bytes


@contextlib.asynccontextmanager
async def _refusing(context: ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await abort(context, error)
    except BackendUnavailable:
        await abort(context, RequestError(Code.UNAVAILABLE, "the store's backend is unavailable"))
    except TimeoutError:
        await abort(context, RequestError(Code.DEADLINE_EXCEEDED, "the caller stalled between frames"))


async def _next_frame(frames: AsyncIterator[pb.BatchSetRequest]) -> pb.BatchSetRequest | None:
    async with asyncio.timeout(READ_LEASE_SECONDS):
        return await anext(frames, None)


def _keys(keys: Sequence[bytes]) -> list[bytes]:
    if len(keys) > MAX_KEYS:
        raise invalid(f"a call may name at most {MAX_KEYS} keys")
    checked = list(keys)
    if any(len(key) != KEY_BYTES for key in checked):
        raise invalid(f"a key must be {KEY_BYTES} bytes long")
    return checked


def _names(pages: Sequence[pb.PageName]) -> list[Name]:
    parents = [page.parent or None for page in pages]
    _keys([parent for parent in parents if parent])
    return list(zip(_keys([page.key for page in pages]), parents, strict=True))


def _tiers(from_backend: Sequence[bool]) -> list[pb.StoreTier]:
    return [pb.STORE_TIER_BACKEND if loaded else pb.STORE_TIER_MEMORY for loaded in from_backend]
