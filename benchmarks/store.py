"""Measures a store of its own from a client in another process.

python -m benchmarks.store paths [--backend redis://127.0.0.1:6379]    GB/s of each path, and the time of a lease
python -m benchmarks.store scale                                       look-ups and memory at 10,000 and 100,000 pages

The backend is a temporary folder unless one is given. It is emptied of pages.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.server import free_ports
from kvrelay.launcher.group import doomed_group
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.store_client.client import PageEntry, StoreClient
from kvrelay.v1 import cache_store_pb2 as pb
from kvrelay.v1.cache_store_pb2_grpc import CacheStoreServiceStub

RUNS = 3
PAGE_BYTES = (2 << 20) + 64
BATCH_PAGES = 16
NUM_BATCHES = 16

Chain = list[PageEntry]


@dataclass(frozen=True)
class Store:
    """A running store, with one client that maps its arena and one that uses gRPC frames."""

    address: str
    process: psutil.Process
    stub: CacheStoreServiceStub
    arena: StoreClient
    frames: StoreClient

    def flush(self, *tiers: pb.StoreTier) -> None:
        for tier in tiers:
            self.stub.FlushTier(pb.FlushTierRequest(tier=tier))


@contextlib.contextmanager
def running_store(backend: str | None, arena: str = "1GiB", more_flags: str = "") -> Iterator[Store]:
    """Its backend queue is off, so that only durable writes reach the backend and one path runs at a time."""
    with contextlib.ExitStack() as exits:
        backend = backend or Path(exits.enter_context(tempfile.TemporaryDirectory())).as_uri()
        port, http_port = free_ports()
        flags = f"--port {port} --http-port {http_port} --memory-bytes {arena} --backend-queue-bytes 0"
        flags += f" --log-level warning {more_flags}"
        process = subprocess.Popen(
            [sys.executable, "-m", "kvrelay", "cache-store", *flags.split()],
            env=os.environ | {"KVRELAY_BACKEND": backend},
            process_group=exits.enter_context(doomed_group()),
        )
        exits.callback(process.wait)
        exits.callback(process.terminate)
        clients = [StoreClient(f"127.0.0.1:{port}", Dialer(), attach_arena=attach) for attach in (True, False)]
        for client in clients:
            exits.enter_context(contextlib.closing(client)).start(60)
        stub = CacheStoreServiceStub(exits.enter_context(Dialer().channel(f"127.0.0.1:{port}")))
        yield Store(f"127.0.0.1:{port}", psutil.Process(process.pid), stub, *clients)


def new_chains(count: int, length: int) -> list[Chain]:
    all_keys = ([os.urandom(32) for _ in range(length)] for _ in range(count))
    return [list(map(PageEntry, keys, [None, *keys])) for keys in all_keys]


def write(client: StoreClient, chain: Chain, page_bytes: int, durable: bool = False) -> int:
    with client.write(chain, page_bytes, durable=durable) as lease:
        return lease.commit(len(chain))


def read(client: StoreClient, chain: Chain, page_bytes: int) -> int:
    with client.read([entry.key for entry in chain], page_bytes) as pages:
        return len(pages)


def seconds_each(call: Callable[[Chain], int], chains: Sequence[Chain]) -> list[float]:
    seconds = []
    for chain in chains:
        started = time.perf_counter()
        count = call(chain)
        seconds.append(time.perf_counter() - started)
        if count != len(chain):
            raise SystemExit(f"the store served only {count} of {len(chain)} pages")
    return seconds


def measure_paths(store: Store) -> dict[str, list[float]]:
    chains = new_chains(NUM_BATCHES, BATCH_PAGES)
    store.flush(pb.STORE_TIER_MEMORY, pb.STORE_TIER_BACKEND)
    seconds = {"gRPC write": seconds_each(lambda chain: write(store.frames, chain, PAGE_BYTES), chains)}
    seconds["gRPC read"] = seconds_each(lambda chain: read(store.frames, chain, PAGE_BYTES), chains)
    seconds["backend write"] = seconds_each(lambda chain: write(store.arena, chain, PAGE_BYTES, True), chains)
    store.flush(pb.STORE_TIER_MEMORY)
    seconds["backend read"] = seconds_each(lambda chain: read(store.arena, chain, PAGE_BYTES), chains)
    seconds["read lease"] = seconds_each(lambda chain: read(store.arena, chain, PAGE_BYTES), chains)
    store.flush(pb.STORE_TIER_MEMORY, pb.STORE_TIER_BACKEND)
    seconds["write lease and commit"] = seconds_each(lambda chain: write(store.arena, chain, PAGE_BYTES), chains)
    return seconds


def report_paths(store: Store) -> None:
    runs = [measure_paths(store) for _ in range(RUNS)]
    print(f"Batches of {BATCH_PAGES} pages of 2 MiB; the median of {RUNS} runs. Files are read from the page cache.")
    for name in runs[0]:
        seconds = statistics.median(statistics.mean(run[name]) for run in runs)
        rate = "" if "lease" in name else f"{BATCH_PAGES * PAGE_BYTES / seconds / 1e9:6.2f} GB/s"
        print(f"{name:<24}{seconds * 1e3:7.2f} ms {rate}")


def report_scale(store: Store) -> None:
    """Time is the store's CPU time. Memory is its own, outside the arena, for a page that is in both tiers."""

    def private_bytes() -> int:
        memory = store.process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def lookup_ms(chains: Sequence[Chain]) -> float:
        sample = random.Random(0).choices(chains, k=1000)
        before = sum(store.process.cpu_times()[:2])
        seconds_each(lambda chain: store.arena.exists([entry.key for entry in chain]).count, sample)
        return (sum(store.process.cpu_times()[:2]) - before) / len(sample) * 1e3

    print(f"{'pages':>8} {'bytes a page':>13} {'100 keys in the arena':>22} {'in the backend':>15}")
    empty_bytes = private_bytes()
    for num_pages in (10_000, 100_000):
        store.flush(pb.STORE_TIER_MEMORY, pb.STORE_TIER_BACKEND)
        chains = new_chains(num_pages // 100, 100)
        seconds_each(lambda chain: write(store.arena, chain, 4000, True), chains)
        per_page, in_memory = (private_bytes() - empty_bytes) / num_pages, lookup_ms(chains)
        store.flush(pb.STORE_TIER_MEMORY)
        print(f"{num_pages:>8,} {per_page:>13.0f} {in_memory:>19.2f} ms {lookup_ms(chains):>12.2f} ms")


def main() -> None:
    reports = {"paths": report_paths, "scale": report_scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", choices=reports)
    parser.add_argument("--backend", metavar="URL")
    flags = parser.parse_args()
    with running_store(flags.backend) as store:
        reports[flags.report](store)


if __name__ == "__main__":
    main()
