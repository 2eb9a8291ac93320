"""The gRPC port's limits, made small, and what a gRPC client is told at the HTTP port."""

import asyncio
import contextlib
import errno
import random
from unittest import mock

import grpc
import pytest
from aiohttp import web
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import AsyncClient
from kvrelay.shared.errors import RequestError
from kvrelay.shared.rpc import grpc_limits
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.rpc.limits import PortLimits
from kvrelay.shared.rpc.wrong_port import WrongPortResponder
from tests.shared.rpc.test_server import OK, call, get, on_free_ports, serving, tls_dialer
from tests.support.certificates import Authority
from tests.support.fake_workers import until

FLUSH = "/kvrelay.v1.WorkerService/FlushDevice"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
SETTINGS = b"\0\0\0\4\0\0\0\0\0"
Status = grpc.StatusCode


@contextlib.asynccontextmanager
async def limited(**limits):
    defaults = {"http_connections": 16, "grpc_connections": 16, "upload_bytes": 2000, "sweep_seconds": 0.01}
    settings = on_free_ports()
    async with (
        serving(settings, limits=PortLimits(**defaults | limits), max_request_bytes=1000) as server,
        grpc.aio.insecure_channel(f"127.0.0.1:{settings.port}") as channel,
        asyncio.timeout(60),
    ):
        yield settings, server._call_limits, channel


async def withhold_messages(channel, interceptor, count):
    """Calls that have begun, in this order, and have not sent their message."""
    calls = []
    for _ in range(count):
        before = set(interceptor.waits)
        calls.append(channel.stream_unary(FLUSH)())
        while not set(interceptor.waits) - before:
            await asyncio.sleep(0.005)
    return calls


async def finish(waiting_call):
    await waiting_call.write(b"")
    return await waiting_call.code()


async def test_a_call_that_never_sends_its_message_ends_and_a_long_stream_does_not():
    async with limited(message_seconds=0.5, grpc_idle_seconds=0.1) as (settings, interceptor, channel):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        await watch.read()
        assert await channel.stream_unary(FLUSH)().code() == Status.DEADLINE_EXCEEDED
        assert (watch.done(), interceptor.waits) == (False, {})
        assert await call(settings, Dialer()) == OK


@pytest.mark.parametrize(
    ("messages", "code"),
    [([], Status.INVALID_ARGUMENT), ([b"\xff"], Status.INVALID_ARGUMENT), ([bytes(1001)], Status.RESOURCE_EXHAUSTED)],
)
async def test_a_missing_malformed_or_oversized_message_is_refused(messages, code):
    async with limited() as (_, _, channel):
        assert await channel.stream_unary(FLUSH)(iter(messages)).code() == code
        assert await channel.unary_unary(FLUSH)(b"\x78\x00" * 500).code() == OK


async def test_the_oldest_waiting_call_gives_way():
    async with limited(waiting_calls=3) as (_, interceptor, channel):
        oldest, *others = await withhold_messages(channel, interceptor, 4)
        assert await oldest.code() == Status.RESOURCE_EXHAUSTED
        assert [await finish(other) for other in others] == [OK] * 3


async def test_slow_calls_are_refused_only_when_memory_has_grown_past_the_budget(monkeypatch):
    monkeypatch.setattr(grpc_limits, "resident_bytes", lambda: 0)
    async with limited() as (_, interceptor, channel):
        calls = await withhold_messages(channel, interceptor, 5)
        monkeypatch.setattr(grpc_limits, "resident_bytes", lambda: 2000)
        while min(wait.num_sweeps for wait in interceptor.waits) < 5:
            await asyncio.sleep(0.005)
        assert await finish(calls[0]) == OK
        monkeypatch.setattr(grpc_limits, "resident_bytes", lambda: 2001)
        assert [await each.code() for each in calls[1:3]] == [Status.RESOURCE_EXHAUSTED] * 2
        assert [await finish(each) for each in calls[3:]] == [OK] * 2


async def test_sweeps_go_on_while_the_process_has_no_file_descriptor_left(monkeypatch):
    async with limited() as (_, interceptor, channel):
        (waiting_call,) = await withhold_messages(channel, interceptor, 1)
        monkeypatch.setattr(grpc_limits, "resident_bytes", mock.Mock(side_effect=OSError(errno.EMFILE, "none left")))
        await until(lambda: grpc_limits.resident_bytes.call_count > 1, seconds=10)
        assert await finish(waiting_call) == OK


async def test_health_watches_are_counted_and_checks_still_answer():
    async with limited(open_ended_calls=2) as (_, interceptor, channel):
        stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        watches = [stub.Watch(request), stub.Watch(request)]
        assert all([await watch.read() for watch in watches])
        assert (await stub.Watch(request).code(), await stub.Check(request).code()) == (Status.RESOURCE_EXHAUSTED, OK)
        watches[0].cancel()
        while interceptor._num_open.total() == 2:
            await asyncio.sleep(0.005)
        assert await stub.Watch(request).read()


@pytest.mark.parametrize(
    ("first_bytes", "limit"), [(b"", "handshake_seconds"), (PREFACE + SETTINGS, "grpc_idle_seconds")]
)
async def test_a_silent_connection_is_sent_away(first_bytes, limit):
    async with limited(**{limit: 0.2}) as (settings, _, _):
        reader, writer = await asyncio.open_connection("127.0.0.1", settings.port)
        writer.write(first_bytes)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            await reader.readuntil(b"max_idle")
        writer.close()


async def test_connections_are_counted_and_health_answers_beside_them():
    async with limited(grpc_connections=2) as (settings, _, _):
        held = [await asyncio.open_connection("127.0.0.1", settings.port) for _ in range(2)]
        assert all([await reader.read(1) for reader, _ in held])
        assert await call(settings, Dialer()) == Status.UNAVAILABLE
        assert await get(f"http://127.0.0.1:{settings.http_port}/metrics") == 200
        for _, writer in held:
            writer.close()
        while await call(settings, Dialer()) != OK:
            await asyncio.sleep(0.01)


async def test_a_grpc_client_at_the_http_port_is_told_so():
    async with serving(settings := on_free_ports()), AsyncClient(f"127.0.0.1:{settings.http_port}") as client:
        for _ in range(2):
            with pytest.raises(RequestError, match=rf"HTTP port, not its gRPC port.*\({settings.port}\)"):
                await client.tokenize("hello")


async def test_a_grpc_client_at_the_https_port_is_told_so(tmp_path):
    settings = on_free_ports(**Authority(tmp_path / "authority").issue())
    dialer = tls_dialer(tls_ca=settings.tls_ca)
    async with (
        serving(settings, http=web.Application()),
        dialer.aio_channel(f"127.0.0.1:{settings.http_port}") as channel,
    ):
        assert "HTTP port, not its gRPC port" in await channel.unary_unary(FLUSH)(b"").details()


@pytest.mark.parametrize("seed", range(20))
def test_the_responder_says_the_same_however_the_frames_are_cut(seed):
    rng, data = random.Random(seed), PREFACE
    for _ in range(20):
        payload = rng.randbytes(rng.randrange(40))
        data += len(payload).to_bytes(3, "big") + bytes([rng.randrange(10)]) + rng.randbytes(5) + payload
    cuts = sorted(rng.sample(range(len(data)), 30))
    responder = WrongPortResponder(1)
    replies = [responder.feed(data[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert b"".join(replies) == WrongPortResponder(1).feed(data)
    with pytest.raises(ValueError, match="too long"):
        responder.feed(b"\xff" * 9)
