"""Stores with data ports inside the test's own event loop, and a faulty peer to set against them."""

import asyncio
import contextlib
import socket
import threading
import time

from prometheus_client import CollectorRegistry

from kvrelay.services.cache_store import page_source
from kvrelay.services.cache_store.arena import Arena, slot_bytes
from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.file import FileBackend
from kvrelay.services.cache_store.memory_tier import PageState
from kvrelay.services.cache_store.page_source import ReadHints
from kvrelay.services.cache_store.peers import data_port, directory, peer, wire
from kvrelay.services.cache_store.peers.connection import Connection, Watchdog
from kvrelay.services.cache_store.peers.startup import exchanging_pages
from kvrelay.services.cache_store.settings import StoreSettings
from kvrelay.services.cache_store.store import Store
from tests.support.store import PAGE, content, keys_of

ROOM = 64 * slot_bytes(PAGE)


def set_time_limits(monkeypatch, seconds):
    """How long a peer may take over an answer or a GET. Whoever reads or looks up waits ten times as long."""
    for module, name in ((peer, "ANSWER_SECONDS"), (directory, "ANSWER_SECONDS"), (wire, "RECEIVE_SECONDS")):
        monkeypatch.setattr(module, name, seconds)
    monkeypatch.setattr(page_source, "BUDGET_SECONDS", 10 * seconds)


def lift_other_time_limits(monkeypatch):
    """Those that `set_time_limits` leaves, and that a loaded machine could exceed."""
    for module, name in ((peer, "_QUEUE_SECONDS"), (data_port, "HANDSHAKE_SECONDS"), (wire, "SEND_SECONDS")):
        monkeypatch.setattr(module, name, 60)


async def until(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited a minute for {what}"
        await asyncio.sleep(0.002)


def addresses(peers):
    return [each if isinstance(each, str) else each.address for each in peers]


class Host:
    """A store, and what a worker would do with it."""

    def __init__(self, store, registry):
        self.store, self.directory, self._registry = store, store.source.directory, registry
        self.address = self.directory.own_address if self.directory else None

    def put(self, entries, size=PAGE):
        pages = self.store.reserve(entries, size, len(entries))
        for page in pages:
            if page.state is PageState.RESERVED:
                self.store.memory.view(page)[:] = content(page.key, size)
        assert self.store.commit(pages) == len(entries)
        for page in pages:
            self.store.memory.release(page)

    async def count(self, entries, *peers):
        return await self.store.exists(keys_of(entries), peers=addresses(peers))

    async def pull(self, entries, *peers, size=PAGE, confirm=True, ahead=()):
        """Reads for as long as pages come, and drops one that is damaged. Returns how many were sound."""
        keys, done = keys_of(entries), 0
        while done < len(keys):
            pages, _ = await self.store.read(keys[done:], size, ReadHints(addresses(peers), keys_of(ahead)))
            copies = [bytes(self.store.memory.view(page)) for page in pages]
            for page in pages:
                self.store.memory.release(page)
            for copy in copies:
                if copy != content(keys[done], size):
                    await self.store.drop(keys[done], copy[:64], keys[done + 1 :])
                    return done
                if confirm:
                    self.store.confirm([keys[done]])
                done += 1
            if not pages:
                break
        return done

    def holds(self, entries):
        return [self.store.memory.pages.get(key) is not None for key in keys_of(entries)]

    def moved_bytes(self, direction):
        labels = {"path": "peer", "direction": direction}
        return self._registry.get_sample_value("kvrelay_store_transfer_bytes_total", labels)

    def is_quiet(self):
        return not self.store.fetcher.num_arriving and not any(page.holds for page in self.store.memory.pages)

    async def settle(self):
        """Waits until no page is arriving or held, and checks that no slot has been lost."""
        memory = self.store.memory
        await until(self.is_quiet, "the transfers to end")
        used_bytes = sum(slot_bytes(page.size) for page in memory.pages)
        await until(lambda: used_bytes + memory.arena.holes.total_size == memory.arena.capacity, "all slots")


@contextlib.asynccontextmanager
async def running_host(folder, *, room=ROOM, has_backend=False, **settings):
    """Without `has_backend`, the backend's breaker stays open."""
    url, arena, registry = folder.as_uri(), Arena(room), CollectorRegistry()
    arena.grow(arena.capacity)
    store = Store(arena, FileBackend(url, 1 << 30), BackendUrl(url), room * has_backend, registry)
    chores = (store.breaker.keep_probing, store.write_behind.run) if has_backend else ()
    tasks = [asyncio.create_task(chore()) for chore in chores]
    if has_backend:
        await store.breaker.closed.wait()
    try:
        with exchanging_pages(StoreSettings(**settings), store) as store.source.directory:
            await asyncio.sleep(0)  # The data port starts to accept.
            yield Host(store, registry)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.sleep(0)


class FakePeer:
    """A data port on loopback that offers every page. `on_get(connection, request)` answers a GET."""

    def __init__(self, on_get=None, *, greet=None):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.on_get = on_get or self.send_sound_pages
        self.greet = greet or (lambda connection: wire.greet_puller(connection, b"", self.address))
        self.requests = []
        self.num_accepted = 0

    def __enter__(self):
        self._watchdog = Watchdog()
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._watchdog.stop()

    @staticmethod
    def send_sound_pages(connection, request):
        wire.send_parents(connection, [None] * len(request.keys), len(request.keys))
        for key in request.keys:
            connection.send(content(key, request.page_bytes)[request.start : request.end])
        connection.receive(1)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection = Connection(self._listener.accept()[0], self._watchdog, 60)
                self.num_accepted += 1
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.prepare(None)
            self.greet(connection)
            while True:
                self.requests.append(request := wire.receive_request(connection, 60))
                if request.verb is wire.Verb.GET:
                    self.on_get(connection, request)
                else:
                    connection.send(b"\x01" * len(request.keys))
