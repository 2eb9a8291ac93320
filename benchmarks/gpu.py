"""Runs the GPU rows through the front door, on random weights, and prints each beside its floor and target.

Each PLAN is one server, in quotes: a shape, its rows (ROW or ROW:RUNS), then any flags for `kvrelay up`.

    python -m benchmarks.gpu "8b single mixed:1 handoff" "8b handoff --prefill-workers 1"
"""

import argparse
import dataclasses
import itertools
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.adapters import write_adapter
from benchmarks.gpu_report import Outcome, describe
from benchmarks.rows import ROWS, Run
from benchmarks.server import BenchmarkError, Server, serve, wait_for_store
from benchmarks.tokenizer import write_tokenizer
from kvrelay.bench import load
from kvrelay.bench.target import TargetError
from kvrelay.bench.workloads import TOKEN_ID_LIMIT, Workloads
from kvrelay.shared.engine.settings import SchedulerSettings
from kvrelay.shared.settings import within

SHAPES = Path(__file__).parent / "shapes"
ALL_PLANS = (
    "llama-3.1-8b single mixed prefill shared poisson handoff interference reuse long burst",
    "llama-3.1-8b agent",
    "llama-3.1-8b mixed top-p penalty logprobs schema",
    "llama-3.1-8b single mixed prefill --deterministic",
    "llama-3.1-8b single mixed prefill handoff interference reuse --prefill-workers 1",
    "llama-3.1-8b mixed reuse --kv-cache-dtype fp8",
    "llama-3.1-8b mixed --speculative ngram",
    "llama-3.1-8b mixed lora",
    "llama-3.1-8b single mixed prefill --quantization fp8",
    "llama-3.1-8b-int4 single mixed prefill",
    "qwen3-30b-a3b single mixed prefill",
    "gpt-oss-20b single mixed prefill",
    "qwen3.5-35b-a3b-fp8 single mixed prefill agent",
    "gemma-4-26b-a4b single mixed",
    "glm-4.7-flash single mixed",
    "qwen3-0.6b single mixed",
    "qwen3-0.6b single mixed --prefill-workers 1",
)
# A smoke run's long prompts stay long enough for a prefill worker, and its pool is too small for `reuse`.
_SMOKE_FLAGS = shlex.split("--device cpu --threads 1 --kv-cache-tokens 8192 --memory-bytes 256MiB")
SMOKE_LENGTH_SCALE = 0.075
_SMOKE_COUNT_SCALE = 0.25
_NUM_ADAPTERS, _ADAPTER_RANK = 8, 16
_LARGE_ARENAS = {"reuse": "88GiB", "agent": "64GiB"}  # Pinning takes time, so only these rows get one.
_FAILURES = (BenchmarkError, TargetError, OSError)


@dataclass(frozen=True)
class Plan:
    """One server, and the rows to run on it."""

    shape: str
    rows: dict[str, int | None]  # Each row has its number of runs, or None for the default.
    flags: list[str]


def parse_plan(text: str) -> Plan:
    name, *words = shlex.split(text) or [""]
    shapes = sorted(folder.name for folder in SHAPES.iterdir())
    matches = [shape for shape in shapes if name in (shape, shape.rpartition("-")[2])]
    if len(matches) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} must start with a shape, one of {', '.join(shapes)}")
    specs = list(itertools.takewhile(lambda word: not word.startswith("--"), words))
    rows: dict[str, int | None] = {}
    for row, colon, runs in (spec.partition(":") for spec in specs or [""]):
        if row not in ROWS or (colon and not (runs.isdecimal() and int(runs))):
            raise argparse.ArgumentTypeError(f"{text!r}: expected ROW or ROW:RUNS, with a row of {', '.join(ROWS)}")
        rows[row] = int(runs) if colon else None
    return Plan(matches[0], rows, words[len(specs) :])


