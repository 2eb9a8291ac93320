"""`kvrelay cache-store`."""

import asyncio
import contextlib
import gc
import os

from prometheus_client import CollectorRegistry

from kvrelay.services.cache_store.arena import open_arena
from kvrelay.services.cache_store.arena_socket import offer_arena, socket_name
from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.breaker import BUDGET_SECONDS
from kvrelay.services.cache_store.peers.startup import exchanging_pages
from kvrelay.services.cache_store.responses.servicer import ResponseServicer
from kvrelay.services.cache_store.servicer import MAX_REQUEST_BYTES, StoreServicer
from kvrelay.services.cache_store.settings import StoreSettings
from kvrelay.services.cache_store.store import Store
from kvrelay.shared.rpc.server import Server, run_service
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.memory import share_one_heap_among_threads
from kvrelay.shared.runtime.metrics import gauge, labelled_gauge, queue_depths
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.shared.settings import format_size
from kvrelay.v1.cache_store_pb2_grpc import add_CacheStoreServiceServicer_to_server

log = Logger(__name__)


def main(settings: StoreSettings) -> None:
    share_one_heap_among_threads()
    run_service("cache-store", settings, _serve(settings))
    os._exit(0)  # An ordinary exit would wait for any thread that is stuck in the backend.


async def _serve(settings: StoreSettings) -> None:
    server = Server(settings, max_request_bytes=MAX_REQUEST_BYTES)
    url = BackendUrl(settings.backend)
    backend = url.open(settings.backend_bytes)
    arena = open_arena(settings.memory_bytes)
    store = Store(arena, backend, url, settings.backend_queue_bytes, server.registry)
    _export_gauges(store, server.registry)
    gc.freeze()  # A full collection pauses every call, so leave it less to walk.
    arena_socket = socket_name(arena, settings.socket_dir)
    servicer = StoreServicer(store, arena_socket)
    with offer_arena(arena_socket, arena, store.holders, servicer), exchanging_pages(settings, store) as directory:
        store.source.directory = directory
        log.info("arena is ready", size=format_size(arena.capacity), socket=arena_socket or "none")
        server.add_service("CacheStoreService", add_CacheStoreServiceServicer_to_server, servicer)
        spawn(store.breaker.keep_probing(), "backend probes")
        spawn(store.write_behind.run(), "write-behind")
        spawn(store.expire_pins_and_leases(), "expiry")
        spawn(ResponseServicer(server, settings).keep_expiring(), "expiry of responses")
        with contextlib.suppress(TimeoutError):  # The arena serves whether the backend is there or not.
            await asyncio.wait_for(store.breaker.closed.wait(), BUDGET_SECONDS)
        server.is_ready = lambda: True
        async with server.listening():
            await server.stopping.wait()
            deadline = asyncio.get_running_loop().time() + settings.drain_seconds
            await store.write_behind.drain(settings.drain_seconds)
        # More pages may have come in while the ports were closing.
        await store.write_behind.drain(deadline - asyncio.get_running_loop().time())
    log.info("stopped", unwritten_pages=len(store.write_behind))


def _export_gauges(store: Store, registry: CollectorRegistry) -> None:
    memory, breaker = store.memory, store.breaker
    depths = {
        "backing_up": lambda: len(store.write_behind),
        "pulling": lambda: store.loader.num_loading + store.fetcher.num_arriving,
    }
    queue_depths(registry, depths)
    for name, help, in_memory, in_backend in (
        ("pages", "Pages in each tier.", lambda: len(memory.pages), lambda: breaker.status.pages),
        ("used_bytes", "Bytes in each tier.", lambda: memory.pages.total_size, lambda: breaker.status.used_bytes),
        (
            "capacity_bytes",
            "Each tier's limit; zero if it has none.",
            lambda: memory.arena.capacity,
            lambda: breaker.status.capacity_bytes,
        ),
    ):
        labelled_gauge(registry, f"kvrelay_store_{name}", help, "tier", {"memory": in_memory, "backend": in_backend})
    held = {"leased": store.holders.leased_pages, "pinned": lambda: len(memory.pins)}
    labelled_gauge(registry, "kvrelay_store_held_pages", "Pages that the arena may not evict.", "state", held)
    gauge(registry, "kvrelay_store_backend_up", "1 unless the backend's breaker is open.", lambda: breaker.available)
