"""One connection to the HTTP port: which part of a request it is in, by when it must go on, and what it holds.

aiohttp parses and answers. This watches from outside, through the bytes that arrive and the start and end of each
handler, so it applies to every route however that reads its body.
"""

import asyncio
import contextlib
import socket
import time
from enum import Enum, auto
from typing import Protocol

from aiohttp import StreamReader, web

from kvrelay.shared.rpc.limits import PortLimits
from kvrelay.shared.rpc.wrong_port import WrongPortResponder, starts_http2

# A refused client gets this long to finish sending, since many read no reply before that.
_LINGER_SECONDS = 10.0
# A whole body counts against the budget for this long, in which its handler is expected to have parsed it.
_PARSE_SECONDS = 2.0
# A gRPC client at the wrong port has had its answer long before it has sent this much.
_MAX_WRONG_PORT_BYTES = 128 << 10


class Phase(Enum):
    IDLE = auto()  # The connection is between two requests.
    HEADERS = auto()  # It is new, or a request's headers are arriving.
    BODY = auto()  # A handler is running, and its body is arriving.
    HANDLING = auto()  # A handler is running, and has its whole request. This may last for ever.
    REFUSED = auto()  # The body was refused, and the rest of it is thrown away.
    CLOSED = auto()


class ConnectionOwner(Protocol):
    """What a connection reports to its port."""

    held_bytes: int

    def phase_changed(self, connection: "HttpConnection") -> None: ...

    def held_bytes_changed(self, connection: "HttpConnection", change: int) -> None: ...


class HttpConnection:
    """Owns an accepted socket until it is closed. It belongs to the event loop."""

    def __init__(self, accepted: socket.socket, owner: ConnectionOwner, limits: PortLimits, grpc_port: int) -> None:
        self.phase = Phase.HEADERS
        self.phase_began = time.monotonic()
        # The bytes of a request that is not whole yet, and those of a whole one that may not have been parsed yet.
        self.arriving_bytes = 0
        self._unparsed_bytes = 0
        # What the handler's read of the body raises, once that is refused.
        self.refusal: Exception | None = None
        # This is None during the TLS handshake.
        self.transport: asyncio.Transport | None = None
        self._socket = accepted
        self._owner = owner
        self._limits = limits
        self._grpc_port = grpc_port
        self._deadline = self.phase_began + limits.header_seconds
        self._body: StreamReader | None = None
        self._is_new = True
        self._wrong_port: WrongPortResponder | None = None

    def admit_data(self, data: bytes) -> bool:
        """Sees all bytes before aiohttp does. Returns whether aiohttp should get them."""
        if self.phase in (Phase.REFUSED, Phase.CLOSED):
            return False
        if self._is_new and starts_http2(data):
            self._wrong_port = WrongPortResponder(self._grpc_port)
        self._is_new = False
        if self._wrong_port:
            self._answer_wrong_port(self._wrong_port, data)
            return False
        if self.phase is Phase.IDLE:
            if not data or (self._body and not self._body.is_eof()):
                return True  # aiohttp is throwing away a body that its handler did not read.
            self._body = None
            self._enter(Phase.HEADERS, self._limits.header_seconds)
        elif self.phase is Phase.BODY:
            earned_seconds = len(data) / self._limits.min_body_bytes_per_second
            self._deadline = min(self._deadline + earned_seconds, time.monotonic() + self._limits.body_stall_seconds)
        self._hold(self.arriving_bytes + len(data), self._unparsed_bytes)
        return self.phase not in (Phase.REFUSED, Phase.CLOSED)

    def count_body(self) -> None:
        """Follows aiohttp's parsing, since a compressed body holds more bytes than have arrived."""
        if self.phase is not Phase.BODY:
            return
        num_bytes = max(self.arriving_bytes, self._body.total_bytes if self._body else 0)
        if self._body and not self._body.is_eof():
            self._hold(num_bytes, 0)
            if self._owner.held_bytes > self._limits.upload_bytes / 2:
                self._skip_rest_of_turn()
        else:
            self._enter(Phase.HANDLING, _PARSE_SECONDS)
            self._hold(0, num_bytes)

    def begin_request(self, request: web.Request) -> None:
        if self.phase is not Phase.CLOSED:
            self._body = request.content if request.body_exists else None
            self._enter(Phase.BODY, self._limits.body_stall_seconds)
            self.count_body()

    def end_request(self) -> None:
        if self.phase in (Phase.BODY, Phase.HANDLING):
            self._enter(Phase.IDLE, self._limits.http_idle_seconds)
            self._hold(0, 0)

    def check_deadline(self, now: float) -> None:
        if self.phase is Phase.BODY and self.transport and not self.transport.is_reading():
            # The server has paused the upload, so the wait is not the client's fault.
            self._deadline = now + self._limits.body_stall_seconds
        if now < self._deadline:
            return
        if self.phase is Phase.HANDLING:
            self._hold(self.arriving_bytes, 0)
        elif self.phase is Phase.BODY:
            self.refuse(web.HTTPRequestTimeout(reason="the body stopped arriving, or arrives too slowly"))
        else:
            self.close()

    def refuse(self, error: Exception) -> None:
        """Makes the handler that reads the body raise `error`. Without such a handler, closes the connection."""
        if self.phase is not Phase.BODY or not self._body:
            self.close()
            return
        self.refusal = error
        self.drop_further_data()
        self._body.set_exception(error)

    def drop_further_data(self) -> None:
        """Gives aiohttp nothing more that arrives, and closes the connection once the client has had its reply."""
        if self.phase not in (Phase.REFUSED, Phase.CLOSED):
            self._enter(Phase.REFUSED, _LINGER_SECONDS)
            self._hold(0, 0)

    def close(self) -> None:
        """Does not wait for unsent bytes, since the client may never read them."""
        if self.phase is Phase.CLOSED:
            return
        self.note_closed()
        if self.transport:
            self.transport.abort()
        else:
            with contextlib.suppress(OSError):  # The client may have gone already.
                self._socket.shutdown(socket.SHUT_RDWR)

    def note_closed(self) -> None:
        self._body = None
        self._enter(Phase.CLOSED, 0)
        self._hold(0, 0)

    def _enter(self, phase: Phase, seconds: float) -> None:
        self.phase = phase
        self.phase_began = time.monotonic()
        self._deadline = self.phase_began + seconds
        self._owner.phase_changed(self)

    def _hold(self, arriving_bytes: int, unparsed_bytes: int) -> None:
        """The owner may refuse this very connection before the call returns."""
        change = arriving_bytes + unparsed_bytes - self.arriving_bytes - self._unparsed_bytes
        self.arriving_bytes = arriving_bytes
        self._unparsed_bytes = unparsed_bytes
        if change:
            self._owner.held_bytes_changed(self, change)

    def _skip_rest_of_turn(self) -> None:
        """The loop reads megabytes from each socket in one turn, but a refused body is freed only in the next. So near
        the budget, each connection gets one read a turn."""
        if self.transport and self.transport.is_reading():
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._resume_reading)

    def _resume_reading(self) -> None:
        if self.transport and self.phase is not Phase.CLOSED:
            self.transport.resume_reading()

    def _answer_wrong_port(self, responder: WrongPortResponder, data: bytes) -> None:
        """The connection stays in its first phase, so it is closed when the time for headers is up."""
        assert self.transport
        try:
            self.transport.write(responder.feed(data))
        except ValueError:
            self.close()
            return
        if self.arriving_bytes + len(data) > _MAX_WRONG_PORT_BYTES:
            self.close()
        else:
            self._hold(self.arriving_bytes + len(data), 0)
