"""Compares an engine that has a drafter with one that has none. Both run in this process, with no server or store.

python -m benchmarks.drafts text --model HuggingFaceTB/SmolLM2-360M-Instruct \
    --speculative draft --draft-model HuggingFaceTB/SmolLM2-135M-Instruct
python -m benchmarks.drafts round --model benchmarks/shapes/llama-3.1-8b --load-format dummy \
    --speculative eagle3 --draft-model benchmarks/shapes/llama-3.1-8b-eagle3 --draft-tokens 3

`text` gives acceptance and speed on chat prompts, and needs real weights. `round` gives the time of a step with drafts
against that of a plain step, for which random weights will do. Times are the wall clock's, with all the host's work.
"""

import argparse
import dataclasses
import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.engine.settings import LoadFormat, Speculation
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.models.tokenizer import load_tokenizer
from kvrelay.shared.request import Output, Prompt, Request, SamplingParams
from kvrelay.shared.role import Role
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.shared.worker.startup import load_engine

_QUESTIONS = (
    "Explain in a paragraph why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "A train travels 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Write a short story about a lighthouse keeper.",
)
_CONTEXT_TOKENS = 384
_ROUND_LOADS = (1, 0.0), (1, 0.6), (8, 0.0)  # Each is a number of streams, and their temperature.
_MAX_ROWS, _MAX_BATCH_TOKENS = 32, 512  # Small limits leave few graphs to capture.


class Run(NamedTuple):
    """What came of one batch of requests. The counts of drafts are for all of them."""

    tokens: list[int]  # Of the first request.
    arrivals: list[float]  # When each of its outputs came.
    accepted: float
    rejected: float


class Bench:
    """Owns one engine, which the calling thread turns."""

    def __init__(self, settings: WorkerSettings, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._registry = CollectorRegistry()
        self.loaded = load_engine(settings, Role.DECODE, Dialer(), self._registry)

    def run(self, requests: list[Request]) -> Run:
        engine, before = self.loaded.engine, self._drafts()
        tokens: list[int] = []
        arrivals: list[float] = []

        def sink(outputs: list[tuple[int, Output]]) -> None:
            for handle, output in outputs:
                if output.error:
                    raise output.error
                if handle == 0:
                    tokens.extend(output.token_ids)
                    arrivals.append(self._clock())

        engine.cache.allocator.flush()
        for handle, request in enumerate(requests):
            engine.add(Sequence(request, self.loaded.key_space, self.loaded.settings.page_size, sink, handle))
        while engine.scheduler.waiting or engine.scheduler.running:
            engine.inbox.post(lambda: None)  # So an idle engine does not wait for a message.
            engine.turn()
        engine.turn()
        accepted, rejected = (after - count for after, count in zip(self._drafts(), before, strict=True))
        return Run(tokens, arrivals, accepted, rejected)

    def _drafts(self) -> list[float]:
        name = "kvrelay_draft_tokens_total"
        return [self._registry.get_sample_value(name, {"result": each}) or 0 for each in ("accepted", "rejected")]


def report_text(plain: Bench, drafting: Bench, model: str, max_tokens: int, temperature: float) -> None:
    tokenizer = load_tokenizer(resolve_model(model, None, weights=False))
    without_drafts, with_drafts = [], []
    for seed, question in enumerate(_QUESTIONS):
        messages = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        stop = frozenset([tokenizer.eos_token_id])
        sampling = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed, stop_token_ids=stop)
        request = Request("text", Prompt(tokenizer.encode(text, add_special_tokens=False)), sampling)
        without_drafts.append(plain.run([request]))
        with_drafts.append(drafting.run([request]))
    accepted = sum(run.accepted for run in with_drafts)
    drafted = accepted + sum(run.rejected for run in with_drafts)
    per_step = sum(len(run.tokens) - 1 for run in with_drafts) / sum(len(run.arrivals) - 1 for run in with_drafts)
    num_equal = sum(one.tokens == other.tokens for one, other in zip(with_drafts, without_drafts, strict=True))
    rate, plain_rate = _decode_rate(with_drafts), _decode_rate(without_drafts)
    print(
        f"temperature {temperature}: {accepted:.0f} of {drafted:.0f} drafts accepted "
        f"({accepted / max(drafted, 1):.0%}), {per_step:.2f} tokens a step; {rate:.1f} tokens/s, "
        f"and {plain_rate:.1f} without drafts: {rate / plain_rate:.2f}x; "
        f"{num_equal} of {len(with_drafts)} outputs are the same",
        flush=True,
    )


def report_round(plain: Bench, drafting: Bench, max_tokens: int) -> None:
    vocab_size, rng = plain.loaded.config.vocab_size, random.Random(0)

    def requests(count: int, temperature: float) -> list[Request]:
        prompts = [Prompt(rng.choices(range(vocab_size), k=_CONTEXT_TOKENS)) for _ in range(count)]
        sampling = SamplingParams(max_tokens=max_tokens, temperature=temperature)
        return [Request("round", each, dataclasses.replace(sampling, seed=rng.getrandbits(32))) for each in prompts]

    for count, temperature in _ROUND_LOADS:
        batch = requests(count, temperature)
        step_ms, run = _step_ms(plain.run(batch)), drafting.run(batch)
        print(
            f"{count} streams at temperature {temperature}: a round takes {_step_ms(run):.2f} ms, and a plain step "
            f"{step_ms:.2f} ms: {_step_ms(run) / step_ms:.2f}x; "
            f"{run.accepted:.0f} of {run.accepted + run.rejected:.0f} drafts accepted",
            flush=True,
        )


def _decode_rate(runs: list[Run]) -> float:
    return sum(len(run.tokens) - 1 for run in runs) / sum(run.arrivals[-1] - run.arrivals[0] for run in runs)


def _step_ms(run: Run) -> float:
    return 1e3 * statistics.median(later - earlier for earlier, later in itertools.pairwise(run.arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", choices=("text", "round"))
    parser.add_argument("--model", required=True)
    parser.add_argument("--speculative", type=Speculation, choices=list(Speculation), required=True)
    parser.add_argument("--draft-model")
    parser.add_argument("--draft-tokens", type=int)
    parser.add_argument("--load-format", type=LoadFormat, choices=list(LoadFormat), default=LoadFormat.SAFETENSORS)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--max-tokens", type=int, default=96, help="the length of each output")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0, 0.7], help="for `text`")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time: for --threads 1 on a busy machine")
    options = parser.parse_args()

    max_streams = max(count for count, _ in _ROUND_LOADS) if options.report == "round" else 1
    settings = WorkerSettings(
        model=options.model,
        load_format=options.load_format,
        threads=options.threads,
        store="none",
        max_running_requests=_MAX_ROWS,
        max_batch_tokens=_MAX_BATCH_TOKENS,
        kv_cache_tokens=(max_streams + 1) * (_CONTEXT_TOKENS + options.max_tokens + 64),
    )
    clock = time.process_time if options.cpu_time else time.perf_counter
    plain = Bench(settings, clock)
    drafter = {name: getattr(options, name) for name in ("speculative", "draft_model", "draft_tokens")}
    drafting = Bench(dataclasses.replace(settings, **drafter), clock)
    gc.freeze()  # As a worker does.
    if options.report == "text":
        for temperature in options.temperatures:
            report_text(plain, drafting, options.model, options.max_tokens, temperature)
    else:
        report_round(plain, drafting, options.max_tokens)


if __name__ == "__main__":
    main()
