"""The HTTP port: accepts connections for an aiohttp application, and keeps them from crowding each other out.

When connections or bytes run out, it is not the newcomer that loses but whoever has wasted the most: the connection
that has waited longest without a request, or the upload with the most bytes held for the longest. Requests never take
the last connections, so health checks and scrapes can always get one.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import NoReturn, cast

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.rpc.http_connection import HttpConnection, Phase
from kvrelay.shared.rpc.limits import PortLimits
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn

log = Logger(__name__)

_ALWAYS_SERVED = ("/health", "/live", "/metrics")
# A request of up to this size is never refused for the byte budget.
SMALL_REQUEST_BYTES = 64 << 10
# A connection is not displaced before it has had this long to send its request.
_GRACE_SECONDS = 0.5
_BACKLOG = 4096
_ACCEPTS_PER_TURN = 64
_ACCEPT_PAUSE_SECONDS = 0.05
_WARNING_SECONDS = 60.0


class _Protocol(web.RequestHandler):
    """aiohttp's protocol, which also tells its `connection` what happens."""

    connection: HttpConnection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.connection.transport = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self.connection.admit_data(data):
            super().data_received(data)
            self.connection.count_body()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.connection.note_closed()
        super().connection_lost(exc)


class HttpPort:
    """Owns a bound socket and all connections to it. It belongs to the event loop."""

    def __init__(
        self,
        listener: socket.socket,
        app: web.Application,
        tls: ssl.SSLContext | None,
        limits: PortLimits,
        grpc_port: int,
    ) -> None:
        self.held_bytes = 0
        # The connections on which a handler runs, and the others, the longest waiting first.
        self.busy: set[HttpConnection] = set()
        self.waiting: OrderedDict[HttpConnection, None] = OrderedDict()
        self._listener = listener
        self._tls = tls
        self._limits = limits
        self._grpc_port = grpc_port
        # The connections with large unfinished requests. Only these are refused for the byte budget.
        self._uploads: set[HttpConnection] = set()
        self._next_warning = 0.0
        self._loop = asyncio.get_running_loop()
        self._resume_accepting: asyncio.TimerHandle | None = None
        app.middlewares.insert(0, self._track_request)
        # This comes after the application's own middleware, which checks keys first and gives errors its own shape.
        app.middlewares.append(self._admit_request)
        app.on_response_prepare.append(_drop_unread_compressed_body)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        await self._runner.setup()
        self._listener.listen(_BACKLOG)
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept)
        sweeper = spawn(self._sweep(), "HTTP deadlines")
        try:
            yield
        finally:
            sweeper.cancel()
            if self._resume_accepting:
                self._resume_accepting.cancel()
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
            await self._runner.cleanup()
            for connection in [*self.busy, *self.waiting]:
                connection.close()

    def phase_changed(self, connection: HttpConnection) -> None:
        self.busy.discard(connection)
        self.waiting.pop(connection, None)
        if connection.phase in (Phase.BODY, Phase.HANDLING):
            self.busy.add(connection)
        elif connection.phase is not Phase.CLOSED:
            self.waiting[connection] = None

    def held_bytes_changed(self, connection: HttpConnection, change: int) -> None:
        self.held_bytes += change
        if connection.arriving_bytes > SMALL_REQUEST_BYTES:
            self._uploads.add(connection)
        else:
            self._uploads.discard(connection)
        # Each refusal calls this again, with a negative change.
        while change > 0 and self.held_bytes > self._limits.upload_bytes and (upload := self._most_wasteful_upload()):
            self._warn("it holds too many bytes of requests, and refuses the slowest")
            upload.refuse(RequestError(Code.RESOURCE_EXHAUSTED, "too many large requests are arriving; try again"))

    def _most_wasteful_upload(self) -> HttpConnection | None:
        """A request whose handler is about to start is spared, since only a handler can tell its client why."""
        uploads = (upload for upload in self._uploads if upload.phase is Phase.BODY or _age(upload) > _GRACE_SECONDS)
        return max(uploads, key=lambda upload: upload.arriving_bytes * _age(upload), default=None)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            is_full = len(self.busy) + len(self.waiting) >= self._limits.http_connections
            displaced = next(iter(self.waiting), None) if is_full else None
            if is_full and not (displaced and _age(displaced) > _GRACE_SECONDS):
                self._pause_accepting()
                return
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._warn(f"it cannot accept a connection: {error.strerror}")
                self._pause_accepting()
                return
            if displaced:
                self._warn("it has too many connections, and closes idle ones")
                displaced.close()
            connection = HttpConnection(accepted, self, self._limits, self._grpc_port)
            self.waiting[connection] = None
            spawn(self._connect(accepted, connection), "HTTP handshake")

    def _pause_accepting(self) -> None:
        """New connections wait in the kernel's backlog meanwhile."""
        fd = self._listener.fileno()
        self._loop.remove_reader(fd)
        self._resume_accepting = self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._loop.add_reader, fd, self._accept)

    async def _connect(self, accepted: socket.socket, connection: HttpConnection) -> None:
        server = self._runner.server
        if server is None:  # The port has closed since the connection was accepted.
            accepted.close()
            return
        protocol = _Protocol(
            server,
            loop=self._loop,
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=self._limits.http_idle_seconds,
            read_bufsize=SMALL_REQUEST_BYTES,
        )
        protocol.connection = connection
        handshake_seconds = self._limits.handshake_seconds if self._tls else None
        try:
            accepted.setblocking(False)
            await self._loop.connect_accepted_socket(
                lambda: protocol, accepted, ssl=self._tls, ssl_handshake_timeout=handshake_seconds
            )
        except OSError:  # The client has left, or has failed the TLS handshake.
            connection.note_closed()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._limits.sweep_seconds)
            now = time.monotonic()
            for connection in [*self.busy, *self.waiting]:
                connection.check_deadline(now)

    @web.middleware
    async def _track_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = cast(_Protocol, request.protocol).connection
        connection.begin_request(request)
        response: web.StreamResponse
        try:
            response = await handler(request)
        except RequestError as error:  # An application without middleware of its own has not rendered it.
            response = web.Response(text=f"{error.message}\n", status=429, headers={"Retry-After": "1"})
        except web.HTTPRequestTimeout as error:
            response = web.Response(text=f"{error.reason}\n", status=error.status)
        finally:
            connection.end_request()
        if connection.refusal:
            # The traceback holds the handler's frames, and in them the very bytes that had to be freed.
            connection.refusal.__traceback__ = None
            await _reply_and_linger(request, response)
        return response

    @web.middleware
    async def _admit_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if len(self.busy) > self._limits.http_requests and request.path not in _ALWAYS_SERVED:
            self._warn("it has too many requests, and refuses some")
            refusal = RequestError(Code.RESOURCE_EXHAUSTED, "the server has too many open requests; try again")
            uploading = (connection for connection in self.busy if connection.phase is Phase.BODY)
            slowest = max(uploading, key=_age, default=None)
            if slowest is None or _age(slowest) <= _GRACE_SECONDS:
                raise refusal
            slowest.refuse(refusal)
        return await handler(request)

    def _warn(self, reason: str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            log.warning("the HTTP port is full", reason=reason)


def _age(connection: HttpConnection) -> float:
    return time.monotonic() - connection.phase_began


async def _drop_unread_compressed_body(request: web.Request, response: web.StreamResponse) -> None:
    """To keep the connection, aiohttp would unpack all the rest of it on the event loop, only to throw that away."""
    if request.headers.get("Content-Encoding", "identity") != "identity" and not request.content.is_eof():
        response.force_close()
        response.headers["Connection"] = "close"
        cast(_Protocol, request.protocol).connection.drop_further_data()


async def _reply_and_linger(request: web.Request, response: web.StreamResponse) -> NoReturn:
    """Closing while the client still sends would reset the connection, and could cost the client the reply.

    aiohttp cancels this when the connection closes, which the client or the connection's deadline brings about.
    """
    response.force_close()
    await response.prepare(request)
    await response.write_eof()
    if transport := request.transport:
        transport.resume_reading()
        if transport.can_write_eof():
            transport.write_eof()
    await asyncio.Event().wait()
    raise AssertionError("nobody sets that event")
