"""What a worker's engine counts."""

import dataclasses

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvrelay.shared.engine.busy_time import BusyTime
from kvrelay.shared.request import TokenSources
from kvrelay.shared.runtime.metrics import LATENCY_BUCKETS


class EngineMetrics:
    """Owns the engine's counters and histograms. The step loop updates them, and any thread may read them."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"kvrelay_{name}", help, labels, registry=registry)

        sources = counter("prompt_tokens", "Prompt tokens, by where their KV came from.", "source")
        self._sources = {field.name: sources.labels(field.name) for field in dataclasses.fields(TokenSources)}
        self.busy_time = BusyTime(registry)
        self.generated = counter("generation_tokens", "Tokens generated.")
        self.preemptions = counter("retractions", "Sequences preempted, for lack of pages or for a fair share.")
        self.state_misses = counter("state_miss_tokens", "Prompt tokens whose full attention hit, but no window did.")
        self.shared_tokens = counter("shared_prefix_tokens", "Tokens of KV that a step read once, not once a stream.")
        drafts = counter("draft_tokens", "Drafted tokens, by whether the model sampled them too.", "result")
        self._accepted, self._rejected = drafts.labels("accepted"), drafts.labels("rejected")
        self._accepted_length = Histogram(
            "kvrelay_draft_accepted_length",
            "Tokens that a sequence gained from a step with drafts.",
            buckets=(1, 2, 3, 4, 6, 8, 12, 16),
            registry=registry,
        )
        self.queue_time = Histogram(
            "kvrelay_queue_time_seconds", "Time spent waiting for room.", buckets=LATENCY_BUCKETS, registry=registry
        )

    def count_sources(self, sources: TokenSources) -> None:
        for name, counter in self._sources.items():
            counter.inc(getattr(sources, name))

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self._accepted.inc(accepted)
        self._rejected.inc(drafted - accepted)
        self._accepted_length.observe(1 + accepted)


class ComputeRate:
    """How fast prompts are computed: a decaying average, in which large steps count for more."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._tokens = self._seconds = 0.0

    def observe(self, num_tokens: int, seconds: float) -> None:
        self._tokens = 0.9 * self._tokens + num_tokens
        self._seconds = 0.9 * self._seconds + seconds

    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0

    def seconds_per_page(self) -> float:
        return self._page_size * self._seconds / self._tokens if self._tokens else 0.0
