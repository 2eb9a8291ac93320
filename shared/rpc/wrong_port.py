"""Telling a gRPC client that it has dialled an HTTP port.

A client prints the status of a call, but nothing that an HTTP/1 server could say. So this speaks just enough HTTP/2
(RFC 9113) to end each call with a status. It never decodes what the client sends, beyond the frames' headers.
"""

import struct
from enum import IntEnum

from kvrelay.shared.errors import Code

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# A frame starts with its length in three bytes, its type, its flags and its stream.
_FRAME_HEADER = struct.Struct(">3sBBI")
_MAX_FRAME_BYTES = 16384
_ACK = _END_STREAM = 0x1
_END_HEADERS = 0x4
_LONGEST_SHORT_STRING = 126


class _Frame(IntEnum):
    HEADERS = 1
    SETTINGS = 4
    PING = 6


def starts_http2(first_bytes: bytes) -> bool:
    """No HTTP/1 method starts with the preface's first three letters."""
    return first_bytes.startswith(_PREFACE[:3])


class WrongPortResponder:
    """Answers one HTTP/2 connection. It does no I/O: `feed` takes the client's bytes and returns the reply's."""

    def __init__(self, grpc_port: int) -> None:
        # Ports are often published under other numbers, so the message says whose number this is.
        message = f"this is kvrelay's HTTP port, not its gRPC port; use the one given by its --port ({grpc_port})"
        self._status = _encode_headers(
            {
                # Under any other HTTP status, Go's clients leave the message out.
                ":status": "200",
                "content-type": "application/grpc",
                "grpc-status": str(Code.UNAVAILABLE.value),
                "grpc-message": message,
            }
        )
        self._unparsed = b""
        self._has_greeted = False

    def feed(self, data: bytes) -> bytes:
        """Raises ValueError if the client does not speak HTTP/2 after all."""
        data = self._unparsed + data
        position = 0
        replies = []
        if not self._has_greeted and len(data) >= len(_PREFACE):
            if not data.startswith(_PREFACE):
                raise ValueError("the preface is wrong")
            self._has_greeted = True
            position = len(_PREFACE)
            replies.append(_frame(_Frame.SETTINGS, 0, 0, b""))
        while self._has_greeted and len(data) - position >= _FRAME_HEADER.size:
            length_bytes, kind, flags, stream = _FRAME_HEADER.unpack_from(data, position)
            length = int.from_bytes(length_bytes, "big")
            if length > _MAX_FRAME_BYTES:
                raise ValueError("a frame is too long")
            start = position + _FRAME_HEADER.size
            if start + length > len(data):
                break
            position = start + length
            replies.append(self._reply_to(kind, flags, stream, data[start:position]))
        self._unparsed = data[position:]
        return b"".join(replies)

    def _reply_to(self, kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        if kind == _Frame.HEADERS:
            return _frame(_Frame.HEADERS, _END_HEADERS | _END_STREAM, stream, self._status)
        if kind == _Frame.SETTINGS and not flags & _ACK:
            return _frame(_Frame.SETTINGS, _ACK, 0, b"")
        if kind == _Frame.PING and not flags & _ACK:
            return _frame(_Frame.PING, _ACK, 0, payload)
        return b""


def _frame(kind: _Frame, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME_HEADER.pack(len(payload).to_bytes(3, "big"), kind, flags, stream) + payload


def _encode_headers(headers: dict[str, str]) -> bytes:
    """HPACK's plainest form (RFC 7541, 6.2.2): a zero byte, then the name and the value, each after its length."""
    encoded = bytearray()
    for name, value in headers.items():
        encoded.append(0)
        for text in (name, value):
            assert len(text) <= _LONGEST_SHORT_STRING, "a longer string's length takes more than one byte"
            encoded += bytes([len(text)]) + text.encode("ascii")
    return bytes(encoded)
