"""Measures a store of its own from a client in another process.

python -m benchmarks.store paths [--backend redis://127.0.0.1:6379]    GB/s of each path, and the time of a lease
python -m benchmarks.store scale                                       look-ups and memory at 10,000 and 100,000 pages

A backend that is given is emptied of pages. Without one, it is a temporary folder, and `paths` starts a Redis as well.
`paths` compares files with `dd`, and a single Redis without TLS with `redis-benchmark`.
"""

import argparse
import contextlib
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import psutil
import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from benchmarks.server import free_ports
from benchmarks.store_references import (
    Concurrency,
    Seconds,
    Workload,
    time_bare_reads,
    time_bare_writes,
    time_dd,
    time_redis_benchmark,
)
from kvrelay.launcher.group import doomed_group
from kvrelay.services.cache_store.backends.parallel import READ_THREADS, WRITE_THREADS
from kvrelay.services.cache_store.breaker import batch_pages
from kvrelay.services.cache_store.write_behind import CALL_BYTES
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.store_client.client import PageEntry, StoreClient
from kvrelay.v1 import cache_store_pb2 as pb
from kvrelay.v1.cache_store_pb2_grpc import CacheStoreServiceStub

RUNS = 3
PAGE_BYTES = (2 << 20) + 64
BATCH_PAGES = 16
NUM_BATCHES = 8
# A worker moves this many pages in one call to the store.
BACKEND_BATCH_PAGES = 64
BACKEND_BATCHES = 4
BACKEND_RUNS = 5
# The store's loader has so many calls to the backend under way.
READ_CALLS = 4
TARGET_RATIO = 0.6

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


def measure_arena(store: Store) -> dict[str, list[float]]:
    chains = new_chains(NUM_BATCHES, BATCH_PAGES)
    store.flush(pb.STORE_TIER_MEMORY)
    seconds = {"gRPC write": seconds_each(lambda chain: write(store.frames, chain, PAGE_BYTES), chains)}
    seconds["gRPC read"] = seconds_each(lambda chain: read(store.frames, chain, PAGE_BYTES), chains)
    seconds["read lease"] = seconds_each(lambda chain: read(store.arena, chain, PAGE_BYTES), chains)
    store.flush(pb.STORE_TIER_MEMORY)
    seconds["write lease and commit"] = seconds_each(lambda chain: write(store.arena, chain, PAGE_BYTES), chains)
    return seconds


def report_arena(store: Store) -> None:
    runs = [measure_arena(store) for _ in range(RUNS)]
    print(f"Batches of {BATCH_PAGES} pages of 2 MiB; the median of {RUNS} runs.")
    for name in runs[0]:
        seconds = statistics.median(statistics.mean(run[name]) for run in runs)
        rate = "" if "lease" in name else f"{BATCH_PAGES * PAGE_BYTES / seconds / 1e9:6.2f} GB/s"
        print(f"{name:<24}{seconds * 1e3:7.2f} ms {rate}")


