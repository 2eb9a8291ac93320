"""Runs the CPU rows with a real small model and the default settings, each beside what it is compared with.

Times vary with the machine and the moment, so the two sides of a row take turns, and only their ratio counts.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from benchmarks.server import BenchmarkError, Server, serve
from kvrelay.bench.target import Result
from kvrelay.bench.workloads import Request, Workloads
from kvrelay.shared.models.settings import ModelSettings
from kvrelay.shared.settings import within

PROMPT_TOKENS, OUTPUT_TOKENS = 256, 64
_PASSAGE = (
    "The lighthouse at the mouth of the river was built in the spring of the year after the great storm. Its keeper "
    "climbed the stairs every evening, trimmed the wick, polished the glass and wrote the state of the sea in a green "
    "notebook. In winter the supply boat came once a month with oil, flour, tea and letters from the mainland. When "
    "the fog was thick he rang the bell by hand until morning, and the fishermen said that they could tell from its "
    "rhythm whether he had slept. After forty years the lamp was made electric, and the keeper moved to a small house "
    "on the hill, from which he could still see the light."
)


@dataclass(frozen=True)
class Comparison:
    """One row's figure in each run, for kvrelay and for what it is compared with."""

    row: str
    unit: str
    ours: list[float]
    baseline_name: str
    baseline: list[float]
    target: float

    def __str__(self) -> str:
        ours, baseline = statistics.median(self.ours), statistics.median(self.baseline)
        speed_up = baseline / ours if self.unit == "s" else ours / baseline
        verdict = "met" if speed_up >= self.target else "MISSED"
        figures = f"{ours:.1f} {self.unit}, {self.baseline_name} {baseline:.1f}"
        return f"{self.row}: {figures}: {speed_up:.2f}x as fast; target {self.target}x: {verdict}"


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.monotonic())

    def end(self) -> None:
        pass


class Benchmark:
    """Owns transformers' model and the workloads. Each public method is a row, and starts the servers that it needs."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        self._reference = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        self._workloads = Workloads(np.random.default_rng(), len(self._tokenizer))

    def single(self) -> Comparison:
        def theirs(requests: list[Request]) -> float:
            times = self._generate(requests)[1:]
            return (len(times) - 1) / (times[-1] - times[0])

        with self._serve("single", "--prefill-workers", "0") as server:
            ours, baseline = self._take_turns(lambda: self._random(1), lambda r: _decode_rate(server.send(r)), theirs)
        return Comparison("1 request", "decode tokens/s", ours, "transformers", baseline, 3)

    def batch(self) -> Comparison:
        def theirs(requests: list[Request]) -> float:
            times = self._generate(requests)
            return times[-1] - times[0]

        with self._serve("batch", "--prefill-workers", "1", "--prefill-threshold", "128") as server:
            ours, baseline = self._take_turns(lambda: self._random(16), lambda r: _seconds(server.send(r)), theirs)
            handed_over = server.worker_metric("kvrelay_prompt_tokens_total", "source")["handoff"]
        row = f"16 requests, four services, {handed_over} prompt tokens handed over by prefill"
        return Comparison(row, "s", ours, "transformers", baseline, 1.6)

    def speculative(self) -> Comparison:
        with (
            self._serve("ngram", "--prefill-workers", "0", "--speculative", "ngram") as drafting,
            self._serve("plain", "--prefill-workers", "0") as plain,
        ):
            ours, baseline = self._take_turns(
                self._quoting, lambda r: _output_rate(drafting.send(r)), lambda r: _output_rate(plain.send(r))
            )
            drafts = drafting.worker_metric("kvrelay_draft_tokens_total", "result")
        row = f"1 request that quotes its prompt, {drafts['accepted']} of {drafts.total()} drafts accepted"
        return Comparison(row, "output tokens/s", ours, "without drafts", baseline, 1.5)

    def _serve(self, name: str, *flags: str) -> AbstractContextManager[Server]:
        own = ["--model", self._options.model, "--device", "cpu", "--memory-bytes", "1GiB"]
        log = self._options.out.with_name(f"{self._options.out.stem}-{name}.log")
        return serve([*own, *flags], log, start_seconds=600)

    def _take_turns(
        self, make: Callable[[], list[Request]], *sides: Callable[[list[Request]], float]
    ) -> list[list[float]]:
        """Each side's figures. Both get the same requests, which are new for each run."""
        for side in sides:
            side(self._workloads.warm_up(make()))
        rounds = [make() for _ in range(self._options.runs)]
        return np.transpose([[side(requests) for side in sides] for requests in rounds]).tolist()

    def _random(self, count: int) -> list[Request]:
        return self._workloads.requests([(PROMPT_TOKENS, OUTPUT_TOKENS)] * count)

    def _quoting(self) -> list[Request]:
        """The number keeps the prompt out of the cache, and the output ends before the passage does."""
        number = self._workloads.rng.integers(1000, 10000)
        content = f"Text {number}:\n{_PASSAGE}\n\nRepeat the text above exactly, word for word."
        prompt = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, return_dict=False
        )
        return [Request(np.array(prompt), 128)]

    def _generate(self, requests: list[Request]) -> list[float]:
        """When transformers began, and when it finished each step."""
        prompts = torch.tensor([request.prompt.tolist() for request in requests])
        clock, count = _Clock(), requests[0].output_tokens
        self._reference.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            streamer=clock,
        )
        return clock.times


def _decode_rate(results: list[Result]) -> float:
    return sum(results[0].counts[1:]) / (results[0].ended - results[0].times[0])


def _seconds(results: list[Result]) -> float:
    return max(result.ended for result in results) - min(result.sent for result in results)


def _output_rate(results: list[Result]) -> float:
    return sum(result.output_tokens for result in results) / _seconds(results)


def main(argv: list[str] | None = None) -> int:
    rows = ("single", "batch", "speculative")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--runs", type=within(1), default=3)
    parser.add_argument("--model", default=ModelSettings.model)
    parser.add_argument("--out", type=Path, default=Path("results/cpu.json"), help="The servers' logs go beside it.")
    options = parser.parse_args(argv)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cpus = f"{psutil.cpu_count()} logical CPUs with {torch.backends.cpu.get_cpu_capability()}"
    machine = f"{options.model}, {cpus}, transformers {transformers.__version__} in float32"
    print(f"{machine}; medians of {options.runs}", flush=True)
    benchmark, comparisons = Benchmark(options), []
    for row in options.rows:
        try:
            comparisons.append(getattr(benchmark, row)())
            print(comparisons[-1], flush=True)
        except BenchmarkError as error:
            print(f"{row}: FAILED: {error}", flush=True)
        options.out.write_text(
            json.dumps({"machine": machine, "rows": list(map(asdict, comparisons))}, indent=1) + "\n"
        )
    return 0 if len(comparisons) == len(options.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
