"""How a worker reads and writes the store's pages: in place if it can map the arena, and in gRPC frames if not.

Trouble with the store is never an exception, only a shorter prefix. A call that makes no progress for about two
seconds opens a breaker, and calls then return at once until the store answers again. All of it is thread-safe.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.shared.request import Tier
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.store_client.attachment import Attachment, OnMap
from kvrelay.shared.store_client.connection import StoreConnection
from kvrelay.shared.store_client.frames import get_pages, set_pages
from kvrelay.shared.store_client.patience import Patience
from kvrelay.v1 import cache_store_pb2 as pb


@dataclass(frozen=True)
class StoreInfo:
    """What the store's last heartbeat said; see HeartbeatResponse in cache_store.proto."""

    store_id: str
    backend_id: str
    backend_read_bytes_per_second: float
    backend_write_bytes_per_second: float
    peer_address: str = ""
    peer_read_bytes_per_second: Mapping[str, float] = field(default_factory=dict)
    arena_bytes: int = 0
    backend_bytes: int = 0
    arena_flushes: int = 0
    backend_flushes: int = 0


@dataclass(frozen=True)
class Presence:
    """`count` is the number of leading keys that are in either tier."""

    count: int


class PageEntry(NamedTuple):
    key: bytes
    parent: bytes | None


@dataclass(frozen=True)
class StoredPage:
    """`data` lies at `offset` in the arena of `epoch`. Both are None if it came in frames."""

    data: memoryview
    tier: Tier
    epoch: int | None = None
    offset: int | None = None
    # It came from a peer. The store passes it on to no other store, or to its backend, until a reader confirms it.
    needs_confirming: bool = False


@dataclass(frozen=True)
class WriteLease:
    """A buffer for each leading entry, or None where the store has the page already.

    Each buffer lies at its offset in the arena of `epoch`. Those are all None if the buffers will go in frames.
    """

    buffers: list[memoryview | None]
    offsets: list[int | None]
    epoch: int | None
    _publish: Callable[[int], int]

    def commit(self, count: int) -> int:
        """Publishes the first `count` buffers, which must not be written again. Returns how many leading entries can
        now be read: from the backend, if the write is durable. It may be repeated with a larger count."""
        return self._publish(min(count, len(self.buffers))) if count > 0 and self.buffers else 0


