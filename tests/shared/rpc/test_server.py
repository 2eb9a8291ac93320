import asyncio
import contextlib
import socket
import ssl
from pathlib import Path

import aiohttp
import grpc
import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.shared.errors import StartupError, invalid
from kvrelay.shared.rpc import limits
from kvrelay.shared.rpc.auth import as_status
from kvrelay.shared.rpc.channel import Dialer, channel_credentials
from kvrelay.shared.rpc.server import Server
from kvrelay.shared.rpc.settings import ServerSettings, TlsSettings
from kvrelay.shared.settings import options
from kvrelay.v1 import worker_pb2, worker_pb2_grpc
from tests.support.certificates import Authority
from tests.support.programs import free_port

OK, UNAUTHENTICATED, UNAVAILABLE = grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNAVAILABLE


class Worker(worker_pb2_grpc.WorkerServiceServicer):
    async def FlushDevice(self, request, context):
        return worker_pb2.FlushDeviceResponse()

    async def Watch(self, requests, context):
        yield worker_pb2.WatchResponse()


def on_free_ports(**values):
    return ServerSettings(**{"port": free_port(), "http_port": free_port()} | values)


@contextlib.asynccontextmanager
async def serving(settings, **values):
    server = Server(settings, **values)
    server.add_service("WorkerService", worker_pb2_grpc.add_WorkerServiceServicer_to_server, Worker())
    async with server.listening():
        yield server


async def call(settings, dialer, server_name=None):
    """The status that both a unary and a streaming call end with."""
    async with dialer.aio_channel(f"127.0.0.1:{settings.port}", server_name) as channel:
        stub = worker_pb2_grpc.WorkerServiceStub(channel)
        unary = stub.FlushDevice(worker_pb2.FlushDeviceRequest(), metadata=dialer.metadata, timeout=30)
        stream = stub.Watch([worker_pb2.WatchRequest()], metadata=dialer.metadata, timeout=30)
        with contextlib.suppress(grpc.RpcError):
            [_ async for _ in stream]
        (code,) = {await unary.code(), await stream.code()}
        return code


async def get(url, **values):
    async with aiohttp.ClientSession() as session, session.get(url, **values) as response:
        return response.status


@pytest.fixture
def certify(tmp_path):
    return Authority(tmp_path / "ours").issue


def tls_dialer(**values):
    return Dialer(channel_credentials(TlsSettings(**values)))


async def test_the_secret_guards_all_but_health_and_metrics():
    settings = on_free_ports(service_secret="right")
    async with serving(settings), Dialer().aio_channel(f"127.0.0.1:{settings.port}") as channel:
        assert await call(settings, Dialer.from_settings(settings)) == OK
        assert await call(settings, Dialer()) == UNAUTHENTICATED
        assert await call(settings, Dialer.from_settings(ServerSettings(service_secret="wrong"))) == UNAUTHENTICATED
        assert (await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())).status
        assert await get(f"http://127.0.0.1:{settings.http_port}/metrics") == 200


async def test_both_health_checks_follow_readiness_and_stopping():
    settings, statuses = on_free_ports(), health_pb2.HealthCheckResponse
    url = f"http://127.0.0.1:{settings.http_port}/health"
    async with serving(settings) as server, Dialer().aio_channel(f"127.0.0.1:{settings.port}") as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=30)
        assert ((await watch.read()).status, await get(url)) == (statuses.NOT_SERVING, 503)
        server.is_ready = lambda: True
        assert ((await watch.read()).status, await get(url)) == (statuses.SERVING, 200)
        server.stopping.set()
        assert ((await watch.read()).status, await get(url)) == (statuses.NOT_SERVING, 503)


async def test_tls(certify):
    settings = on_free_ports(**certify())
    trusting = tls_dialer(tls_ca=settings.tls_ca)
    async with serving(settings):
        assert await call(settings, trusting) == OK
        assert await call(settings, trusting, "worker") == OK
        assert await call(settings, trusting, "another-name") == UNAVAILABLE
        assert await call(settings, tls_dialer()) == UNAVAILABLE
        assert await call(settings, Dialer()) == UNAVAILABLE
        assert await get(f"http://127.0.0.1:{settings.http_port}/metrics") == 200


