"""The HTTP port's limits, made small, under the event loop that services use."""

import asyncio
import contextlib
import functools
import gzip
import socket
import ssl

import pytest
import uvloop
from aiohttp import StreamReader, web

from kvrelay.shared.rpc import http_connection
from kvrelay.shared.rpc import http_port as http_port_module
from kvrelay.shared.rpc.http_connection import Phase
from kvrelay.shared.rpc.http_port import HttpPort
from kvrelay.shared.rpc.limits import PortLimits
from tests.support.certificates import Authority

KIB = 1024
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


def on_uvloop(test):
    @functools.wraps(test)
    def run(*args, **values):
        uvloop.run(asyncio.wait_for(test(*args, **values), 60))

    return run


def post(length, *headers):
    return "\r\n".join(["POST /upload HTTP/1.1", "Host: x", f"Content-Length: {length}", *headers, "", ""]).encode()


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def status(self):
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
        if "content-length: " in head:
            await self.reader.readexactly(int(head.split("content-length: ")[1].split()[0]))
        return int(head.split()[1])

    async def ask(self, request):
        self.writer.write(request)
        return await self.status()

    async def closed(self):
        with contextlib.suppress(ConnectionError):
            await self.reader.read()


class Rig:
    def __init__(self, tls, limits):
        self.may_finish = asyncio.Event()
        app = web.Application(client_max_size=8 << 20)
        app.add_routes([web.get("/health", self.health), web.get("/stream", self.stream)])
        app.add_routes([web.post("/upload", self.upload)])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._client_tls = server_tls = None
        if tls:
            self._client_tls = ssl.create_default_context(cafile=tls["tls_ca"])
            server_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            server_tls.load_cert_chain(tls["tls_cert"], tls["tls_key"])
        self.port = HttpPort(self._listener, app, server_tls, limits, 50051)
        self.clients = []

    async def health(self, request):
        return web.Response(text="ready")

    async def upload(self, request):
        if "X-Wait" in request.headers:
            await self.may_finish.wait()
        return web.Response(text=str(len(await request.read())))

    async def stream(self, request):
        await (response := web.StreamResponse()).prepare(request)
        await self.may_finish.wait()
        await response.write(b"the end")
        return response

    async def connect(self, first_bytes=b"", handshake=True):
        streams = await asyncio.open_connection(
            *self._listener.getsockname(), ssl=self._client_tls if handshake else None
        )
        self.clients.append(client := Client(*streams))
        client.writer.write(first_bytes)
        return client


@contextlib.asynccontextmanager
async def serving(tls=None, **limits):
    defaults = {"http_connections": 16, "grpc_connections": 16, "upload_bytes": 1024 * KIB, "sweep_seconds": 0.01}
    rig = Rig(tls, PortLimits(**defaults | limits))
    async with rig.port.serving():
        yield rig
        for client in rig.clients:
            client.writer.transport.abort()
        await until(lambda: not (rig.port.busy or rig.port.waiting))
        assert rig.port.held_bytes == 0


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture(params=["plain", "tls"])
def tls(request, tmp_path):
    return Authority(tmp_path / "authority").issue() if request.param == "tls" else None


