"""Splits the time of a worker's steps between prefill and decode."""

from prometheus_client import CollectorRegistry, Counter

from kvrelay.shared.engine.scheduling.scheduler import Step

_SMOOTHING = 0.1  # The weight of the latest step in the typical time of a step without prompts.


class BusyTime:
    """Owns `kvrelay_busy_seconds_total`. The step loop updates it with times that it has anyway.

    A step with both streams and prompts charges decode what the streams' step would have taken alone, and prefill the
    rest. So the time in prefill is what the worker would save if another computed its prompts.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        seconds = Counter("kvrelay_busy_seconds", "Time in steps, by what it was for.", ["phase"], registry=registry)
        self._prefill, self._decode = seconds.labels("prefill"), seconds.labels("decode")
        # The typical time of a step without prompts, by the bit length of its number of tokens.
        self._decode_step_seconds: dict[int, float] = {}

    def observe(self, step: Step, seconds: float) -> None:
        """`seconds` must not include time in which the step before it was still running."""
        plan = step.plan
        longer_spans = range(plan.num_decodes, len(step.seqs))  # Some are streams with drafts.
        num_prefill = sum(plan.counts[i] for i in longer_spans if plan.starts[i] < step.seqs[i].num_prompt_tokens)
        num_decode = len(plan.token_ids) - num_prefill
        size = num_decode.bit_length()
        if not num_prefill:
            typical = self._decode_step_seconds.get(size, seconds)
            self._decode_step_seconds[size] = typical + _SMOOTHING * (seconds - typical)
            self._decode.inc(seconds)
            return
        # A smaller batch takes no longer than this one would, and a stream's token costs no less than a prompt's.
        known_size = max((known for known in self._decode_step_seconds if known <= size), default=0)
        alone = max(self._decode_step_seconds.get(known_size, 0.0), seconds * num_decode / len(plan.token_ids))
        self._decode.inc(min(alone, seconds))
        self._prefill.inc(max(0.0, seconds - alone))
