"""How long the backend takes over a look-up, so that a caller with less time than that does not wait in vain."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator


class LookupLatency:
    """Belongs to the event loop."""

    def __init__(self) -> None:
        # One slow look-up may be an accident of scheduling, so it takes two in a row to call the backend slow.
        self._last_seconds = deque([0.0, 0.0], maxlen=2)
        # When each look-up that is under way began.
        self._started: list[float] = []

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._started.append(started := time.monotonic())
        try:
            yield
            self._last_seconds.append(time.monotonic() - started)
        finally:
            self._started.remove(started)

    @property
    def is_idle(self) -> bool:
        return not self._started

    def expected_seconds(self) -> float:
        """The faster of the last two, or the age of the oldest that is still under way if that is more."""
        oldest_age = time.monotonic() - self._started[0] if self._started else 0.0
        return max(min(self._last_seconds), oldest_age)
