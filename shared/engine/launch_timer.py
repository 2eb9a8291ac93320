"""When to launch the next step, while the device runs this one.

A step that is planned as soon as its predecessor starts has no place for a request that arrives meanwhile. Its prompt
then waits a step longer, and another if the store must be asked about it first. So the loop plans as late as is safe.
"""

from collections import deque

# The next step is planned ahead of the running one's end by the longest of these: a fixed time, a share of the step,
# and a multiple of the time that the host needs for a launch. The last matters without CUDA graphs.
_LEAD_SECONDS, _LEAD_SHARE, _LEAD_LAUNCHES = 0.003, 0.3, 1.5
_STEPS_REMEMBERED = 4


class LaunchTimer:
    """Predicts the running step's end from the latest steps that only decoded. It belongs to the step loop.

    The host sees when a step ends only if it is waiting by then. Only such ends count, so a host that falls behind the
    device launches at once, and its own delays never lengthen the prediction. The timer forgets its durations when the
    host misses an end, or no step follows. Otherwise a prediction that is too long would make the host miss every end
    that could correct it.
    """

    def __init__(self) -> None:
        self._durations: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._started_at: float | None = None  # When the running step started, if that is known.
        self._launch_seconds = 0.0

    def step_launched(self, seconds: float, *, only_decodes: bool) -> None:
        """The host took so long to plan and launch a step. One with prompts says little about those that follow."""
        if only_decodes:
            self._launch_seconds = seconds

    def step_ended(self, now: float, *, was_awaited: bool, has_successor: bool, only_decoded: bool) -> None:
        """`was_awaited` says that the host saw the end, and `has_successor` that the next step starts now."""
        if not (was_awaited and has_successor):
            self._durations.clear()
            self._started_at = None
            return
        if only_decoded and self._started_at is not None:
            self._durations.append(now - self._started_at)
        self._started_at = now

    def launch_at(self, prompt_seconds: float = 0.0) -> float:
        """The time to plan the next step, or 0 for at once. The running step's prompts alone take `prompt_seconds`."""
        if self._started_at is None or not self._durations:
            return 0.0
        seconds = max(min(self._durations), prompt_seconds)
        lead = max(_LEAD_SECONDS, _LEAD_SHARE * seconds, _LEAD_LAUNCHES * self._launch_seconds)
        return self._started_at + seconds - lead
