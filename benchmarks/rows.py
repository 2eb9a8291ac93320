"""The rows of the GPU benchmark: what each sends, and the figures that it is judged by."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from benchmarks.server import BenchmarkError, Server
from kvrelay.bench.sampling import SamplingOptions
from kvrelay.bench.summary import Figures, summarize
from kvrelay.bench.target import Result
from kvrelay.bench.workloads import Workload, Workloads

_POISSON_RATE, _POISSON_REQUESTS = 12, 200
_PAGES = "kvrelay_pages_written_total"
_EXPERTS_TOUCHED = "kvrelay_experts_touched_total", "kvrelay_experts_touched_if_uniform_total"


@dataclass
class Run:
    """What one run of a row has to work with."""

    server: Server
    workloads: Workloads
    adapters: Sequence[str]  # The server has adapters of these names.
    timeout: float  # Each round of requests may take this many seconds.
    page_size: int
    count_scale: float
    new_pages: int = 0  # The run's requests had to compute this many full pages.

    def count(self, requests: int) -> int:
        return max(2, round(requests * self.count_scale))

    def measure(self, workload: Workload) -> Figures:
        return self.summarize(self.send(workload))

    def send(self, workload: Workload) -> list[Result]:
        for requests in filter(None, (workload.untimed, workload.requests)):
            results = self.server.send(requests, workload.concurrency, self.timeout)
            for result in results:
                # The last token is never fed back, so it has no KV.
                computed = result.prompt_tokens - (result.cached_tokens or 0) + result.output_tokens - 1
                self.new_pages += computed // self.page_size
        return results

    def summarize(self, results: Sequence[Result]) -> Figures:
        return summarize(results, self.server.settings.ttft_limit, self.server.settings.itl_limit)


@dataclass(frozen=True)
class Row:
    """What a row sends, and which of the resulting figures it is judged by."""

    run: Callable[[Run], Figures]
    unit: str
    figure: Callable[[Figures], float]
    timeout: float  # It is in seconds, and a few times what an H100 needs for the 8B shape.
    runs: int = 3
    share_of_mixed: float | None = None  # Its target is this share of `mixed` on a server with the same flags.
    other_figures: Mapping[str, Callable[[Figures], float]] = field(default_factory=dict)  # The key is the unit.

    @property
    def is_rate(self) -> bool:
        """Whether more is better. The figures of the other rows are times."""
        return self.unit.endswith("/s")

    def measure(self, run: Run) -> Figures:
        before = run.server.worker_metric(_PAGES, "result")
        touched, if_uniform = map(run.server.worker_total, _EXPERTS_TOUCHED)
        figures = self.run(run)
        pages = settled_pages(run.server) - before
        arrived = pages["stored"] + pages["present"]
        due = max(run.new_pages, pages.total())  # A page that no worker tried to write is in none of their counts.
        share = arrived / due if due else None
        if more_if_uniform := run.server.worker_total(_EXPERTS_TOUCHED[1]) - if_uniform:
            figures["expert_spread"] = (run.server.worker_total(_EXPERTS_TOUCHED[0]) - touched) / more_if_uniform
        return {"figure": self.figure(figures), "pages_in_arena": arrived, "arena_share": share} | figures


def settled_pages(server: Server) -> Counter[str]:
    """Writes follow behind the steps, so the last are counted a little after the last token."""
    deadline = time.monotonic() + 5
    while server.worker_metric("kvrelay_queue_depth", "queue")["writing"] and time.monotonic() < deadline:
        time.sleep(0.05)
    return server.worker_metric(_PAGES, "result")


def _handoff(run: Run) -> Figures:
    figures = run.measure(run.workloads.handoff())
    computed = figures["tokens_by_tier"]["computed"]
    if "prefill" in dict(run.server.services()) and computed > run.page_size:
        raise BenchmarkError(f"decode computed {computed} tokens, more than a page: {figures['tokens_by_tier']}")
    return figures


def _burst(run: Run) -> Figures:
    """Ten times `mixed`, all at once, with the services' memory sampled each second."""
    samples: list[dict[str, int]] = []
    done = threading.Event()

    def sample() -> None:
        samples.append(run.server.private_bytes())
        while not done.wait(1):
            samples.append(run.server.private_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        figures = run.measure(run.workloads.mixed(run.count(2560)))
    finally:
        done.set()
        sampler.join()
    return figures | {"rss_bytes": samples}


def _interference(run: Run) -> Figures:
    """The figures of 32 running streams, while a long prompt arrives every half second."""
    streams = run.workloads.requests([(128, 512)] * run.count(32))
    prompts = run.workloads.prefill(run.count(8)).requests
    arrivals = (0.5 * run.workloads.length_scale * number for number in itertools.count(1))
    results = run.send(Workload(streams + [replace(prompt, arrival=next(arrivals)) for prompt in prompts]))
    return run.summarize(results[: len(streams)]) | {"long_prompts": run.summarize(results[len(streams) :])}


def _lora(run: Run) -> Figures:
    """`mixed`, with its requests taking turns among the adapters."""
    if not run.adapters:
        raise BenchmarkError("the server has no adapters")
    return run.measure(replace(run.workloads, models=run.adapters).mixed(run.count(256)))


def _poisson(run: Run) -> Figures:
    workload = run.workloads.mixed(run.count(_POISSON_REQUESTS))
    return run.measure(run.workloads.with_poisson_arrivals(workload, _POISSON_RATE))


def _mixed_with(options: SamplingOptions) -> Row:
    def send(run: Run) -> Figures:
        workload = run.workloads.mixed(run.count(256)).with_options(options)
        run.send(Workload(run.workloads.warm_up(workload.requests)))  # The first grammar waits for its tokenizer.
        return run.measure(workload)

    return Row(send, "output tokens/s", _output_rate, 90, share_of_mixed=0.9)


def _output_rate(figures: Figures) -> float:
    return figures["output_tokens_per_second"]


def _itl_p99(figures: Figures) -> float:
    return figures["itl_seconds"]["p99"] * 1000


ROWS = {
    "single": Row(lambda run: run.measure(run.workloads.single()), "output tokens/s", _output_rate, 15),
    "mixed": Row(lambda run: run.measure(run.workloads.mixed(run.count(256))), "output tokens/s", _output_rate, 75),
    "prefill": Row(
        lambda run: run.measure(run.workloads.prefill(run.count(32))),
        "input tokens/s",
        lambda figures: figures["input_tokens_per_second"],
        40,
    ),
    "reuse": Row(lambda run: run.measure(run.workloads.reuse(run.count(72))), "s", lambda f: f["seconds"], 120),
    "shared": Row(lambda run: run.measure(run.workloads.shared(run.count(256))), "s", lambda f: f["seconds"], 45),
    "agent": Row(
        lambda run: run.measure(run.workloads.agent(run.count(288))), "s", lambda f: f["seconds"], 180, runs=1
    ),
    "handoff": Row(_handoff, "ms to first token", lambda f: f["ttft_seconds"]["p50"] * 1000, 10),
    "poisson": Row(
        _poisson,
        "ms to first token, p99",
        lambda figures: figures["ttft_seconds"]["p99"] * 1000,
        75,
        other_figures={"ms between tokens, p99": _itl_p99},
    ),
    "interference": Row(_interference, "ms between tokens, p99", _itl_p99, 30),
    "long": Row(
        lambda run: run.measure(Workload(run.workloads.requests([(100_000, 16)]))),
        "s to first token",
        lambda figures: figures["ttft_seconds"]["p50"],
        45,
        runs=1,
    ),
    "lora": Row(_lora, "output tokens/s", _output_rate, 90, share_of_mixed=0.8),
    "burst": Row(_burst, "output tokens/s", _output_rate, 300, runs=1, share_of_mixed=1),
    "top-p": _mixed_with(SamplingOptions(top_p=0.9)),
    "penalty": _mixed_with(SamplingOptions(repetition_penalty=1.1)),
    "logprobs": _mixed_with(SamplingOptions(logprobs=5)),
    "schema": _mixed_with(SamplingOptions(json_schema=True)),
}
