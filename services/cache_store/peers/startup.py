"""Starts and stops both sides of a store's dealings with its peers."""

import contextlib
from collections.abc import Iterator

from kvrelay.services.cache_store.peers.access import Access, advertised_address
from kvrelay.services.cache_store.peers.connection import Watchdog
from kvrelay.services.cache_store.peers.data_port import DataPort, ServedStore
from kvrelay.services.cache_store.peers.directory import Directory
from kvrelay.services.cache_store.settings import StoreSettings
from kvrelay.shared.rpc.server import bind
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn

log = Logger(__name__)


@contextlib.contextmanager
def exchanging_pages(settings: StoreSettings, store: ServedStore) -> Iterator[Directory | None]:
    """Serves the data port inside the block, and gives the directory to pull through. None if there may be no peers."""
    if (access := Access.from_settings(settings)) is None:
        yield None
        return
    listener = bind(settings.host, settings.data_port or 0, "--data-port")
    address = advertised_address(settings, listener.getsockname()[1])
    watchdog = Watchdog()
    directory = Directory(address, access, watchdog, settings.peer_sockets, store.counts)
    tasks = [
        spawn(DataPort(listener, address, access, watchdog, store).serve(), "data port"),
        spawn(directory.keep_forgetting(), "expiry of peers"),
    ]
    log.info("data port is ready", address=address, tls=bool(access.server_tls))
    try:
        yield directory
    finally:
        for task in tasks:
            task.cancel()
        directory.close()
        watchdog.stop()
