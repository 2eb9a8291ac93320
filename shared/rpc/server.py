"""What every service is: a gRPC port with health and reflection, and an HTTP port with /health and /metrics."""

import asyncio
import contextlib
import errno
import os
import platform
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NoReturn

import grpc
import uvloop
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler

from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.auth import Guard, GuardInterceptor, require_secret
from kvrelay.shared.rpc.channel import MAX_MESSAGE_BYTES, MIN_PING_INTERVAL_MS, keepalive_options, read_pem
from kvrelay.shared.rpc.grpc_limits import LimitInterceptor, connection_options
from kvrelay.shared.rpc.http_port import HttpPort
from kvrelay.shared.rpc.limits import PortLimits, limits_for
from kvrelay.shared.rpc.ready_pipe import ReadySender
from kvrelay.shared.rpc.settings import ServerSettings
from kvrelay.shared.runtime.logs import Logger, configure_logging
from kvrelay.shared.runtime.tasks import exit_on_background_failure, spawn
from kvrelay.shared.runtime.tracing import configure_tracing, flush_spans

log = Logger(__name__)

_HEALTH_POLL_SECONDS = 0.1
# These find callers whose host has gone, and let callers ping between their calls.
_GENTLE_KEEPALIVE = (("grpc.keepalive_time_ms", 30_000), ("grpc.keepalive_permit_without_calls", 1))


def run_service(name: str, settings: ServerSettings, serve: Coroutine[Any, Any, None]) -> None:
    configure_logging(name, settings.log_level, settings.log_format)
    configure_tracing(name, settings.otlp_traces_endpoint)
    exit_on_background_failure()
    uvloop.run(serve)


