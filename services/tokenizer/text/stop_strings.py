"""Finds stop strings in a text that grows, at a cost for each character that does not depend on the text's length."""

from bisect import bisect_right
from collections.abc import Iterable


class StopStrings:
    """A request's stop strings. It holds no state, so all the request's choices share one."""

    __slots__ = ("_longest", "_sorted")

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = tuple(sorted(stops))
        self._longest = max(map(len, self._sorted), default=0)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def first_match(self, text: str, num_old: int) -> tuple[int, int] | None:
        """The start and end of the earliest stop string, of those that end after the first `num_old` characters."""
        stops = self._sorted
        ends = [end for end in range(num_old + 1, len(text) + 1) if text.endswith(stops, 0, end)]
        if not ends:
            return None
        return min((end - len(stop), end) for end in ends for stop in stops if text.endswith(stop, 0, end))

    def partial_start(self, text: str) -> int:
        """Where the longest end of the text starts that could still grow into a stop string, or else its length.

        It takes one search for each character before that place. The caller drops those, so none is searched twice.
        """
        stops = self._sorted
        for start in range(max(0, len(text) - self._longest), len(text)):
            tail = text[start:]
            # In sorted order, the strings that begin with the tail come right after it.
            following = bisect_right(stops, tail)
            if following < len(stops) and stops[following].startswith(tail):
                return start
        return len(text)


class StopScanner:
    """Passes on one choice's text up to its first stop string."""

    __slots__ = ("_held", "_includes_stop", "_stops", "found")

    def __init__(self, stops: StopStrings, *, includes_stop: bool = False) -> None:
        self.found: str | None = None
        self._stops = stops
        self._includes_stop = includes_stop
        self._held = ""  # This text may be the start of a stop string.

    def feed(self, piece: str, *, may_stop: bool) -> str:
        """The text that is now certain. Do not call it again once a stop string is `found`."""
        held = self.flush()
        text = held + piece
        if may_stop and (match := self._stops.first_match(text, len(held))):
            start, end = match
            self.found = text[start:end]
            return text[: end if self._includes_stop else start]
        end = self._stops.partial_start(text)
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """What was held back, now that no stop string can follow."""
        held, self._held = self._held, ""
        return held
