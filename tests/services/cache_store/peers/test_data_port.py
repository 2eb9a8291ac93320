"""Who may use the data port, whom a store dials, and what a caller can cost."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import psutil
import pytest

from kvrelay.services.cache_store.arena import slot_bytes
from kvrelay.services.cache_store.peers import access, data_port, wire
from kvrelay.services.cache_store.peers.access import Access, advertised_address
from kvrelay.services.cache_store.peers.connection import Connection, Watchdog
from kvrelay.services.cache_store.peers.wire import Request, Verb
from kvrelay.services.cache_store.settings import StoreSettings
from kvrelay.shared.errors import StartupError
from kvrelay.shared.settings import options, split_address
from tests.support.certificates import Authority
from tests.support.peers import FakePeer, set_time_limits, until
from tests.support.programs import free_port
from tests.support.proxy import Proxy
from tests.support.store import PAGE, chain, content, keys_of

KEY = b"k" * 32


@pytest.fixture
def dial():
    """Opens a connection to a host's data port, as a puller would. Its calls block, so they belong on a thread."""
    watchdog = Watchdog()
    with contextlib.ExitStack() as exits:

        async def connect(host, *, greet=True):
            connection = Connection(socket.create_connection(split_address(host.address)), watchdog, 60)
            exits.callback(connection.close)
            if greet:
                await asyncio.to_thread(wire.greet_source, connection, b"", host.address)
            else:
                await asyncio.to_thread(connection.receive, 40)
            return connection

        yield connect
    watchdog.stop()


async def assert_closed(connection, after_bytes=0):
    with pytest.raises(ConnectionError):
        await asyncio.to_thread(connection.receive, after_bytes + 1)
    assert not connection.is_cut


@pytest.mark.parametrize(("secret", "count"), [("right", 3), ("wrong", 0), (None, 0)])
async def test_the_port_needs_the_service_secret(start_host, secret, count):
    source, puller = await start_host(service_secret="right"), await start_host(service_secret=secret)
    source.put(entries := chain("a", 3))
    assert await puller.count(entries, source) == await puller.pull(entries, source) == count


async def test_a_server_without_the_secret_gets_neither_the_secret_nor_a_key(start_host):
    puller, heard = await start_host(service_secret="the-secret"), []

    def greet(connection):
        connection.send(wire.MAGIC + bytes(32))
        heard.append(connection.receive(64))
        connection.send(heard[0][32:])

    with FakePeer(greet=greet) as fake:
        assert await puller.count(chain("a", 3), fake) == 0
    assert b"the-secret" not in heard[0] and not fake.requests


@pytest.mark.parametrize("is_advertised", [True, False])
async def test_a_proof_holds_only_at_the_address_that_was_dialled(start_host, is_advertised):
    port = free_port()
    with Proxy(f"127.0.0.1:{port}") as proxy:
        advertised = proxy.address if is_advertised else None
        source = await start_host(service_secret="s", data_port=port, advertise_address=advertised)
        source.put(entries := chain("a", 3))
        assert await (await start_host(service_secret="s")).pull(entries, proxy) == 3 * is_advertised


async def test_tls_is_used_and_checked_both_ways(start_host, tmp_path, monkeypatch):
    ours, theirs, size = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs"), 300_000
    room, entries = 8 * slot_bytes(size), chain("a", 3)
    source = await start_host(room=room, **ours.issue(), tls_client_auth=True)
    misnamed = await start_host(room=room, **ours.issue(), advertise_address="localhost")
    source.put(entries, size)
    misnamed.put(entries, size)

    async def pull(peer, **settings):
        return await (await start_host(room=room, **settings)).pull(entries, peer, size=size)

    trust = {"tls_ca": ours.issue()["tls_ca"]}
    assert await pull(source, **ours.issue()) == 3
    assert await pull(source, **trust) == await pull(source, **theirs.issue() | trust) == 0
    assert await pull(source, **ours.issue() | {"tls_ca": theirs.issue()["tls_ca"]}) == 0
    assert await pull(misnamed, **ours.issue()) == 0
    set_time_limits(monkeypatch, 0.3)
    assert await pull(source) == 0


