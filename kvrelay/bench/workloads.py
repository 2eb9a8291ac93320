"""The requests of each workload. Lengths are fixed, and token ids are sampled afresh for every run."""

import functools
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvrelay.bench.sampling import SamplingOptions
from kvrelay.bench.trace import BLOCK_TOKENS, TraceLine

TOKEN_ID_LIMIT = 10_000  # Prompts use the ids below this, which any real vocabulary has.
_AGENT_TURNS = 6


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray  # Token ids.
    output_tokens: int
    temperature: float = 0.0
    arrival: float = 0.0  # Seconds from the start of the run.
    model: str = ""
    options: SamplingOptions = field(default_factory=SamplingOptions)


@dataclass(frozen=True)
class Workload:
    requests: Sequence[Request]
    concurrency: int | None = None
    untimed: Sequence[Request] = ()  # These are sent first, to fill the cache.

    def with_options(self, options: SamplingOptions) -> "Workload":
        """The same, with these options on every timed request."""
        return replace(self, requests=[replace(request, options=options) for request in self.requests])


@functools.cache
def mixed_lengths() -> list[tuple[int, int]]:
    """(prompt, output) lengths, as nano-vllm's and mini-sglang's benchmarks draw them, so that figures compare."""
    rng = random.Random(0)
    # Their token ids come from the same generator, so drawing them is part of the recipe.
    prompts = [len([rng.randint(0, 10000) for _ in range(rng.randint(100, 1024))]) for _ in range(256)]
    return [(prompt, rng.randint(100, 1024)) for prompt in prompts]


@dataclass(frozen=True)
class Workloads:
    """Makes workloads; no two share a prompt. A `count` replaces the workload's own number of requests."""

    rng: np.random.Generator
    vocab_size: int = TOKEN_ID_LIMIT
    length_scale: float = 1.0
    models: Sequence[str] = ("",)

    def single(self, count: int = 1) -> Workload:
        """Measures the speed of one stream."""
        return Workload(self.requests([(128, 512)] * count))

    def mixed(self, count: int = 256) -> Workload:
        """Measures throughput, with prompts and outputs of many lengths."""
        lengths = list(itertools.islice(itertools.cycle(mixed_lengths()), count))
        return Workload(self.requests(lengths, temperature=0.6))

    def prefill(self, count: int = 32) -> Workload:
        """Measures the throughput of long prompts."""
        return Workload(self.requests([(8192, 1)] * count))

    def handoff(self, count: int = 1) -> Workload:
        """Measures the time to the first token of a long prompt that runs alone."""
        return replace(self.prefill(count), concurrency=1)

    def reuse(self, count: int = 72) -> Workload:
        """Measures the cache, with a second question on each of many long documents."""
        documents = self.requests([(8192, 16)] * count)

        def ask() -> list[Request]:
            return [replace(doc, prompt=np.concatenate([doc.prompt, self._scaled_ids(64)])) for doc in documents]

        return Workload(ask(), concurrency=8, untimed=ask())

    def shared(self, count: int = 256) -> Workload:
        """Measures attention over a long prefix that all requests have in common."""
        prefix = self._scaled_ids(8192)
        suffixes = self.requests([(256, 128)] * count)
        return Workload([replace(own, prompt=np.concatenate([prefix, own.prompt])) for own in suffixes])

    def agent(self, count: int = 288) -> Workload:
        """Measures the cache, with sessions that share a system prompt, take turns, and grow with each turn."""
        system = self._scaled_ids(4096)
        sessions = [np.concatenate([system, self._scaled_ids(8192)]) for _ in range(-(-count // _AGENT_TURNS))]
        prompts: list[np.ndarray] = []
        for _ in range(_AGENT_TURNS):
            prompts += sessions
            sessions = [np.concatenate([session, self._scaled_ids(512)]) for session in sessions]
        # A session keeps to one model, or its turns would not hit.
        models = itertools.cycle(itertools.islice(itertools.cycle(self.models), len(sessions)))
        requests = [Request(prompt, self._scaled(100), model=next(models)) for prompt in prompts[:count]]
        return Workload(requests, concurrency=min(16, len(sessions)))

    def trace(self, lines: Sequence[TraceLine], time_scale: float) -> Workload:
        block = functools.cache(lambda _hash_id: self._scaled_ids(BLOCK_TOKENS))
        requests = []
        for line, model in zip(lines, itertools.cycle(self.models)):
            # Blocks and prompts are rounded apart, and a prompt's ids may not cover it: the rest is its own.
            length = self._scaled(line.input_length)
            shared = [block(hash_id) for hash_id in line.hash_ids]
            rest = self._random_ids(max(0, length - sum(map(len, shared))))
            prompt = np.concatenate([*shared, rest])[:length]
            arrival = (line.timestamp - lines[0].timestamp) / 1000 * time_scale
            requests.append(Request(prompt, self._scaled(line.output_length), arrival=arrival, model=model))
        return Workload(requests)

    def warm_up(self, like: Sequence[Request]) -> list[Request]:
        """A few requests like these, with prompts of their own and short outputs."""
        return [
            replace(
                request,
                prompt=self._random_ids(len(request.prompt)),
                output_tokens=min(request.output_tokens, 16),
                arrival=0,
            )
            for request in like[: max(2, len(self.models))]
        ]

    def requests(self, lengths: Sequence[tuple[int, int]], temperature: float = 0.0) -> list[Request]:
        return [
            Request(self._scaled_ids(prompt), self._scaled(output), temperature, model=model)
            for (prompt, output), model in zip(lengths, itertools.cycle(self.models))
        ]

    def with_poisson_arrivals(self, workload: Workload, rate: float) -> Workload:
        gaps = self.rng.exponential(1 / rate, len(workload.requests))
        arrivals = (np.cumsum(gaps) - gaps[0]).tolist()
        requests = [replace(request, arrival=at) for request, at in zip(workload.requests, arrivals, strict=True)]
        return replace(workload, requests=requests, concurrency=None)

    def _scaled(self, length: int) -> int:
        return max(1, round(length * self.length_scale))

    def _scaled_ids(self, length: int) -> np.ndarray:
        return self._random_ids(self._scaled(length))

    def _random_ids(self, count: int) -> np.ndarray:
        return self.rng.integers(min(self.vocab_size, TOKEN_ID_LIMIT), size=count, dtype=np.uint16)
