"""What `dd` and `redis-benchmark` make of a backend's folder or server: the yardsticks of `benchmarks.store paths`."""

import csv
import math
import mmap
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import redis

_TIMEOUT_SECONDS = 120
_KEY_PREFIX = "kvrelay:benchmark:"


class Concurrency(NamedTuple):
    """How many streams move pages at once, and how many pages each is handed at a time."""

    streams: int
    depth: int


@dataclass(frozen=True)
class Workload:
    page_bytes: int
    num_pages: int
    writes: Concurrency
    reads: Concurrency


class Seconds(NamedTuple):
    """The time to write all pages of a workload, and to read them."""

    write: float
    read: float


def time_dd(folder: Path, workload: Workload) -> Seconds:
    """One process a stream and one block a page, through the page cache and with no sync, as the backend does.

    The terms favour dd. It opens one file a stream and not one a page, and its one buffer stays in the CPU's cache.
    """
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        num_files = workload.writes.streams
        written, read = workload.num_pages // num_files, math.ceil(workload.num_pages / workload.reads.streams)
        writes = [["if=/dev/zero", f"of={scratch}/{index}"] for index in range(num_files)]
        reads = [
            [f"if={scratch}/{index}", "of=/dev/null", f"skip={first}"]
            for index in range(num_files)
            for first in range(0, written, read)
        ]

        def seconds(streams: list[list[str]], count: int) -> float:
            started = time.perf_counter()
            common = [f"bs={workload.page_bytes}", f"count={count}", "conv=notrunc"]
            processes = [subprocess.Popen(["dd", *own, *common], stderr=subprocess.DEVNULL) for own in streams]
            if any([process.wait() for process in processes]):  # noqa: C419 - each must be waited for
                raise SystemExit(f"dd failed in {folder}")
            return time.perf_counter() - started

        def net_seconds(streams: list[list[str]], count: int) -> float:
            startup = min(seconds(streams, 0) for _ in range(2))
            return seconds(streams, count) - startup

        return Seconds(write=net_seconds(writes, written), read=net_seconds(reads, read))


def time_bare_reads(paths: list[Path], page_bytes: int, num_buffers: int) -> float:
    """The CPU time of the system call that reads one file, into shared memory such as the arena's."""
    stride = -(-page_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    with mmap.mmap(-1, num_buffers * stride) as memory, memoryview(memory) as view:
        for _ in range(2):  # The first pass faults the memory in.
            seconds = 0.0
            for index, path in enumerate(paths):
                offset = index % num_buffers * stride
                with path.open("rb", buffering=0) as file, view[offset : offset + page_bytes] as buffer:
                    started = time.thread_time()
                    os.readv(file.fileno(), [buffer])
                    seconds += time.thread_time() - started
    return seconds / len(paths)


def time_bare_writes(folder: Path, page_bytes: int, num_pages: int, *, in_one_file: bool) -> float:
    """The CPU time of writing one page: from one buffer onto one file, or from its own buffer to its own file."""
    num_buffers = 1 if in_one_file else num_pages
    with tempfile.TemporaryDirectory(dir=folder) as scratch, memoryview(os.urandom(page_bytes) * num_buffers) as view:
        started = time.thread_time()
        for index in range(num_pages):
            number = index % num_buffers
            with Path(scratch, str(number)).open("ab", buffering=0) as file:
                file.write(view[number * page_bytes : (number + 1) * page_bytes])
        return (time.thread_time() - started) / num_pages


def time_redis_benchmark(url: str, workload: Workload) -> Seconds:
    """One connection a stream. Every SET makes a new key and every GET hits, as the backend's do.

    Pipelining large values can slow the program down, so it runs both with and without, and the faster run counts.
    """
    name, writes, reads = _KEY_PREFIX + "__rand_int__", [], []
    with redis.Redis.from_url(url) as client:
        for write, read in (
            (workload.writes, workload.reads),
            (workload.writes._replace(depth=1), workload.reads._replace(depth=1)),
        ):
            try:
                writes.append(_redis_benchmark(url, workload, write, ["-r", str(1 << 30), "-x", "SET", name]))
                # GET draws from consecutive numbers.
                stored = sorted(set(client.scan_iter(_KEY_PREFIX + "*", count=1000)))
                for number, stored_name in enumerate(stored):
                    client.rename(stored_name, f"{_KEY_PREFIX}{number:012}")
                reads.append(_redis_benchmark(url, workload, read, ["-r", str(len(stored)), "GET", name]))
            finally:
                for stored_name in client.scan_iter(_KEY_PREFIX + "*", count=1000):
                    client.delete(stored_name)
    return Seconds(min(writes), min(reads))


def _redis_benchmark(url: str, workload: Workload, concurrency: Concurrency, arguments: list[str]) -> float:
    """The time by the program's own clock, which leaves out its start."""
    flags = f"-n {workload.num_pages} -c {concurrency.streams} -P {concurrency.depth} --csv".split()
    command = ["redis-benchmark", "-u", url, *flags, *arguments]
    value = b"x" * workload.page_bytes if "-x" in arguments else b""
    done = subprocess.run(command, input=value, capture_output=True, timeout=_TIMEOUT_SECONDS)
    if done.returncode:
        raise SystemExit(f"redis-benchmark failed: {done.stderr.decode(errors='replace')[:200]}")
    # The last row's first column repeats the command, value and all.
    *_, last_row = done.stdout.decode().splitlines()
    requests_per_second = next(csv.reader([last_row.partition('",')[2]]))[0]
    return workload.num_pages / float(requests_per_second)
