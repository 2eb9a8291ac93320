"""Moving pages to and from the store in gRPC frames, for callers that cannot map its arena."""

from collections.abc import Iterator, Sequence

from kvrelay.shared.store_client.connection import StoreConnection
from kvrelay.v1 import cache_store_pb2 as pb

FRAME_BYTES = 1 << 20
# A call has one deadline, so bounding a call's size bounds the time that can pass without progress.
_CALL_BYTES = 32 << 20
_CALL_PAGES = 512
_SLOWEST_BYTES_PER_SECOND = 32e6


def get_pages(
    connection: StoreConnection, keys: Sequence[bytes], page_bytes: int, peers: Sequence[str]
) -> list[tuple[memoryview, pb.StoreTier]]:
    pages: list[tuple[memoryview, pb.StoreTier]] = []
    for part in _calls(len(keys), page_bytes):
        request = pb.BatchGetRequest(keys=keys[part], page_bytes=page_bytes, peers=peers)
        with connection.guarded():
            filled = 0
            for frame in connection.stub.BatchGet(request, **connection.options(_extra_seconds(part, page_bytes))):
                if not filled:
                    buffer = memoryview(bytearray(page_bytes))
                data = frame.data
                buffer[filled : filled + len(data)] = data
                filled += len(data)
                if filled == page_bytes:
                    pages.append((buffer, frame.tier))
                    filled = 0
        if len(pages) < part.stop:
            break
    return pages


def set_pages(
    connection: StoreConnection, names: Sequence[pb.PageName], buffers: Sequence[memoryview | None], page_bytes: int
) -> int:
    """Returns how many leading pages the store has now. A buffer is None where it had the page already."""
    count = 0
    for part in _calls(len(names), page_bytes):
        frames = _frames(names[part], buffers[part], page_bytes)
        reply = connection.call(connection.stub.BatchSet, frames, _extra_seconds(part, page_bytes))
        count += reply.count if reply else 0
        if count < part.stop:
            break
    return count


def _frames(
    names: Sequence[pb.PageName], buffers: Sequence[memoryview | None], page_bytes: int
) -> Iterator[pb.BatchSetRequest]:
    for name, buffer in zip(names, buffers, strict=True):
        data = buffer or memoryview(b"")
        yield pb.BatchSetRequest(page=name, page_bytes=page_bytes, data=bytes(data[:FRAME_BYTES]))
        for start in range(FRAME_BYTES, len(data), FRAME_BYTES):
            yield pb.BatchSetRequest(data=bytes(data[start : start + FRAME_BYTES]))


def _calls(num_pages: int, page_bytes: int) -> Iterator[slice]:
    step = max(1, min(_CALL_PAGES, _CALL_BYTES // page_bytes))
    return (slice(start, min(start + step, num_pages)) for start in range(0, num_pages, step))


def _extra_seconds(part: slice, page_bytes: int) -> float:
    return (part.stop - part.start) * page_bytes / _SLOWEST_BYTES_PER_SECOND
