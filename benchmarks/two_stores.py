"""The 8B's `handoff` and `reuse` rows with pages that cross between two stores: `python -m benchmarks.two_stores`.

A prefill worker and a decode worker share one GPU, and each has a store of its own. The stores talk over loopback TCP,
so no network card is involved. Both workers start once: a second front door, which knows only decode, gives the lone
worker's figure.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.cluster import PATIENT_DOOR, PATIENT_WORKER, Cluster, cluster_of
from benchmarks.gpu import SMOKE_LENGTH_SCALE, find_card
from benchmarks.rows import ROWS, Run, settled_pages
from benchmarks.server import BenchmarkError
from kvrelay.bench import load
from kvrelay.bench.summary import Figures
from kvrelay.bench.table import format_tiers
from kvrelay.bench.target import TargetError
from kvrelay.bench.workloads import TOKEN_ID_LIMIT, Request, Workload, Workloads
from kvrelay.shared.engine.settings import SchedulerSettings
from kvrelay.shared.settings import within

HANDOFF_TARGET, REUSE_TARGET = 1.3, 0.5
_PAGE_SIZE = SchedulerSettings.page_size
_DOCUMENT_BYTES = 1040 << 20  # 129 pages of 8 MiB and their headers.
_SMOKE_DOCUMENT_BYTES = 360 << 10
_SMALL_ARENA_DOCUMENTS = 8  # Decode's arena holds only the documents that `reuse` has in flight.
_HANDOFF_RUNS = 5


class TwoStores:
    """Owns the services and the figures. A row raises BenchmarkError if its pages did not come from the peer."""

    def __init__(self, cluster: Cluster, options: argparse.Namespace) -> None:
        self.figures: Figures = {}
        self._options = options
        self._started = time.monotonic()
        if options.smoke:
            document_bytes, door_flags = _SMOKE_DOCUMENT_BYTES, list(PATIENT_DOOR)
            prefill_flags = decode_flags = ["--device=cpu", "--threads=1", "--kv-cache-tokens=8192", *PATIENT_WORKER]
        else:
            document_bytes, door_flags, on_gpu = _DOCUMENT_BYTES, [], ["--device=cuda", "--dtype=bfloat16"]
            prefill_flags, decode_flags = [*on_gpu, "--memory-fraction=0.35"], [*on_gpu, "--memory-fraction=0.55"]
        far_store = cluster.add_store((options.documents + 1) * document_bytes, *options.store_flag)
        self._store = cluster.add_store(_SMALL_ARENA_DOCUMENTS * document_bytes, *options.store_flag)
        prefill = cluster.add_worker("prefill", far_store, *prefill_flags)
        self._decode = cluster.add_worker("decode", self._store, *decode_flags)
        self._door = cluster.add_door([prefill, self._decode], *door_flags)
        lone_door = cluster.add_door([self._decode])
        cluster.wait_ready(options.start_timeout)
        self._say("ready")

        server = self._door.as_server()
        vocab_size = load.describe(server.settings).vocab_size or TOKEN_ID_LIMIT
        workloads = Workloads(np.random.default_rng(), vocab_size, SMOKE_LENGTH_SCALE if options.smoke else 1)
        self._across = Run(server, workloads, (), 60 * options.patience, _PAGE_SIZE, count_scale=1)
        self._lone = replace(self._across, server=lone_door.as_server())

    def handoff(self) -> None:
        row, workloads = ROWS["handoff"], self._across.workloads
        for run in (self._lone, self._across):  # The first long prompt of each worker is not timed.
            run.send(Workload(workloads.requests([(8192, 2), (128, 16)])))
        lone, across = [], []
        for _ in range(_HANDOFF_RUNS):
            settled_pages(self._across.server)
            lone.append(row.figure(self._lone.measure(workloads.handoff())))
            settled_pages(self._across.server)
            with self._from_the_peer():
                across.append(row.figure(row.run(self._across)))
        ratio = statistics.median(across) / statistics.median(lone)
        self.figures["handoff"] = {"lone_ms": lone, "across_ms": across, "ratio": ratio}
        runs = f"ms to first token across {_listed(across)}, lone {_listed(lone)}"
        self._say(f"handoff: {ratio:.3f} times a lone worker's ({runs}); {_verdict(ratio, HANDOFF_TARGET)}")

    def reuse(self) -> None:
        """Warming the documents on the prefill worker is timed too. No round that computes them could be faster."""
        workload = self._across.workloads.reuse(self._options.documents)
        began = time.monotonic()
        with ThreadPoolExecutor(workload.concurrency) as pool:
            list(pool.map(self._warm, workload.untimed))
        computing = time.monotonic() - began
        self._say(f"computing {len(workload.untimed)} documents: {computing:.2f} s")

        before = self._store.peer_bytes()
        with self._from_the_peer():
            figures = self._across.measure(replace(workload, untimed=()))
        gigabytes, seconds = (self._store.peer_bytes() - before) / 1e9, figures["seconds"]
        ratio, tiers = seconds / computing, figures["tokens_by_tier"]
        self.figures["reuse"] = figures | {"computing_seconds": computing, "peer_gigabytes": gigabytes, "ratio": ratio}
        moved = f"{gigabytes:.4g} GB from the peer at {gigabytes / seconds:.3g} GB/s; tokens: {format_tiers(tiers)}"
        self._say(f"reuse: {seconds:.2f} s, {ratio:.3f} of computing ({moved}); {_verdict(ratio, REUSE_TARGET)}")
        first, second = workload.untimed[0].prompt, workload.requests[0].prompt
        common_tokens = int(np.flatnonzero(first != second)[0]) // _PAGE_SIZE * _PAGE_SIZE
        if tiers["memory"] < common_tokens * len(workload.requests):
            raise BenchmarkError("not every document came whole from the peer")

    def _warm(self, request: Request) -> None:
        self._door.post("/admin/warm", {"prompt": request.prompt.tolist()}, self._across.timeout)

    @contextlib.contextmanager
    def _from_the_peer(self) -> Iterator[None]:
        """Checks that decode's store pulled from its peer all that decode loaded in the block."""

        def totals() -> np.ndarray:
            return np.array(
                [self._store.peer_bytes(), self._decode.metric("kvrelay_transfer_bytes_total", direction="pull")]
            )

        before = totals()
        yield
        pulled, loaded = totals() - before
        if not 0 < loaded <= pulled:
            raise BenchmarkError(f"decode loaded {loaded:,.0f} bytes, and its store pulled {pulled:,.0f} from the peer")

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {text}", flush=True)


