"""The store's most frequent calls, sent over the arena's socket.

From Python, a gRPC call crosses a dozen threads. Where waking a thread is slow, as in many virtual machines, it takes
longer than copying 100 MB to a GPU, and a hand-off waits for several in a row.
"""

import socket
import struct
from typing import Any

from google.protobuf.message import Message

from kvrelay.shared.cache.arena_map import GREETING, socket_address
from kvrelay.shared.tracing import request_metadata
from kvrelay.v1 import cache_store_pb2 as pb

METHODS: dict[str, tuple[type[Message], type[Message]]] = {
    "BatchExists": (pb.BatchExistsRequest, pb.BatchExistsResponse),
    "LeaseRead": (pb.LeaseReadRequest, pb.LeaseReadResponse),
    "LeaseWrite": (pb.LeaseWriteRequest, pb.LeaseWriteResponse),
    "CommitWrite": (pb.CommitWriteRequest, pb.CommitWriteResponse),
}
LENGTH = struct.Struct("<I")


class Refused(Exception):
    """The call was at fault, not the store."""


def framed(message: Message) -> bytes:
    data = message.SerializeToString()
    return LENGTH.pack(len(data)) + data


class LocalCaller:
    """Thread-safe. A call has a connection to itself, and one that failed is never used again."""

    def __init__(self, advertised: str) -> None:
        self._address = socket_address(advertised)
        self._idle: list[socket.socket] = []

    def call(self, method: str, request: Message, seconds: float) -> Any:
        """Raises OSError if the store has gone, or is silent for `seconds`."""
        call = pb.LocalCall(method=method, request=request.SerializeToString(), metadata=dict(request_metadata()))
        try:
            connection, is_new = self._idle.pop(), False
        except IndexError:
            connection, is_new = socket.socket(socket.AF_UNIX), True
        try:
            if is_new:
                connection.settimeout(seconds)
                connection.connect(self._address)
                _receive(connection, GREETING.size)
            connection.sendall(framed(call))
            reply = pb.LocalReply.FromString(_receive(connection, *LENGTH.unpack(_receive(connection, LENGTH.size))))
        except OSError:
            connection.close()
            raise
        self._idle.append(connection)
        if reply.refusal:
            raise Refused(reply.refusal)
        return METHODS[method][1].FromString(reply.response)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionResetError("the store closed its socket")
        data += part
    return data