class Benchmark:
    """Runs plans one server at a time. It owns their outcomes, and the report that is rewritten after every run."""

    def __init__(self, options: argparse.Namespace, card: str) -> None:
        self.outcomes: list[Outcome] = []
        self._options = options
        self._card = card
        self._servers: list[dict[str, object]] = []
        self._started = time.monotonic()

    def run(self, plan: Plan) -> None:
        shape = "tiny" if self._options.smoke else plan.shape
        log = self._options.out.with_name(f"{self._options.out.stem}-{len(self._servers) + 1}.log")
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as tokenizer, tempfile.TemporaryDirectory() as adapters:
            write_tokenizer(SHAPES / shape, Path(tokenizer))
            flags = ["--model", str(SHAPES / shape), "--tokenizer", tokenizer, "--load-format", "dummy"]
            for number in range(_NUM_ADAPTERS if "lora" in plan.rows else 0):
                folder = write_adapter(SHAPES / shape, Path(adapters, str(number)), _ADAPTER_RANK, seed=number)
                flags += ["--lora", f"adapter-{number}={folder}"]
            arena = next((size for row, size in _LARGE_ARENAS.items() if row in plan.rows), "32GiB")
            flags += ["--prefill-workers", "0", "--memory-bytes", arena, "--backend-bytes", "32GiB"]
            flags += _SMOKE_FLAGS if self._options.smoke else shlex.split("--device cuda --dtype bfloat16")
            flags += plan.flags
            record: dict[str, object] = {"flags": flags, "log": log.name}
            self._servers.append(record)
            try:
                with serve(flags, log, self._options.start_timeout) as server:
                    record["start_seconds"] = seconds = time.monotonic() - began
                    self._say(f"{shlex.join([shape, *plan.flags])}: ready after {seconds:.0f} s")
                    services = [service for service, _ in server.services()]
                    if "cache-store" in services:
                        num_workers = services.count("prefill") + services.count("decode")
                        wait_for_store(log, num_workers, self._options.start_timeout)
                    self._run_rows(server, shape, plan)
            except _FAILURES as error:
                self.outcomes.append(Outcome(shape, shlex.join(plan.flags), False, "server", error=str(error)))
                self._say(describe(self.outcomes[-1], [], self._card))
                self._save()

    def _run_rows(self, server: Server, shape: str, plan: Plan) -> None:
        served = load.describe(server.settings)
        length_scale, count_scale = (SMOKE_LENGTH_SCALE, _SMOKE_COUNT_SCALE) if self._options.smoke else (1, 1)
        workloads = Workloads(np.random.default_rng(), served.vocab_size or TOKEN_ID_LIMIT, length_scale)
        sizes = argparse.ArgumentParser(allow_abbrev=False)
        sizes.add_argument("--page-size", type=int, default=SchedulerSettings.page_size)
        page_size = sizes.parse_known_args(plan.flags)[0].page_size
        warm_up = workloads.requests([(8192, 2), (128, 16)]) + workloads.requests([(128, 16)] * 8, temperature=0.6)
        server.send(warm_up, timeout=30 * self._options.patience)
        has_prefill = "prefill" in dict(server.services())
        for name, runs in plan.rows.items():
            row, began = ROWS[name], time.monotonic()
            outcome = Outcome(shape, shlex.join(plan.flags), has_prefill, name)
            self.outcomes.append(outcome)
            try:
                for _ in range(runs or self._options.runs or row.runs):
                    run = Run(
                        server, workloads, served.adapters, row.timeout * self._options.patience, page_size, count_scale
                    )
                    outcome.runs.append(row.measure(run))
                    self._save()
            except _FAILURES as error:
                outcome.error = str(error)
            outcome.seconds = time.monotonic() - began
            self._say(describe(outcome, self.outcomes, self._card))
            self._save()

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {text}", flush=True)

    def _save(self) -> None:
        rows = [dataclasses.asdict(outcome) for outcome in self.outcomes]
        report = {"card": self._card, "servers": self._servers, "rows": rows}
        self._options.out.write_text(json.dumps(report, indent=1) + "\n")


def find_card(*, smoke: bool) -> str:
    if smoke:
        return "SMOKE RUN on the CPU, tiny shape and sizes: the figures mean nothing"
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    if not shutil.which(query[0]) or (answer := subprocess.run(query, capture_output=True, text=True)).returncode:
        sys.exit("No NVIDIA GPU was found. --smoke tries the rows on the CPU, and `make bench` has the CPU's figures.")
    return "; ".join(answer.stdout.splitlines())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plans", nargs="*", type=parse_plan, metavar="PLAN", help=f"Rows: {', '.join(ROWS)}.")
    parser.add_argument("--runs", type=within(1), help="Runs of each row that gives no number of its own.")
    parser.add_argument("--out", type=Path, default=Path("results/gpu.json"), help="The servers' logs go beside it.")
    parser.add_argument("--start-timeout", type=float, default=180, help="Seconds that a server may take to start.")
    parser.add_argument("--patience", type=float, default=1, help="Multiplies the rows' time-outs, for slower cards.")
    parser.add_argument("--smoke", action="store_true", help="Try the rows on the CPU, with a tiny shape and sizes.")
    options = parser.parse_args(argv)
    card = find_card(smoke=options.smoke)
    print(card, flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(options, card)
    for plan in options.plans or map(parse_plan, ALL_PLANS):
        benchmark.run(plan)
    print(f"Wrote {options.out} ({card})")
    return 1 if any(outcome.error for outcome in benchmark.outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
