"""Connections that go silent while new ones work. gRPC alone takes over a minute, which these tests do not allow."""

import asyncio
import contextlib

import grpc
import pytest

from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.rpc.server import Server
from kvrelay.shared.rpc.settings import ServerSettings
from kvrelay.shared.store_client.admin import AdminMethod, call_store
from kvrelay.v1 import worker_pb2, worker_pb2_grpc
from tests.support.fake_workers import FakeWorker, expected_tokens, until
from tests.support.fleet_rig import fleet_of, read, request, token_ids
from tests.support.programs import free_port
from tests.support.proxy import Direction, Proxy
from tests.support.store import running_store

DIRECTIONS = (Direction.BOTH, Direction.REQUESTS, Direction.REPLIES)


@pytest.mark.parametrize("direction", DIRECTIONS)
async def test_a_front_door_redials_a_silent_worker_and_its_stream_goes_on(direction):
    worker = FakeWorker("decode")
    worker.stop_at = 4
    with Proxy(worker.address) as proxy:
        async with fleet_of(worker, decode=(proxy.address,), heartbeat_timeout=0.75) as fleet:
            (generation,) = fleet.submit([request()])
            before = await read(generation, 4)
            proxy.silence(direction)
            await until(lambda: len(worker.submissions) == 2, seconds=15)
            worker.stop_at = None
            assert token_ids(before + await read(generation)) == expected_tokens(request())
            assert proxy.num_accepted >= 2


async def test_a_worker_redials_a_silent_store_and_keeps_a_sound_connection(tmp_path):
    with running_store(tmp_path) as store, contextlib.ExitStack() as exits:
        *proxies, sound = [exits.enter_context(Proxy(store.address)) for _ in range(len(DIRECTIONS) + 1)]
        clients = []
        for proxy in (*proxies, sound):
            store.address = proxy.address
            clients.append(store.client(attach_arena=False))
        for proxy, direction in zip(proxies, DIRECTIONS, strict=True):
            proxy.silence(direction)
        await until(lambda: all(proxy.num_accepted > 1 for proxy in proxies), seconds=15)
        await until(lambda: all(client.available for client in clients), seconds=15)
        assert sound.num_accepted == 1


class Peer:
    """A service with one call that never ends, and one that answers from its second time on."""

    def __init__(self):
        self.num_open_calls = self.num_flushes = 0

    async def Decode(self, messages, context):
        self.num_open_calls += 1
        try:
            async for _ in messages:
                pass
        finally:
            self.num_open_calls -= 1

    async def flush(self, request, context):
        self.num_flushes += 1
        await until(lambda: self.num_flushes > 1)
        return b"flushed"


@contextlib.asynccontextmanager
async def serving(peer, **options):
    settings = ServerSettings(port=free_port(), http_port=free_port())
    server = Server(settings, **options)
    server.add_service("DecodeService", worker_pb2_grpc.add_DecodeServiceServicer_to_server, peer)
    methods = {AdminMethod.FLUSH.value: grpc.unary_unary_rpc_method_handler(peer.flush)}
    handler = grpc.method_handlers_generic_handler("kvrelay.v1.CacheStoreService", methods)
    server.add_service("CacheStoreService", lambda _, target: target.add_generic_rpc_handlers([handler]), peer)
    async with server.listening():
        with Proxy(f"127.0.0.1:{settings.port}") as proxy:
            yield proxy


async def test_a_silent_admin_call_is_made_again_while_pings_keep_a_quiet_call_open():
    peer, quiet_peer = Peer(), Peer()
    async with (
        serving(peer) as proxy,
        serving(quiet_peer) as quiet_proxy,
        Dialer().aio_channel(quiet_proxy.address) as channel,
    ):
        quiet_call = worker_pb2_grpc.DecodeServiceStub(channel).Decode()
        await quiet_call.write(worker_pb2.DecodeRequest())
        flush = asyncio.create_task(call_store(Dialer(), proxy.address, AdminMethod.FLUSH, b"", 20))
        await until(lambda: peer.num_flushes)
        proxy.silence()
        assert await flush == b"flushed"
        await asyncio.sleep(1.5)  # By now the quiet call has seen five pings. A server that minded would allow three.
        assert not quiet_call.done() and quiet_proxy.num_accepted == 1


async def test_a_worker_ends_the_calls_of_a_silent_front_door():
    peer = Peer()
    async with (
        serving(peer, caller_silence_seconds=2) as proxy,
        Dialer().aio_channel(proxy.address, silence_seconds=600) as channel,
    ):
        call = worker_pb2_grpc.DecodeServiceStub(channel).Decode()
        await call.write(worker_pb2.DecodeRequest())
        await until(lambda: peer.num_open_calls)
        proxy.silence()
        await until(lambda: not peer.num_open_calls, seconds=15)