@pytest.fixture(autouse=True)
def nothing_is_logged_as_an_error(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


@on_uvloop
async def test_headers_time_out_but_streams_and_kept_connections_do_not(tls):
    async with serving(tls, header_seconds=1, body_stall_seconds=1) as rig:
        kept, stream = await rig.connect(HEALTH), await rig.connect(HEALTH.replace(b"health", b"stream"))
        second_request = await rig.connect(HEALTH)
        assert [await client.status() for client in (kept, stream, second_request)] == [200] * 3
        second_request.writer.write(HEALTH[:-2])
        for client in (second_request, await rig.connect(handshake=False), await rig.connect(HEALTH[:-2])):
            await client.closed()
        assert await kept.ask(HEALTH) == 200
        rig.may_finish.set()
        assert await stream.reader.readuntil(b"the end")


@on_uvloop
async def test_a_kept_connection_is_closed_in_the_end():
    async with serving(http_idle_seconds=0.05) as rig:
        client = await rig.connect(HEALTH)
        assert await client.status() == 200
        await client.closed()


@on_uvloop
async def test_a_body_that_stops_or_drips_gets_408_and_a_slow_honest_one_is_served(tls):
    async with serving(tls, body_stall_seconds=1) as rig:
        stopped, dripping = await rig.connect(post(900 * KIB) + bytes(800 * KIB)), await rig.connect(post(900 * KIB))
        honest = await rig.connect(post(70 * KIB))
        for _ in range(70):
            honest.writer.write(bytes(KIB))
            dripping.writer.write(b"x")
            await asyncio.sleep(0.02)
        assert [await client.status() for client in (stopped, dripping, honest)] == [408, 408, 200]


@on_uvloop
async def test_an_upload_that_the_server_has_paused_is_not_cut(tls):
    async with serving(tls, body_stall_seconds=0.3, upload_bytes=8 << 20) as rig:
        paused = await rig.connect(post(4 << 20, "X-Wait: 1") + bytes(4 << 20))
        assert await (await rig.connect(post(1))).status() == 408
        await asyncio.sleep(0.1)
        rig.may_finish.set()
        assert await paused.status() == 200


@on_uvloop
async def test_bodies_that_never_end_give_way_to_one_that_does(tls):
    async with serving(tls) as rig:
        endless = []
        for count in (1, 2, 3):
            endless.append(await rig.connect(post(400 * KIB) + bytes(300 * KIB)))
            await until(lambda count=count: rig.port.held_bytes >= count * 300 * KIB)
        await asyncio.sleep(0.2)
        assert await (await rig.connect(post(200 * KIB) + bytes(200 * KIB))).status() == 200
        assert await endless[0].status() == 429
        assert await endless[2].ask(bytes(100 * KIB)) == 200


@on_uvloop
async def test_a_compressed_body_counts_as_it_is_unpacked():
    async with serving() as rig:
        fitting, bomb = gzip.compress(bytes(900 * KIB)), gzip.compress(bytes(4096 * KIB))
        assert await (await rig.connect(post(len(fitting), "Content-Encoding: gzip") + fitting)).status() == 200
        assert await (await rig.connect(post(len(bomb) + 1, "Content-Encoding: gzip") + bomb)).status() == 429


@pytest.mark.parametrize(
    ("path", "headers", "status"), [(b"upload", [], 413), (b"absent", [], 404), (b"upload", ["Expect: other"], 417)]
)
@on_uvloop
async def test_the_rest_of_a_refused_compressed_body_is_not_unpacked(path, headers, status, monkeypatch):
    monkeypatch.setattr(http_connection, "_LINGER_SECONDS", 1)
    unpacked, feed_data = [], StreamReader.feed_data
    monkeypatch.setattr(
        StreamReader, "feed_data", lambda self, data, *rest: unpacked.append(len(data)) or feed_data(self, data, *rest)
    )
    bomb = gzip.compress(bytes(128 << 20), 1)
    async with serving(upload_bytes=1 << 30) as rig:
        head = post(len(bomb), "Content-Encoding: gzip", *headers).replace(b"upload", path)
        client = await rig.connect(head + bomb + HEALTH)
        assert await client.status() == status
        assert await client.reader.read(1) == b""
    assert 0 < sum(unpacked) < 40 << 20


@on_uvloop
async def test_endless_headers_count_against_the_budget(monkeypatch):
    monkeypatch.setattr(http_port_module, "_GRACE_SECONDS", 0)
    async with serving() as rig:
        headers = HEALTH[:-2] + b"".join(b"X-%d: %s\r\n" % (index, b"x" * 8000) for index in range(100))
        clients = [await rig.connect(headers) for _ in range(2)]
        await next(asyncio.as_completed([client.closed() for client in clients]))
        assert rig.port.held_bytes <= 1024 * KIB


@on_uvloop
async def test_idle_connections_give_way_to_health_but_streams_do_not(tls):
    async with serving(tls) as rig:
        stream = await rig.connect(HEALTH.replace(b"health", b"stream"))
        assert await stream.status() == 200
        idle = [await rig.connect(handshake=False) for _ in range(25)]
        assert await (await rig.connect(HEALTH)).status() == 200
        assert len(rig.port.busy) + len(rig.port.waiting) == 16
        await idle[0].closed()
        rig.may_finish.set()
        assert await stream.reader.readuntil(b"the end")


@on_uvloop
async def test_requests_leave_room_for_health_and_displace_only_uploads():
    async with serving() as rig:
        stream = HEALTH.replace(b"health", b"stream")
        upload = await rig.connect(post(1))
        assert [await (await rig.connect(stream)).status() for _ in range(14)] == [200] * 14
        await asyncio.sleep(http_port_module._GRACE_SECONDS)
        assert (await (await rig.connect(stream)).status(), await upload.status()) == (200, 429)
        last = await rig.connect(stream)
        assert (await last.status(), await last.ask(HEALTH)) == (429, 200)
        assert [connection.phase for connection in rig.port.busy] == [Phase.HANDLING] * 15


@on_uvloop
async def test_a_body_that_its_handler_ignores_holds_nothing():
    async with serving() as rig:
        client = await rig.connect(post(4 << 20).replace(b"upload", b"absent"))
        assert await client.status() == 404
        assert await client.ask(bytes(4 << 20) + HEALTH) == 200
