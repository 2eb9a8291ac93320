"""A store on its own, and pages for it whose bytes follow from their keys."""

import contextlib
from hashlib import sha256

from kvrelay.launcher.group import doomed_group
from kvrelay.services.cache_store.backends.base import Record
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.store_client.client import PageEntry, StoreClient
from kvrelay.v1 import cache_store_pb2 as pb
from kvrelay.v1.cache_store_pb2_grpc import CacheStoreServiceStub
from tests.support.programs import wait_until
from tests.support.stack import Process

PAGE = 5000  # bytes; like a real page, no power of two


def chain(name, length):
    keys = [sha256(f"{name}/{index}".encode()).digest() for index in range(length)]
    return [PageEntry(key, parent) for key, parent in zip(keys, [None, *keys], strict=False)]


def keys_of(entries):
    return [key for key, _ in entries]


def content(key, size=PAGE):
    return (key[:31] * (size // 31 + 1))[:size]


def records(entries, size=PAGE):
    return [Record(key, parent, memoryview(content(key, size))) for key, parent in entries]


def put(client, entries, size=PAGE, durable=False):
    """Writes for as long as the store makes progress. Returns how many leading pages it took."""
    done = 0
    while done < len(entries):
        with client.write(entries[done:], size, durable=durable) as lease:
            for entry, buffer in zip(entries[done:], lease.buffers, strict=False):
                if buffer is not None:
                    buffer[:] = content(entry.key, size)
            if not (count := lease.commit(len(lease.buffers))):
                break
            done += count
    return done


def tiers(client, entries, size=PAGE):
    """Reads and checks the leading pages, and returns where each came from."""
    with client.read(keys_of(entries), size) as pages:
        assert all(bytes(page.data) == content(entry.key, size) for page, entry in zip(pages, entries, strict=False))
        return [page.tier for page in pages]


class StoreProcess(Process):
    def __init__(self, folder, group, args, exits):
        super().__init__("cache-store", "store", folder, group, args)
        self._exits = exits
        self.stub = CacheStoreServiceStub(exits.enter_context(Dialer().channel(self.address)))

    def client(self, **options):
        client = self._exits.enter_context(contextlib.closing(StoreClient(self.address, Dialer(), **options)))
        client.start(60)
        return client

    def stats(self):
        return self.stub.GetStoreStats(pb.GetStoreStatsRequest(), wait_for_ready=True, timeout=60)

    def flush(self, tier):
        return self.stub.FlushTier(pb.FlushTierRequest(tier=f"STORE_TIER_{tier.upper()}")).pages

    def wait_written(self):
        wait_until(lambda: not self.stats().backing_up_pages, "the backend's queue to empty")


@contextlib.contextmanager
def running_store(folder, *args, env=None):
    """A ready store with a 32 MiB arena, and files in `folder`/pages, unless `args` say otherwise."""
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as exits:
        defaults = ["--backend", (folder / "pages").as_uri(), "--memory-bytes", "32MiB"]
        store = StoreProcess(folder, exits.enter_context(doomed_group()), [*defaults, *args], exits)
        store.env = env
        exits.callback(store.kill)
        store.start().wait_ready()
        wait_until(lambda: store.stats().store_id, "the store to answer")
        yield store
