"""A `kvrelay up` of a benchmark's own, with an empty cache."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kvrelay.bench import load
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.summary import count_errors
from kvrelay.bench.target import Result
from kvrelay.bench.workloads import Request
from kvrelay.launcher.group import doomed_group
from kvrelay.shared.rpc.settings import DEFAULT_PORTS

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class BenchmarkError(Exception):
    """A server or a row failed. The others go on."""


class Server:
    """Sends requests to a front door, and reads the metrics and memory of the services that one process has started."""

    def __init__(self, launcher_pid: int, port: int) -> None:
        self.settings = BenchSettings(address=f"127.0.0.1:{port}")
        self._launcher = psutil.Process(launcher_pid)
        self._first_processes = set(self.services())

    def send(self, requests: Sequence[Request], concurrency: int | None = None, timeout: float = 600) -> list[Result]:
        """Fails unless every request does what it should. `timeout` is for all of them together."""
        turns = -(-len(requests) // (concurrency or len(requests)))
        results = load.send(replace(self.settings, request_timeout=timeout / turns), requests, concurrency)
        if errors := count_errors(results):
            raise BenchmarkError(f"{sum(errors.values())} of {len(results)} requests failed: {next(iter(errors))}")
        if ended := self._first_processes - set(self.services()):  # Failover would hide a service's exit.
            self._first_processes = set(self.services())
            raise BenchmarkError(f"{', '.join(service for service, _ in ended)} exited; see the server's log")
        return results

    def services(self) -> Iterator[tuple[str, psutil.Process]]:
        for process in self._launcher.children():
            with contextlib.suppress(psutil.Error):
                if "kvrelay" in (command := process.cmdline()):
                    yield command[command.index("kvrelay") + 1], process

    def worker_metric(self, name: str, label: str) -> Counter[str]:
        """A metric's total over the workers, for each value of the label."""
        totals: Counter[str] = Counter()
        for sample in self._worker_samples(name):
            totals[sample.labels[label]] += int(sample.value)
        return totals

    def worker_total(self, name: str) -> float:
        return sum(sample.value for sample in self._worker_samples(name))

    def http_url(self) -> str:
        """The front door's."""
        port = next(_http_port(service, process) for service, process in self.services() if service == "tokenizer")
        return f"http://127.0.0.1:{port}"

    def private_bytes(self) -> dict[str, int]:
        """Resident memory by service. The arena is left out: it has a fixed size, and would hide a leak."""
        totals: Counter[str] = Counter()
        for service, process in self.services():
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                totals[service] += memory.rss - getattr(memory, "shared", 0)
        return dict(totals)

    def _worker_samples(self, name: str) -> Iterator[Sample]:
        for service, process in self.services():
            if service in ("prefill", "decode"):
                yield from read_samples(_http_port(service, process), name)


def read_samples(http_port: int, name: str) -> Iterator[Sample]:
    for family in text_string_to_metric_families(fetch(f"http://127.0.0.1:{http_port}/metrics")):
        yield from (sample for sample in family.samples if sample.name == name)


@contextlib.contextmanager
def serve(flags: Sequence[str], log: Path, start_seconds: float) -> Iterator[Server]:
    """Yields the server once it is ready, and kills it afterwards: its cache is of no use, so nothing need drain."""
    port, http_port = free_ports()
    with tempfile.TemporaryDirectory() as pages, log.open("wb") as output, doomed_group() as group:
        own = ["--port", str(port), "--http-port", str(http_port), "--backend", Path(pages).as_uri()]
        command = [sys.executable, "-m", "kvrelay", "up", *own, *flags]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=group)
        try:
            wait_ready(process, http_port, log, start_seconds)
            yield Server(process.pid, port)
        finally:
            kill(process)


def wait_ready(process: subprocess.Popen[bytes], http_port: int, log: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            fetch(f"http://127.0.0.1:{http_port}/health")
            return
        time.sleep(0.1)
    cause = f"was not ready after {seconds:g} s" if process.poll() is None else f"exited with {process.returncode}"
    raise BenchmarkError(f"the server {cause}; {log} ends with:\n{log.read_text(errors='replace')[-1500:]}")


def wait_for_store(log: Path, num_workers: int, seconds: float) -> None:
    """Waits until each worker has logged how its pages travel, which it does once it has pinned the arena.

    A large arena can take longer to allocate than the model takes to load. The workers then serve without it at first.
    """
    deadline = time.monotonic() + seconds
    while log.read_bytes().count(b"pages travel") < num_workers:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"the workers had not attached the store after {seconds:g} s; see {log}")
        time.sleep(0.1)


def kill(process: subprocess.Popen[bytes]) -> None:
    """Waits until the services are gone too, since the next server needs their memory."""
    children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.kill()
    process.wait()
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    deadline = time.monotonic() + 60
    while any(map(_holds_memory, children)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _http_port(service: str, process: psutil.Process) -> int:
    flags = dict(word.partition("=")[::2] for word in process.cmdline())
    return int(flags.get("--http-port", DEFAULT_PORTS[service][1]))


def free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def fetch(request: str | urllib.request.Request, timeout: float = 5) -> str:
    with _http.open(request, timeout=timeout) as response:
        return response.read().decode()