async def test_tls_without_client_certificates_needs_the_authority_and_the_secret(start_host, tmp_path, caplog):
    tls = Authority(tmp_path / "ca").issue()
    source = await start_host(**tls, service_secret="right")
    source.put(entries := chain("a", 3))
    for secret, count in (("right", 3), ("wrong", 0)):
        puller = await start_host(tls_ca=tls["tls_ca"], service_secret=secret)
        assert await puller.pull(entries, source) == count
    assert "give it --tls-ca" not in caplog.text
    await start_host(**tls | {"tls_ca": None})
    assert "give it --tls-ca" in caplog.text


def test_a_store_that_strangers_can_call_has_no_peers(tmp_path):
    assert Access.from_settings(StoreSettings(host="0.0.0.0")) is None
    assert Access.from_settings(StoreSettings(peer_transfer=False)) is None
    assert Access.from_settings(StoreSettings()).dials_only_loopback
    assert not Access.from_settings(StoreSettings(host="0.0.0.0", service_secret="s")).dials_only_loopback
    mutual = Authority(tmp_path / "ca").issue() | {"tls_client_auth": True}
    assert not Access.from_settings(StoreSettings(host="0.0.0.0", **mutual)).dials_only_loopback


async def test_a_store_without_peers_dials_nobody(start_host):
    with FakePeer() as fake:
        assert await (await start_host(peer_transfer=False)).pull(chain("a", 1), fake) == fake.num_accepted == 0


def test_without_a_secret_only_loopback_is_dialled(monkeypatch):
    """No name is resolved here, and no connection is made."""
    dialled = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port, type: [(0, 0, 0, "", ("192.0.2.1", port))])
    monkeypatch.setattr(socket, "create_connection", lambda address, seconds: dialled.append(address))
    with pytest.raises(PermissionError, match="--service-secret"):
        Access().dial("elsewhere", 1, 1)
    assert not dialled
    Access(dials_only_loopback=False).dial("elsewhere", 1, 1)
    assert dialled == [("192.0.2.1", 1)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "127.0.0.1:7"),
        ({"host": "::1"}, "[::1]:7"),
        ({"host": "0.0.0.0"}, "192.0.2.9:7"),
        ({"host": "0.0.0.0", "advertise_address": "store-1"}, "store-1:7"),
        ({"advertise_address": "[2001:db8::1]"}, "[2001:db8::1]:7"),
        ({"advertise_address": "proxy:9"}, "proxy:9"),
    ],
)
def test_the_advertised_address(settings, expected, tmp_path, monkeypatch):
    interfaces = {"lo": "127.0.0.1", "docker0": "192.0.2.1", "eth0": "192.0.2.9"}
    by_name = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: by_name)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(interfaces, SimpleNamespace(isup=True)))
    monkeypatch.setattr(access, "_ROUTES", tmp_path / "route")
    (tmp_path / "route").write_text("Iface\tDestination\tGateway\ndocker0\t000200C0\t0\neth0\t00000000\t0\n")
    assert advertised_address(StoreSettings(**settings), 7) == expected


@pytest.mark.parametrize(
    "text", ["", "a:b", "a:0", "::1", "a,b", "http://a", "a b", "a\r", "büro", "a" * 295, "[]", "0.0.0.0", "[::]:7"]
)
def test_a_malformed_advertised_address_is_refused(text):
    [option] = [option for option in options(StoreSettings) if option.name == "advertise_address"]
    with pytest.raises(StartupError, match="HOST or HOST:PORT"):
        option.read(text, option.flag)
    for sound in ("store-1", "192.0.2.1:7", "[2001:db8::1]", "a" * 294):
        assert option.read(sound, option.flag) == sound


