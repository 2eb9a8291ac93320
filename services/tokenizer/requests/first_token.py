"""The time to a request's first token, in parts that add up, for its log line."""

from kvrelay.shared.request import Timing

_DIGITS = 4


def first_token_fields(total_seconds: float, prepare_seconds: float, timing: Timing) -> dict[str, float]:
    """`timing` is the workers' account. What it leaves over was spent on the way to a worker and back.

    Each part is cut to what the parts before it leave. That matters for prefill, which comes last: a request may join
    a call to a prefill worker that began before it arrived.
    """
    measured = {"prepare": prepare_seconds, "queue": timing.queue, "pull": timing.pull, "prefill": timing.prefill}
    left = round(total_seconds, _DIGITS)
    fields = {"ttft_seconds": left}
    for name, seconds in measured.items():
        part = fields[f"{name}_seconds"] = min(round(seconds, _DIGITS), left)
        left = round(left - part, _DIGITS)
    return fields | {"dispatch_seconds": left}