def backend_workload() -> Workload:
    """The concurrency is what the store uses for one caller's batch."""
    pages_per_read = batch_pages(PAGE_BYTES)
    return Workload(
        page_bytes=PAGE_BYTES,
        num_pages=BACKEND_BATCHES * BACKEND_BATCH_PAGES,
        writes=Concurrency(WRITE_THREADS, math.ceil(CALL_BYTES // PAGE_BYTES / WRITE_THREADS)),
        reads=Concurrency(READ_CALLS * READ_THREADS, math.ceil(pages_per_read / READ_THREADS)),
    )


def time_backend(store: Store) -> Seconds:
    """From the client's first call to its last reply, so leases, look-ups and calls to the store all count."""
    chains = new_chains(BACKEND_BATCHES, BACKEND_BATCH_PAGES)
    store.flush(pb.STORE_TIER_MEMORY, pb.STORE_TIER_BACKEND)
    writes = seconds_each(lambda chain: write(store.arena, chain, PAGE_BYTES, durable=True), chains)
    store.flush(pb.STORE_TIER_MEMORY)
    reads = seconds_each(lambda chain: read(store.arena, chain, PAGE_BYTES), chains)
    store.flush(pb.STORE_TIER_BACKEND)
    return Seconds(sum(writes), sum(reads))


def reference_for(url: str) -> tuple[str, Callable[[Workload], Seconds]] | None:
    """The program to compare this backend with, if there is one, and how to time it."""
    parts = urlsplit(url)
    if parts.scheme == "file":
        return "dd", partial(time_dd, Path(unquote(parts.path)))
    if parts.scheme == "redis" and shutil.which("redis-benchmark"):
        with redis.Redis.from_url(url) as client:
            if not client.info("cluster")["cluster_enabled"]:
                return "redis-benchmark", partial(time_redis_benchmark, url)
    return None


def report_backend(store: Store, url: str) -> None:
    """The store and the reference take turns. The first round warms both up, and is left out."""
    workload, reference = backend_workload(), reference_for(url)
    own_runs, reference_runs = [], []
    for _ in range(1 + BACKEND_RUNS):
        own_runs.append(time_backend(store))
        if reference:
            reference_runs.append(reference[1](workload))

    def rate(runs: list[Seconds], direction: str) -> float:
        seconds = statistics.median(getattr(run, direction) for run in runs[1:])
        return workload.num_pages * workload.page_bytes / seconds / 1e9

    for direction in Seconds._fields:
        own = rate(own_runs, direction)
        line = f"{urlsplit(url).scheme + ' ' + direction:<12}{own:6.2f} GB/s"
        if reference:
            theirs = rate(reference_runs, direction)
            verdict = "met" if own / theirs >= TARGET_RATIO else "MISSED"
            line += (
                f"  {reference[0]:>15} {theirs:5.2f} GB/s  {own / theirs:5.0%}  target {TARGET_RATIO:.0%}: {verdict}"
            )
        print(line, flush=True)


def report_file_profile(store: Store, folder: Path) -> None:
    """Says where the CPU time of writing a file to the page cache, and of reading it from there, goes."""
    chains, num_pages = new_chains(BACKEND_BATCHES, BACKEND_BATCH_PAGES), BACKEND_BATCHES * BACKEND_BATCH_PAGES

    def cpu_seconds() -> np.ndarray:
        """Of the store's other threads, and of its event loop, which has the first thread."""
        loop = store.process.threads()[0]
        on_loop = loop.user_time + loop.system_time
        return np.array([sum(store.process.cpu_times()[:2]) - on_loop, on_loop])

    def cpu_seconds_a_page(call: Callable[[Chain], int], *emptied: pb.StoreTier) -> np.ndarray:
        total = np.zeros(2)
        for _ in range(BACKEND_RUNS):
            store.flush(*emptied)
            before = cpu_seconds()
            seconds_each(call, chains)
            total += cpu_seconds() - before
        return total / BACKEND_RUNS / num_pages

    writes = cpu_seconds_a_page(
        lambda chain: write(store.arena, chain, PAGE_BYTES, durable=True), pb.STORE_TIER_MEMORY, pb.STORE_TIER_BACKEND
    )
    reads = cpu_seconds_a_page(lambda chain: read(store.arena, chain, PAGE_BYTES), pb.STORE_TIER_MEMORY)
    paths = list(folder.glob("*/*.page"))
    bare_reads = [time_bare_reads(paths, PAGE_BYTES, num_buffers=count) for count in (1, len(paths))]
    store.flush(pb.STORE_TIER_BACKEND)
    bare_writes = [time_bare_writes(folder, PAGE_BYTES, num_pages, in_one_file=as_dd) for as_dd in (True, False)]
    print(f"{'CPU time for a page in a file, µs':<46}write  read")
    names = "bare calls and one buffer, as dd", "bare calls, a buffer and a file for each page", "the store's threads"
    for name, writing, reading in zip(
        (*names, "the store's event loop"), (*bare_writes, *writes), (*bare_reads, *reads), strict=True
    ):
        print(f"{name:<46}{writing * 1e6:5.0f} {reading * 1e6:5.0f}")


@contextlib.contextmanager
def running_redis() -> Iterator[str]:
    """Yields the URL of a Redis on loopback that saves nothing."""
    port, _ = free_ports()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with doomed_group() as group, subprocess.Popen(command, stdout=subprocess.DEVNULL, process_group=group) as server:
        try:
            with redis.Redis("127.0.0.1", port, retry=Retry(ConstantBackoff(0.05), 200)) as client:
                client.ping()
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.terminate()


def report_paths(backend: str | None) -> None:
    workload = backend_workload()
    with tempfile.TemporaryDirectory() as folder:
        url = backend or Path(folder).as_uri()
        with running_store(url) as store:
            report_arena(store)
            print(
                f"\n{workload.num_pages} pages of 2 MiB, in batches of {BACKEND_BATCH_PAGES}; the median of"
                f" {BACKEND_RUNS} runs.\nBoth sides write {workload.writes.streams} streams and read"
                f" {workload.reads.streams}. Neither syncs, and files are read from the page cache."
            )
            report_backend(store, url)
            if not backend:
                report_file_profile(store, Path(folder))
    if backend:
        return
    if not shutil.which("redis-server"):
        print("redis-server is not installed, so Redis is left out.")
        return
    with running_redis() as url, running_store(url) as store:
        report_backend(store, url)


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", choices=["paths", "scale"])
    parser.add_argument("--backend", metavar="URL")
    flags = parser.parse_args()
    if flags.report == "paths":
        report_paths(flags.backend)
    else:
        with running_store(flags.backend) as store:
            report_scale(store)


if __name__ == "__main__":
    main()
