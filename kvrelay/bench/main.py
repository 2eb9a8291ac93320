"""`kvrelay bench`: a warm-up, the timed runs, and the report."""

import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from kvrelay.bench import load
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.summary import count_errors, median, summarize
from kvrelay.bench.table import print_report
from kvrelay.bench.target import Result, ServedModel, TargetError
from kvrelay.bench.trace import read_trace
from kvrelay.bench.workloads import TOKEN_ID_LIMIT, Request, Workload, Workloads
from kvrelay.shared.errors import StartupError


def main(settings: BenchSettings) -> int:
    """Exits with 1 if any request failed."""
    if settings.json and settings.json != "-":
        _write(settings.json, "", mode="a")  # A bad path is found now, and does not cost a whole benchmark.
    try:
        report = _measure(settings)
    except TargetError as error:
        raise StartupError(f"cannot benchmark {settings.url or settings.address}: {error}") from None
    text = json.dumps(report, indent=2)
    if settings.json == "-":
        print(text)
    else:
        print_report(report)
        if settings.json:
            _write(settings.json, text + "\n", mode="w")
    return 1 if report["errors"] else 0


def _measure(settings: BenchSettings) -> dict[str, Any]:
    make = _choose_workload(settings)
    served = load.describe(settings)
    models = settings.model or (served.name,)
    rng = np.random.default_rng(settings.prompt_seed)
    workloads = Workloads(rng, served.vocab_size or TOKEN_ID_LIMIT, settings.length_scale, models)
    runs, failures = [], []
    for number in range(1, settings.runs + 1):
        workload = make(workloads).with_options(settings.sampling_options())
        if settings.rate:
            workload = workloads.with_poisson_arrivals(workload, settings.rate)
        _check_fits(workload, served)
        concurrency = settings.concurrency or workload.concurrency
        if number == 1:
            _prepare(settings, "warm-up", workloads.warm_up(workload.requests), concurrency)
        if workload.untimed:
            _prepare(settings, f"run {number}, filling the cache", workload.untimed, concurrency)
        run = _send(settings, f"run {number} of {settings.runs}", workload.requests, concurrency)
        runs.append(summarize(run, settings.ttft_limit, settings.itl_limit))
        failures += [result for result in run if result.error]
    names = ("workload", "rate", "length_scale", "time_scale", "ttft_limit", "itl_limit")
    report = {name: getattr(settings, name) for name in names} | vars(settings.sampling_options())
    report |= {"server": settings.url or settings.address, "models": models, "concurrency": concurrency}
    return report | {"median": median(runs), "runs": runs, "errors": count_errors(failures)}


def _choose_workload(settings: BenchSettings) -> Callable[[Workloads], Workload]:
    if settings.trace:
        lines = read_trace(settings.trace)[: settings.requests]
        return functools.partial(Workloads.trace, lines=lines, time_scale=settings.time_scale)
    make = getattr(Workloads, settings.workload)
    return functools.partial(make, count=settings.requests) if settings.requests else make


def _check_fits(workload: Workload, served: ServedModel) -> None:
    longest = max(len(request.prompt) + request.output_tokens for request in workload.requests)
    if served.max_model_len and longest > served.max_model_len:
        raise StartupError(
            f"the longest request has {longest} tokens, and the server takes {served.max_model_len}; "
            "shorten them with --length-scale"
        )


def _prepare(settings: BenchSettings, label: str, requests: Sequence[Request], concurrency: int | None) -> None:
    if errors := count_errors(_send(settings, label, requests, concurrency)):
        raise TargetError(f"{label}: {next(iter(errors))}")


def _send(settings: BenchSettings, label: str, requests: Sequence[Request], concurrency: int | None) -> list[Result]:
    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=Console(file=sys.stderr), auto_refresh=False) as bar:
        task = bar.add_task(f"{label:<26}", total=1)

        def show(share: float) -> None:
            bar.update(task, completed=share, refresh=True)

        results = load.send(settings, requests, concurrency, show)
        show(1)
    return results


def _write(path: str, text: str, mode: str) -> None:
    try:
        with Path(path).open(mode) as file:
            file.write(text)
    except OSError as error:
        raise StartupError(f"--json: cannot write {path!r}: {error.strerror}") from None