class Server:
    """Owns a service's two ports, its metrics' registry and its readiness. It belongs to the event loop.

    Create it inside the loop and before any slow work, so that a taken port is reported at once.
    Add services, routes and metrics, set `is_ready`, then serve with `async with server.listening()`.
    """

    def __init__(
        self,
        settings: ServerSettings,
        *,
        guard: Guard | None = None,
        http: web.Application | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        max_request_bytes: int | None = None,
        caller_silence_seconds: float | None = None,
        limits: PortLimits | None = None,
    ) -> None:
        """`guard` defaults to the services' shared secret. An `http` application of one's own is served over TLS
        when gRPC is; the bare health and metrics port never is. `caller_silence_seconds` ends a silent caller's calls
        that soon; it is for servers that only our own services call, since others may mind the pings.
        `max_request_bytes` is a lower `max_message_bytes` for the calls that send just one message."""
        self.is_ready: Callable[[], bool] = lambda: False
        self.why_not_ready: Callable[[], str] = lambda: ""
        self.is_live: Callable[[], bool] | None = None  # Set it to serve /live: whether it can do without a restart.
        self.health_notes: Callable[[], list[str]] = list  # /health has these lines after its first.
        # SIGTERM or SIGINT sets this event, and from then on the service is not ready.
        self.stopping = asyncio.Event()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._settings = settings
        self._limits = limits or limits_for(num_streams=0, upload_bytes=settings.max_upload_bytes)
        self._call_limits = LimitInterceptor(self._limits, max_request_bytes or max_message_bytes)
        self._service_names: list[str] = []
        self._health = health.aio.HealthServicer()
        self._ready_pipe = ReadySender()
        tls = server_tls_context(settings)
        self._http_tls = tls if http is not None else None
        self._http = http if http is not None else web.Application()
        bind(settings.host, settings.port, "--port").close()  # gRPC's own error would not say why.
        self._http_socket = bind(settings.host, settings.http_port, "--http-port")
        keepalive = keepalive_options(caller_silence_seconds) if caller_silence_seconds else _GENTLE_KEEPALIVE
        self._grpc = grpc.aio.server(
            interceptors=[GuardInterceptor(guard or require_secret(settings.service_secret)), self._call_limits],
            options=(
                ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
                ("grpc.max_receive_message_length", max_message_bytes),
                ("grpc.http2.min_ping_interval_without_data_ms", MIN_PING_INTERVAL_MS),
                *keepalive,
                *connection_options(self._limits),
                # By default gRPC cancels calls at random once 1,000 wait for Python. We bound our own queues.
                ("grpc.server.max_pending_requests", 100_000),
                ("grpc.server.max_pending_requests_hard_limit", 100_000),
            ),
        )

    def add_service(self, name: str, add_to_server: Callable[[Any, Any], None], servicer: object) -> None:
        add_to_server(servicer, self._grpc)
        self._service_names.append(f"kvrelay.v1.{name}")

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Serves both ports. Leaving the block ends the calls that remain, so drain inside it."""
        settings = self._settings
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [*self._service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._grpc)
        self._add_grpc_port()
        self._http.router.add_get("/health", self._serve_health)
        if self.is_live:
            self._http.router.add_get("/live", self._serve_liveness)
        self._http.router.add_get("/metrics", make_aiohttp_handler(self.registry))
        http_port = HttpPort(self._http_socket, self._http, self._http_tls, self._limits, settings.port)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stopping.set)
        await self._publish_health()
        await self._grpc.start()
        try:
            async with http_port.serving():
                log.info(
                    "listening", host=settings.host, port=settings.port, http_port=settings.http_port, pid=os.getpid()
                )
                if warning := settings.exposure():
                    log.warning(warning, host=settings.host)
                tasks = [spawn(self._watch_health(), "health"), spawn(self._call_limits.sweep(), "gRPC deadlines")]
                try:
                    yield
                finally:
                    for task in tasks:
                        task.cancel()
                    await self._grpc.stop(grace=0.5)
        finally:
            await asyncio.to_thread(flush_spans)

    def _add_grpc_port(self) -> None:
        settings = self._settings
        address = f"[{settings.host}]:{settings.port}" if ":" in settings.host else f"{settings.host}:{settings.port}"
        try:
            if settings.tls_cert:
                pair = (read_pem(settings.tls_key), read_pem(settings.tls_cert))
                authorities = read_pem(settings.tls_ca) if settings.tls_client_auth else None
                credentials = grpc.ssl_server_credentials([pair], authorities, settings.tls_client_auth)
                self._grpc.add_secure_port(address, credentials)
            else:
                self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {address}: the port is in use; choose another with --port") from None

    def _healthy(self) -> bool:
        return self.is_ready() and not self.stopping.is_set()

    async def _serve_health(self, _: web.Request) -> web.Response:
        notes = "".join(f"{note}\n" for note in self.health_notes())
        if self._healthy():
            return web.Response(text=f"ready\n{notes}")
        reason = self.why_not_ready()
        return web.Response(text=(f"not ready: {reason}\n" if reason else "not ready\n") + notes, status=503)

    async def _serve_liveness(self, _: web.Request) -> web.Response:
        assert self.is_live
        return web.Response(text="live\n") if self.is_live() else web.Response(text="stuck\n", status=503)

    async def _publish_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._service_names):
            await self._health.set(name, statuses.SERVING if self._healthy() else statuses.NOT_SERVING)

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_POLL_SECONDS)
            await self._publish_health()
            if self._healthy():
                self._ready_pipe.send()


def bind(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # To gRPC, :: means IPv4 as well.
        return socket.create_server(
            (host, port), family=family, dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6()
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        advice = _bind_advice(error.errno, port, flag)
        raise StartupError(f"cannot listen on {host}:{port}: {reason.lower()}; {advice}") from None


def _bind_advice(error_number: int | None, port: int, flag: str) -> str:
    if error_number not in (errno.EADDRINUSE, errno.EACCES):
        return "--host must be an address of this machine, or 0.0.0.0 for all of them"
    if error_number == errno.EACCES and port < 1024:
        return f"ports below 1024 need root, so choose another with {flag}"
    advice = f"choose another port with {flag}"
    if error_number == errno.EADDRINUSE:
        advice = f"stop the program that has it (`lsof -i :{port}`), or {advice}"
    if "microsoft" in platform.release().lower():  # This is WSL, which can share its ports with Windows.
        advice += ". Windows also reserves ports: see `netsh interface ipv4 show excludedportrange protocol=tcp`"
    return advice


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would ask on the terminal, which stops a background process, and gRPC could not use the answer."""
    raise StartupError("--tls-key is encrypted; give a key that has no passphrase")


def server_tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    for path in (settings.tls_cert, settings.tls_key, settings.tls_ca):
        read_pem(path)  # OpenSSL would not say which file is missing.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Only a client that cannot speak HTTP/1.1 gets the second. That is a gRPC client, which is then told its mistake.
    context.set_alpn_protocols(["http/1.1", "h2"])
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, _refuse_passphrase)
        if settings.tls_client_auth:
            context.load_verify_locations(settings.tls_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise StartupError(f"cannot use --tls-cert, --tls-key and --tls-ca: {error}") from None
    return context
