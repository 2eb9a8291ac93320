"""Services on loopback that a benchmark starts one by one, to stand for several hosts."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu import SHAPES
from benchmarks.server import BenchmarkError, Server, fetch, kill, read_samples, wait_ready
from benchmarks.tokenizer import write_tokenizer
from kvrelay.launcher.group import doomed_group

_PORTS = range(22000, 32000)
# With a model that computes faster than any link, the defaults would rightly never wait for a page.
PATIENT_WORKER, PATIENT_DOOR = ("--prefetch-slack=30",), ("--peer-slack=30",)


@dataclass(frozen=True)
class Service:
    """One process of a cluster."""

    command: str
    process: subprocess.Popen[bytes]
    port: int
    http_port: int
    log: Path

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def metric(self, name: str, **labels: str) -> float:
        return sum(each.value for each in read_samples(self.http_port, name) if labels.items() <= each.labels.items())

    def peer_bytes(self) -> float:
        """What a store has pulled from other stores."""
        return self.metric("kvrelay_store_transfer_bytes_total", path="peer", direction="read")

    def post(self, path: str, body: dict[str, object], timeout: float) -> None:
        url, headers = f"http://127.0.0.1:{self.http_port}{path}", {"Content-Type": "application/json"}
        fetch(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout)

    def as_server(self) -> Server:
        """For a front door."""
        return Server(os.getpid(), self.port)


class Cluster:
    """Owns the processes, which serve random weights of one shape. Each starts as soon as it is added."""

    def __init__(self, shape: str, scratch: Path, logs: Path, group: int, exits: contextlib.ExitStack) -> None:
        self._scratch, self._logs, self._group, self._exits = scratch, logs, group, exits
        self._ports = _free_ports()
        self._services: list[Service] = []
        self._num_workers_by_door: dict[Service, int] = {}
        write_tokenizer(SHAPES / shape, scratch / "tokenizer")
        self._model_flags = [f"--model={SHAPES / shape}", f"--tokenizer={scratch / 'tokenizer'}"]

    def add_store(self, memory_bytes: int, *flags: str) -> Service:
        """Its backend is its own and takes no page, so that every hit is from an arena."""
        backend = (self._scratch / f"pages-{len(self._services)}").as_uri()
        own = [f"--memory-bytes={memory_bytes}", f"--backend={backend}", "--backend-queue-bytes=0"]
        return self._start("cache-store", [*own, *flags])

    def add_worker(self, role: str, store: Service, *flags: str) -> Service:
        return self._start(role, [*self._model_flags, "--load-format=dummy", f"--store={store.address}", *flags])

    def add_door(self, workers: Sequence[Service], *flags: str) -> Service:
        names = []
        for role in ("prefill", "decode"):
            addresses = [worker.address for worker in workers if worker.command == role]
            names.append(f"--{role}={','.join(addresses) or 'none'}")
        door = self._start("tokenizer", [*self._model_flags, *names, "--store=none", *flags])
        self._num_workers_by_door[door] = len(workers)
        return door

    def wait_ready(self, seconds: float) -> None:
        """Waits until each worker has mapped its arena, and pinned it on a GPU, and each door has its workers."""
        deadline = time.monotonic() + seconds
        for service in self._services:
            wait_ready(service.process, service.http_port, service.log, deadline - time.monotonic())
        workers = [service for service in self._services if service.command in ("prefill", "decode")]
        doors = self._num_workers_by_door.items()
        _wait(lambda: all("through the shared arena" in each.log.read_text() for each in workers), "arena", deadline)
        _wait(lambda: all(door.metric("kvrelay_workers", state="ready") == n for door, n in doors), "door", deadline)
        time.sleep(1)  # The next heartbeats bring the stores' addresses.

    def _start(self, command: str, flags: Sequence[str]) -> Service:
        port, http_port = next(self._ports), next(self._ports)
        log = self._logs / f"{len(self._services)}-{command}.log"
        arguments = [sys.executable, "-m", "kvrelay", command, f"--port={port}", f"--http-port={http_port}", *flags]
        with log.open("wb") as output:
            process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=self._group
            )
        self._exits.callback(kill, process)
        self._services.append(Service(command, process, port, http_port, log))
        return self._services[-1]


@contextlib.contextmanager
def cluster_of(shape: str, logs: Path) -> Iterator[Cluster]:
    """Yields an empty cluster, and kills its services afterwards."""
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, doomed_group() as group, contextlib.ExitStack() as exits:
        yield Cluster(shape, Path(scratch), logs, group, exits)


def _free_ports() -> Iterator[int]:
    """Below the range that the kernel hands out, or one store's data port could take the port of a later service."""
    for port in random.sample(_PORTS, len(_PORTS)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


def _wait(condition: Callable[[], bool], what: str, deadline: float) -> None:
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"a worker did not reach its {what} in time; see the logs")
        time.sleep(0.1)