def _listed(values: list[float]) -> str:
    return " ".join(f"{value:.0f}" for value in values)


def _verdict(ratio: float, target: float) -> str:
    return f"target {target}: {'met' if ratio <= target else 'MISSED'}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=within(1), default=72, help="Of `reuse`. Each takes 1 GiB of host memory.")
    parser.add_argument("--store-flag", action="append", default=[], help="For both stores: --store-flag=--NAME=VALUE.")
    parser.add_argument("--out", type=Path, default=Path("results/two_stores.json"), help="Logs go beside it.")
    parser.add_argument("--start-timeout", type=float, default=180, help="Seconds that the services may take to start.")
    parser.add_argument("--patience", type=float, default=1, help="Multiplies the rows' time-outs, for slower cards.")
    parser.add_argument("--smoke", action="store_true", help="Try the rows on the CPU, with a tiny shape and sizes.")
    options = parser.parse_args(argv)
    card = find_card(smoke=options.smoke)
    print(card, flush=True)
    errors = {}
    with cluster_of("tiny" if options.smoke else "llama-3.1-8b", options.out.with_suffix("")) as cluster:
        benchmark = TwoStores(cluster, options)
        for row in (benchmark.handoff, benchmark.reuse):
            try:
                row()
            except (BenchmarkError, TargetError, OSError) as error:
                errors[row.__name__] = str(error)
                print(f"{row.__name__} FAILED: {error}", flush=True)
            report = {"card": card, "errors": errors, **benchmark.figures}
            options.out.write_text(json.dumps(report, indent=1) + "\n")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