class StoreClient:
    """Owns the connection to one store, and its two threads. Any thread may call it."""

    def __init__(self, address: str, dialer: Dialer, *, attach_arena: bool = True, on_map: OnMap | None = None) -> None:
        """`on_map` sees each new arena before any use, on a thread of the client's, and returns what to call before it
        is unmapped. It makes the store back its whole arena, so give it only to pin the arena."""
        self.is_wanted = address != "none"
        self._connection = StoreConnection(address, dialer, attach_arena, on_map)

    def start(self, wait_seconds: float) -> None:
        """Waits that long for the store to answer, and if it does, for its arena to be mapped. Never stops trying."""
        self._connection.start(wait_seconds)

    def close(self) -> None:
        self._connection.close()

    @property
    def available(self) -> bool:
        return self._connection.available

    @property
    def info(self) -> StoreInfo | None:
        """None while the store is unavailable."""
        if not (self.available and (beat := self._connection.heartbeat)):
            return None
        return StoreInfo(
            store_id=beat.store_id,
            backend_id=beat.backend_id,
            backend_read_bytes_per_second=beat.backend_read_bytes_per_second,
            backend_write_bytes_per_second=beat.backend_write_bytes_per_second,
            peer_address=beat.peer_address,
            peer_read_bytes_per_second=beat.peer_read_bytes_per_second,
            arena_bytes=beat.arena_bytes,
            backend_bytes=beat.backend_bytes,
            arena_flushes=beat.arena_flushes,
            backend_flushes=beat.backend_flushes,
        )

    @property
    def epoch(self) -> int | None:
        """The epoch of the arena that is mapped now, if one is."""
        attachment = self._connection.attachment
        return attachment.epoch if attachment else None

    def exists(
        self,
        keys: Sequence[bytes],
        *,
        check_only: bool = False,
        patience: Patience | None = None,
        peers: Sequence[str] = (),
    ) -> Presence:
        """`check_only` is for pages that the caller has. The store then counts no hit or miss."""
        reply = self._batch_exists(pb.BatchExistsRequest(keys=keys, check_only=check_only, peers=peers), patience)
        return Presence(reply.count if reply else 0)

    def find_first(
        self, keys: Sequence[bytes], patience: Patience | None = None, peers: Sequence[str] = ()
    ) -> int | None:
        """The index of the first of these keys that is stored, if any is."""
        reply = self._batch_exists(pb.BatchExistsRequest(keys=keys, find_first=True, peers=peers), patience)
        return reply.first_found if reply and reply.HasField("first_found") else None

    def tiers(self, keys: Sequence[bytes], peers: Sequence[str], *, leading: bool) -> list[Tier | None]:
        """Where each page is, without using it. With `leading`, those after an absent one may seem absent too."""
        reply = self._inspect(pb.InspectPagesRequest(keys=keys, leading=leading, peers=peers))
        return [_tier(tier) if tier else None for tier in reply.tiers] if reply else [None] * len(keys)

    def was_damaged(self, key: bytes) -> bool:
        """Whether the store has lately dropped this page as damaged."""
        reply = self._inspect(pb.InspectPagesRequest(keys=[key], damage_only=True))
        return reply is not None and any(reply.was_damaged)

    def _inspect(self, request: pb.InspectPagesRequest) -> pb.InspectPagesResponse | None:
        return self._connection.call(self._connection.stub.InspectPages, request) if request.keys else None

    def _batch_exists(self, request: pb.BatchExistsRequest, patience: Patience | None) -> pb.BatchExistsResponse | None:
        connection = self._connection
        if not request.keys:
            return None
        if patience:
            request.backend_seconds = patience.seconds
        if attachment := connection.attachment:
            reply = connection.call_local(attachment, "BatchExists", request)
        else:
            reply = connection.call(connection.stub.BatchExists, request)
        if patience and reply and reply.backend_is_late:
            patience.run_out()
        return reply

    @contextlib.contextmanager
    def read(
        self, keys: Sequence[bytes], page_bytes: int, *, peers: Sequence[str] = (), ahead: Sequence[bytes] = ()
    ) -> Iterator[list[StoredPage]]:
        """The leading pages, valid inside the block. The reader must check them: they may be damaged, or have been
        overwritten while it was frozen.

        The store asks `peers` for what it lacks, and also for the pages `ahead`, which the caller will read next.
        """
        connection = self._connection
        if not keys or not connection.available:
            yield []
            return
        with self._lease() as (attachment, number):
            if not attachment:
                yield [_stored_page(data, tier) for data, tier in get_pages(connection, keys, page_bytes, peers)]
                return
            request = pb.LeaseReadRequest(
                holder=attachment.holder(),
                lease=number,
                keys=keys,
                page_bytes=page_bytes,
                peers=peers,
                ahead=ahead if peers else (),
            )
            reply = connection.call_local(attachment, "LeaseRead", request) or pb.LeaseReadResponse()
            with _views(attachment, reply.offsets, page_bytes) as views:
                slots = zip(views, reply.tiers, reply.offsets, strict=True)
                yield [_stored_page(view, tier, attachment.epoch, offset) for view, tier, offset in slots if view]

    @contextlib.contextmanager
    def write(self, entries: Sequence[PageEntry], page_bytes: int, *, durable: bool = False) -> Iterator[WriteLease]:
        """Buffers for the leading entries, which may be of many chains, each heads first. What is not committed inside
        the block is abandoned, and nothing may write to a buffer after it."""
        connection = self._connection
        names = [pb.PageName(key=entry.key, parent=entry.parent) for entry in entries]
        buffers: list[memoryview | None] = []
        num_sent = num_stored = 0

        def publish(count: int) -> int:
            nonlocal num_sent, num_stored
            # Once the store has refused a page, those after it are not sent.
            if count > num_sent and num_stored == num_sent:
                if attachment:
                    request = pb.CommitWriteRequest(holder=attachment.holder(), lease=number, count=count)
                    if reply := connection.call_local(attachment, "CommitWrite", request):
                        num_stored = reply.count
                else:
                    num_stored += set_pages(connection, names[num_sent:count], buffers[num_sent:count], page_bytes)
                num_sent = count
            readable = min(count, num_stored)
            return self._persist([entry.key for entry in entries[:readable]]) if durable else readable

        # Committing every page ends the lease in the store, so only a partial commit needs a release.
        with self._lease(needs_release=lambda: not num_stored or num_stored < len(buffers)) as (attachment, number):
            if not attachment:
                buffers = self._frame_buffers(entries, page_bytes)
                yield WriteLease(buffers, [None] * len(buffers), None, publish)
                return
            request = pb.LeaseWriteRequest(holder=attachment.holder(), lease=number, pages=names, page_bytes=page_bytes)
            offsets = (connection.call_local(attachment, "LeaseWrite", request) or pb.LeaseWriteResponse()).offsets
            with _views(attachment, offsets, page_bytes) as buffers:
                written_offsets = [offset if offset >= 0 else None for offset in offsets]
                yield WriteLease(buffers, written_offsets, attachment.epoch, publish)

    @contextlib.contextmanager
    def arena(self, epoch: int) -> Iterator[memoryview | None]:
        """The whole arena, for using slots that another process has leased. None unless that epoch's is mapped."""
        with self._lease(needs_release=lambda: False) as (attachment, _):
            yield attachment.view if attachment and attachment.epoch == epoch else None

    def confirm(self, keys: Sequence[bytes]) -> None:
        """Tells the store that these pages, which needed confirming, are sound."""
        connection, request = self._connection, pb.ConfirmPagesRequest(keys=keys)
        if attachment := connection.attachment:
            connection.call_local(attachment, "ConfirmPages", request)
        else:
            connection.call(connection.stub.ConfirmPages, request)

    def drop(self, key: bytes, header: bytes, following: Sequence[bytes]) -> None:
        """Drops a damaged page and the `following` ones from every tier, if the stored page starts with `header`."""
        self._connection.call(
            self._connection.stub.DropPages, pb.DropPagesRequest(key=key, header=header, following=following)
        )

    @contextlib.contextmanager
    def _lease(self, needs_release: Callable[[], bool] = lambda: True) -> Iterator[tuple[Attachment | None, int]]:
        """The arena and a lease's number, or None if bytes go in frames. The next message to the store releases it."""
        attachment = self._connection.attachment
        if not attachment or (number := attachment.begin_lease()) is None:
            yield None, 0
            return
        try:
            yield attachment, number
        finally:
            attachment.end_lease(number)
            if self.available and needs_release():
                self._connection.beat_now()

    def _frame_buffers(self, entries: Sequence[PageEntry], page_bytes: int) -> list[memoryview | None]:
        """A buffer for each page whose data the store wants, and None for the others."""
        keys = [entry.key for entry in entries]
        request = pb.BatchExistsRequest(keys=keys, memory_only=True, write_page_bytes=page_bytes)
        reply = self._connection.call(self._connection.stub.BatchExists, request) or pb.BatchExistsResponse()
        return [memoryview(bytearray(page_bytes)) if is_wanted else None for is_wanted in reply.wants_write]

    def _persist(self, keys: list[bytes]) -> int:
        count = 0
        while count < len(keys):
            reply = self._connection.call(self._connection.stub.Persist, pb.PersistRequest(keys=keys[count:]))
            if not reply or not reply.count:
                break
            count += reply.count
        return count


@contextlib.contextmanager
def _views(attachment: Attachment, offsets: Sequence[int], page_bytes: int) -> Iterator[list[memoryview | None]]:
    """Ending the views with their lease makes a late use an error, and lets an old arena be unmapped."""
    views = [attachment.view[offset : offset + page_bytes] if offset >= 0 else None for offset in offsets]
    try:
        yield list(views)
    finally:
        for view in views:
            if view is not None:
                with contextlib.suppress(BufferError):
                    view.release()


def _stored_page(
    data: memoryview, tier: pb.StoreTier, epoch: int | None = None, offset: int | None = None
) -> StoredPage:
    return StoredPage(data, _tier(tier), epoch, offset, needs_confirming=tier == pb.STORE_TIER_PEER)


def _tier(tier: pb.StoreTier) -> Tier:
    return Tier.BACKEND if tier == pb.STORE_TIER_BACKEND else Tier.MEMORY
