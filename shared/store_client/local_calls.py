"""The store's most frequent calls, sent over the arena's socket.

From Python, a gRPC call crosses a dozen threads. Where waking a thread is slow, as in many virtual machines, it takes
longer than copying 100 MB to a GPU, and a hand-off waits for several in a row.
"""

import contextlib
import socket
import struct
from typing import Any

from google.protobuf.message import DecodeError, Message

from kvrelay.shared.runtime.tracing import request_metadata
from kvrelay.shared.store_client.arena_map import GREETING, socket_address
from kvrelay.v1 import cache_store_pb2 as pb

METHODS: dict[str, tuple[type[Message], type[Message]]] = {
    "BatchExists": (pb.BatchExistsRequest, pb.BatchExistsResponse),
    "LeaseRead": (pb.LeaseReadRequest, pb.LeaseReadResponse),
    "LeaseWrite": (pb.LeaseWriteRequest, pb.LeaseWriteResponse),
    "CommitWrite": (pb.CommitWriteRequest, pb.CommitWriteResponse),
    "ConfirmPages": (pb.ConfirmPagesRequest, pb.ConfirmPagesResponse),
}
LENGTH = struct.Struct("<I")
# This has room for the most keys that a call may name.
_MAX_MESSAGE_BYTES = 32 << 20


class Refused(Exception):
    """The call was at fault, not the store."""


def framed(message: Message) -> bytes:
    data = message.SerializeToString()
    return LENGTH.pack(len(data)) + data


def framed_size(prefix: bytes) -> int:
    [size] = LENGTH.unpack(prefix)
    if size > _MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message claims to have {size} bytes")
    return size


class LocalCaller:
    """Thread-safe. A call has a connection to itself, and one that failed is never used again."""

    def __init__(self, advertised: str) -> None:
        self._address = socket_address(advertised)
        self._idle: list[socket.socket] = []
        self._closed = False

    def call(self, method: str, request: Message, seconds: float) -> Any:
        """Raises OSError if the store has gone, makes no sense, or is silent for `seconds`."""
        call = pb.LocalCall(method=method, request=request.SerializeToString(), metadata=dict(request_metadata()))
        try:
            connection, is_new = self._idle.pop(), False
        except IndexError:
            connection, is_new = socket.socket(socket.AF_UNIX), True
        try:
            if connection.gettimeout() != seconds:  # Setting it is a system call.
                connection.settimeout(seconds)
            if is_new:
                connection.connect(self._address)
                _receive(connection, GREETING.size)
            connection.sendall(framed(call))
            reply = pb.LocalReply.FromString(_receive(connection, framed_size(_receive(connection, LENGTH.size))))
            response = METHODS[method][1].FromString(reply.response)
        except OSError:
            connection.close()
            raise
        except DecodeError:
            connection.close()
            raise ConnectionError("the reply cannot be parsed") from None
        self._idle.append(connection)
        if self._closed:  # A look-up holds no lease, so closing did not wait for this one.
            self.close()
        if reply.refusal:
            raise Refused(reply.refusal)
        return response

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionResetError("the store closed its socket")
        data += part
    return data
