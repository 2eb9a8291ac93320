"""Calls over the arena's socket: to a real store, and to a scripted one that answers late or badly."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.shared.store_client.arena_map import GREETING, HAS_MEMFD, socket_address
from kvrelay.shared.store_client.local_calls import LENGTH, LocalCaller, Refused, framed
from kvrelay.v1 import cache_store_pb2 as pb
from tests.support.store import chain, keys_of, put, running_store, tiers

pytestmark = pytest.mark.skipif(not HAS_MEMFD, reason="needs memfd")

LOOK_UP = pb.BatchExistsRequest(keys=keys_of(chain("absent", 2)))
GARBAGE = LENGTH.pack(3) + b"\xff\xff\xff"
ENDLESS = LENGTH.pack(2**32 - 1)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as running:
        yield running
        assert "Traceback" not in running.log_text()


@pytest.fixture
def advertised(store):
    return store.stub.Heartbeat(pb.HeartbeatRequest()).arena_socket


@pytest.fixture
def connection(advertised):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(socket_address(advertised))
        connection.recv(GREETING.size)
        yield connection


def receive(connection, kind):
    return kind.FromString(connection.recv(*LENGTH.unpack(connection.recv(LENGTH.size))))


def found(count):
    return framed(pb.LocalReply(response=pb.BatchExistsResponse(count=count).SerializeToString()))


@pytest.fixture
def scripted(tmp_path_factory):
    """A caller, and a function that starts a call and returns its future and the store's end of its connection."""
    path = str(tmp_path_factory.mktemp("s") / "s")
    with contextlib.ExitStack() as exits:
        pool = exits.enter_context(ThreadPoolExecutor(1))
        listener = exits.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        listener.settimeout(60)
        caller = exits.enter_context(contextlib.closing(LocalCaller(path)))

        def start(seconds=60):
            call = pool.submit(caller.call, "BatchExists", LOOK_UP, seconds)
            connection = exits.enter_context(listener.accept()[0])
            connection.settimeout(60)
            connection.sendall(GREETING.pack(1, 1))
            receive(connection, pb.LocalCall)
            return call, connection

        yield caller, start


def test_a_refusal_gives_its_reason_and_spares_the_next_call(advertised):
    with contextlib.closing(LocalCaller(advertised)) as caller:
        with pytest.raises(Refused, match="32 bytes"):
            caller.call("BatchExists", pb.BatchExistsRequest(keys=[b"short"]), 60)
        with pytest.raises(Refused, match="has not mapped"):
            caller.call("LeaseRead", pb.LeaseReadRequest(), 60)
        assert caller.call("BatchExists", LOOK_UP, 60).in_memory == [False, False]


def test_a_refusal_is_a_miss_and_leaves_the_breaker_closed(store):
    client = store.client()
    assert client.exists([b"short"]).count == 0
    assert put(client, chain("refusal", 2)) == 2


@pytest.mark.parametrize(
    "call",
    [GARBAGE, framed(pb.LocalCall(method="FlushTier")), framed(pb.LocalCall(method="LeaseRead", request=b"\xff"))],
)
def test_the_store_refuses_a_call_that_makes_no_sense(connection, call):
    connection.sendall(call)
    assert receive(connection, pb.LocalReply).refusal
    connection.sendall(framed(pb.LocalCall(method="BatchExists", request=LOOK_UP.SerializeToString())))
    assert receive(connection, pb.LocalReply).response


def test_the_store_hangs_up_on_an_endless_call(connection):
    connection.sendall(ENDLESS)
    assert connection.recv(1) == b""


@pytest.mark.parametrize("reply", [GARBAGE, ENDLESS, framed(pb.LocalReply(response=b"\xff")), found(1)[:-1]])
def test_a_bad_reply_fails_like_a_lost_store(scripted, reply):
    call, connection = scripted[1]()
    connection.sendall(reply)
    connection.shutdown(socket.SHUT_WR)
    assert isinstance(call.exception(), ConnectionError)
    assert connection.recv(1) == b""


def test_a_late_reply_is_not_taken_by_the_next_call(store, advertised):
    put(store.client(), entries := chain("late", 3))
    with contextlib.closing(LocalCaller(advertised)) as caller:
        caller.call("BatchExists", LOOK_UP, 60)
        store.freeze()
        try:
            with pytest.raises(TimeoutError):
                while True:  # the signal takes a moment
                    caller.call("BatchExists", LOOK_UP, 0.05)
        finally:
            store.thaw()
        assert caller.call("BatchExists", pb.BatchExistsRequest(keys=keys_of(entries)), 60).count == 3


def test_a_call_that_outlasts_its_caller_leaves_no_connection(scripted):
    caller, start = scripted
    call, connection = start()
    caller.close()
    connection.sendall(found(2))
    assert call.result().count == 2
    assert connection.recv(1) == b""


def test_a_worker_keeps_the_arena_when_the_sockets_file_is_deleted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with running_store(tmp_path_factory.mktemp("store"), "--socket-dir", folder) as store:
        client = store.client()
        (path,) = folder.iterdir()
        path.unlink()
        assert put(client, entries := chain("a", 3)) == 3
        assert tiers(client, entries) == ["memory"] * 3
        assert client.epoch is not None
