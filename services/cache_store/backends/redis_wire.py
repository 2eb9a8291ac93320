"""GET and SET of pages, straight between their buffers and a Redis connection's socket.

redis-py copies a value several times each way, and holds the GIL while it does. So it only connects, authenticates and
parses short replies here. A command that Redis answers with an error has that error as its result.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import redis

from kvrelay.services.cache_store.backends.base import ENVELOPE, Miss, Record, seal, unseal

PAGE_PREFIX = "kvrelay:page:"

_CRLF = b"\r\n"
# How versions 2 and 3 of the protocol say that there is no such key.
_NIL = (b"$-1\r\n", b"_\r\n")
_MAX_LINE_BYTES = 4096
# The socket's time-out applies to each piece that is sent, not to a whole page.
_PIECE_BYTES = 4 << 20
# Copying a page of this size costs less than two more system calls.
_SMALL_PAGE_BYTES = 64 << 10


class Read(NamedTuple):
    key: bytes
    buffer: memoryview


def page_name(key: bytes) -> str:
    return PAGE_PREFIX + key.hex()


def set_pages(pool: redis.ConnectionPool, records: Sequence[Record]) -> list[redis.ResponseError | None]:
    with _borrowed(pool) as connection:
        connection.send_packed_command([piece for record in records for piece in _set_command(record)])
        return [_read_error(connection) for _ in records]


def get_pages(pool: redis.ConnectionPool, reads: Sequence[Read]) -> list[Record | Miss | redis.ResponseError]:
    with _borrowed(pool) as connection:
        connection.send_packed_command(connection.pack_commands(("GET", page_name(read.key)) for read in reads))
        # redis-py has no public way to its socket. The stream buffers only short reads, and ends with these replies.
        with connection._sock.makefile("rb") as stream:
            return [_read_page(stream, read) for read in reads]


@contextlib.contextmanager
def _borrowed(pool: redis.ConnectionPool) -> Iterator[Any]:
    connection = pool.get_connection()
    try:
        yield connection
    except BaseException:
        connection.disconnect()  # Replies may be left unread.
        raise
    finally:
        pool.release(connection)


def _set_command(record: Record) -> Iterator[bytes | memoryview]:
    name, value_bytes = page_name(record.key).encode(), ENVELOPE.size + len(record.data)
    start = b"*3\r\n$3\r\nSET\r\n$%d\r\n%s\r\n$%d\r\n%s" % (len(name), name, value_bytes, seal(record))
    if len(record.data) <= _SMALL_PAGE_BYTES:
        yield b"".join((start, record.data, _CRLF))
        return
    yield start
    for offset in range(0, len(record.data), _PIECE_BYTES):
        yield record.data[offset : offset + _PIECE_BYTES]
    yield _CRLF


def _read_error(connection: Any) -> redis.ResponseError | None:
    try:
        connection.read_response()
    except redis.ResponseError as error:
        return error
    return None


def _read_page(stream: io.BufferedReader, read: Read) -> Record | Miss | redis.ResponseError:
    line = stream.readline(_MAX_LINE_BYTES)
    if not line.endswith(_CRLF):
        raise redis.ConnectionError("Redis's reply broke off")
    if line in _NIL:
        return Miss.ABSENT
    if line.startswith(b"-"):
        return redis.ResponseError(line[1:].decode(errors="replace").strip())
    if not (line.startswith(b"$") and line[1:-2].isdigit()):
        raise redis.InvalidResponse("Redis's reply to GET is not a string")
    value_bytes = int(line[1:])
    envelope = stream.read(min(value_bytes, ENVELOPE.size))
    found = unseal(envelope, value_bytes, read.key, read.buffer)
    unread = value_bytes - len(envelope)
    if isinstance(found, Record):
        unread -= stream.readinto(read.buffer)
    while unread and (skipped := stream.read(min(unread, _PIECE_BYTES))):
        unread -= len(skipped)
    if unread or stream.read(len(_CRLF)) != _CRLF:
        raise redis.ConnectionError("Redis's reply broke off")
    return found