@pytest.mark.parametrize(
    "message",
    [
        b"\x09" + Request(Verb.HAS, [KEY]).encode()[1:],
        Request(Verb.HAS, []).encode(),
        Request(Verb.HAS, [b""] * (wire.MAX_KEYS + 1)).encode(),
        Request(Verb.LOAD, [KEY]).encode(),
        Request(Verb.GET, [KEY], PAGE, 0, PAGE + 1).encode(),
        Request(Verb.GET, [KEY], PAGE, 9, 8).encode(),
        Request(Verb.GET, [KEY] * 2, 1 << 30, 0, wire.MAX_GET_BYTES).encode(),
        Request(Verb.DROP, [KEY], end=wire.MAX_HEADER_BYTES + 1).encode(),
    ],
    ids=range(8),
)
async def test_a_request_past_the_limits_ends_only_its_connection(start_host, dial, message):
    source = await start_host()
    source.put(entries := chain("a", 1))
    (connection := await dial(source)).send(message)
    await assert_closed(connection)
    assert await (await start_host()).pull(entries, source) == 1


async def test_a_page_that_is_being_written_is_not_served(start_host):
    source, puller, entries = await start_host(), await start_host(), chain("a", 1)
    [slot] = source.store.reserve(entries, PAGE, 1)
    source.store.memory.view(slot)[:] = content(slot.key)
    assert await puller.pull(entries, source) == 0
    source.store.commit([slot])
    assert await puller.pull(entries, source) == 1


async def test_a_page_keeps_its_slot_until_the_puller_has_read_it(start_host, dial):
    source, entries = await start_host(room=4 * slot_bytes(PAGE)), chain("a", 2)
    source.put(entries)
    connection = await dial(source)
    connection.send(Request(Verb.GET, keys_of(entries), PAGE, 0, PAGE).encode())
    await asyncio.to_thread(wire.receive_parents, connection, 2)
    await source.store.memory.flush()
    for name in "bcd":
        source.put(chain(name, 2))
    assert await asyncio.to_thread(connection.receive, 2 * PAGE) == b"".join(map(content, keys_of(entries)))
    assert len(source.store.memory.pages) == 2
    connection.send(wire.RECEIPT)
    await source.settle()


async def test_a_caller_that_stalls_is_cut_off_at_every_stage(start_host, dial, monkeypatch):
    source, entries = await start_host(), chain("a", 2)
    source.put(entries)
    monkeypatch.setattr(wire, "SEND_SECONDS", 0.2)
    unfinished, unread = await dial(source), await dial(source)
    unfinished.send(Request(Verb.HAS, [KEY]).encode()[:-1])
    unread.send(Request(Verb.GET, keys_of(entries), PAGE, 0, PAGE).encode())
    monkeypatch.setattr(data_port, "IDLE_SECONDS", 0.2)
    idle = await dial(source)
    monkeypatch.setattr(data_port, "HANDSHAKE_SECONDS", 0.5)
    # On a loaded machine, the cut may come before the greeting or the pages have been sent.
    with socket.create_connection(split_address(source.address), 60) as silent, silent.makefile("rb") as stream:
        assert len(await asyncio.to_thread(stream.read)) <= 40
    for connection in (idle, unfinished):
        await assert_closed(connection)
    await assert_closed(unread, after_bytes=4 + 2 * (32 + PAGE))
    await source.settle()


async def test_a_full_port_displaces_strangers_before_peers(start_host, dial, monkeypatch):
    monkeypatch.setattr(data_port, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(data_port, "HANDSHAKE_SECONDS", 120)
    source = await start_host()
    source.put(entries := chain("a", 1))
    known = await dial(source)

    async def known_is_served():
        known.send(Request(Verb.HAS, keys_of(entries)).encode())
        return await asyncio.to_thread(known.receive, 1) == b"\x01"

    assert await known_is_served()
    strangers = [await dial(source, greet=False) for _ in range(6)]
    for stranger in strangers[:4]:
        await assert_closed(stranger)
    assert await known_is_served()
    assert await (await start_host()).pull(entries, source) == 1
    await until(lambda: source.moved_bytes("write") == PAGE, "the source to count what it sent")