async def test_mutual_tls_on_both_ports(certify, tmp_path):
    settings = on_free_ports(**certify(), tls_client_auth=True)
    client = certify()
    stranger = Authority(tmp_path / "theirs").issue() | {"tls_ca": settings.tls_ca}
    url = f"https://127.0.0.1:{settings.http_port}/metrics"
    async with serving(settings, http=web.Application()):
        assert await call(settings, tls_dialer(**client)) == OK
        assert await call(settings, tls_dialer(tls_ca=settings.tls_ca)) == UNAVAILABLE
        assert await call(settings, tls_dialer(**stranger)) == UNAVAILABLE
        context = ssl.create_default_context(cafile=settings.tls_ca)
        with pytest.raises(aiohttp.ClientError):
            await get(url, ssl=context)
        context.load_cert_chain(client["tls_cert"], client["tls_key"])
        assert await get(url, ssl=context) == 200


async def test_tls_files_that_cannot_work_are_refused_at_start(certify):
    good = certify()
    with pytest.raises(StartupError, match="--tls-key"):
        Server(on_free_ports(**good | {"tls_key": certify()["tls_key"]}))
    with pytest.raises(StartupError, match="together"):
        ServerSettings(tls_cert=good["tls_cert"])
    with pytest.raises(StartupError, match="--tls-ca"):
        ServerSettings(**good | {"tls_ca": None}, tls_client_auth=True)
    with pytest.raises(StartupError, match=r"missing\.pem"):
        Dialer.from_settings(ServerSettings(tls_ca="missing.pem"))
    with pytest.raises(StartupError, match=r"missing\.key"):
        Server(on_free_ports(**good | {"tls_key": "missing.key"}))
    key, locked = Path(good["tls_key"]), serialization.BestAvailableEncryption(b"passphrase")
    secret = serialization.load_pem_private_key(key.read_bytes(), None)
    key.write_bytes(secret.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked))
    with pytest.raises(StartupError, match="--tls-key is encrypted"):
        Server(on_free_ports(**good))


def test_an_empty_host_does_not_mean_every_address():
    host = next(option for option in options(ServerSettings) if option.name == "host")
    assert host.read("[::1]", "--host") == "::1"
    with pytest.raises(StartupError, match="--host: expected an address"):
        host.read("", "--host")


@pytest.mark.parametrize(("field", "flag"), [("port", "--port"), ("http_port", "--http-port")])
async def test_a_taken_port_is_named(field, flag):
    first = on_free_ports()
    port = getattr(first, field)
    async with serving(first):
        with pytest.raises(StartupError, match=f"{port}: address already in use.* {flag}$"):
            Server(on_free_ports(**{field: port}))


async def test_a_port_taken_while_loading_is_not_shared():
    settings = on_free_ports()
    server = Server(settings)
    with socket.create_server(("127.0.0.1", settings.port), reuse_port=True), pytest.raises(StartupError, match="use"):
        async with server.listening():
            await asyncio.sleep(0)


def test_a_low_limit_on_open_files_is_shared_between_the_ports(monkeypatch):
    monkeypatch.setattr(limits, "allow_sockets", lambda count: count)
    assert limits.limits_for(100_000, 0).http_requests >= 100_000
    monkeypatch.setattr(limits, "allow_sockets", lambda count: 800)
    low = limits.limits_for(8192, 0)
    assert (low.http_requests, low.http_connections, low.grpc_connections) == (562, 600, 200)


@pytest.mark.parametrize(
    ("error", "code", "is_shown"),
    [
        (invalid("the cause"), grpc.StatusCode.INVALID_ARGUMENT, True),
        (KeyError("the cause"), grpc.StatusCode.INTERNAL, False),
    ],
)
async def test_a_requests_error_is_shown_and_a_bug_is_only_logged(monkeypatch, caplog, error, code, is_shown):
    async def fail(self, request, context):
        async with as_status(context):
            raise error

    monkeypatch.setattr(Worker, "FlushDevice", fail)
    async with serving(settings := on_free_ports()), Dialer().aio_channel(f"127.0.0.1:{settings.port}") as channel:
        failed = worker_pb2_grpc.WorkerServiceStub(channel).FlushDevice(worker_pb2.FlushDeviceRequest())
        assert await failed.code() == code
        assert ("the cause" in await failed.details(), "the cause" in caplog.text) == (is_shown, not is_shown)
