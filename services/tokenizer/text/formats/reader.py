"""Lets a parser read a text from left to right while the text is still arriving.

A parser is a generator that uses a Reader's methods with `yield from`. A method yields when it needs more text, and
answers only when no later text could change its answer. So how the text is cut into pieces makes no difference. The
reader keeps only the characters that may begin a marker or that a parser looks ahead at, so the cost is linear.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")

Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE_CHARS = " \t\r\n"
SPACE = re.compile(f"[{SPACE_CHARS}]*")
SPACE_OR_COMMAS = re.compile(f"[{SPACE_CHARS},]*")

_UNDECIDED = "undecided"  # This group of `_pattern` matches where only later text can tell whether a marker is there.


class Reader:
    """The unread part of a text. After `add` is told that the text has ended, no method yields."""

    def __init__(self) -> None:
        self.offset = 0  # This many characters have been read.
        self.is_finished = False  # The model itself ended the text, and so what is still open was not cut short.
        self._buffer = ""
        self._position = 0
        self._has_ended = False
        self._recording: list[str] | None = None

    def add(self, piece: str, *, last: bool) -> None:
        self._buffer, self._position = self._buffer[self._position :] + piece, 0
        self._has_ended = last

    def record(self) -> None:
        """Keeps what is read from now on, since it may turn out to be ordinary text."""
        self._recording = []

    def stop_recording(self) -> str:
        recording, self._recording = self._recording, None
        return "".join(recording or ())

    def undecided(self) -> str:
        """What has been recorded, and what has arrived but is unread."""
        return "".join(self._recording or ()) + self._buffer[self._position :]

    def ahead(self, reading: Reading[T]) -> Reading[T]:
        """The result of `reading`, with the text left unread. It may read only a few markers and what parts them."""
        outer, self._recording = self._recording, []
        result = yield from reading
        seen, self._recording = self.stop_recording(), outer
        if len(seen) <= self._position:
            self._position -= len(seen)
        else:
            self._buffer, self._position = seen + self._buffer[self._position :], 0
        self.offset -= len(seen)
        return result

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._buffer) and not self._has_ended:
            yield
        return self._buffer[self._position : self._position + 1]

    def read(self, count: int) -> Reading[str]:
        """The next few characters, or fewer at the end."""
        while len(self._buffer) - self._position < count and not self._has_ended:
            yield
        return self._advance(self._position + count)

    def sees(self, *markers: str) -> Reading[str]:
        """The marker that comes next, or "". It stays unread."""
        while True:
            match = _pattern(markers, self._has_ended).match(self._buffer, self._position)
            if not match:
                return ""
            if match.lastgroup != _UNDECIDED:
                return match[0]
            yield

    def take(self, *markers: str) -> Reading[str]:
        """The marker that comes next, or ""."""
        marker = yield from self.sees(*markers)
        return self._advance(self._position + len(marker))

    def expect(self, layout: str) -> Reading[bool]:
        """Reads the lines of `layout`, whatever white space precedes each, and says whether all were there.

        A line that the end of the text cuts short is read too, so that half a marker is not left over as text.
        """
        for line in filter(None, layout.split("\n")):
            yield from self.skip(SPACE)
            if not (yield from self.take(line)):
                if self._has_ended and line.startswith(self._buffer[self._position : self._position + len(line)]):
                    self._advance(len(self._buffer))
                return False
        return True

    def drop(self, layout: str) -> Reading[None]:
        """Reads those lines of `layout` that are there, and keeps the white space before whatever else comes."""
        for line in filter(None, layout.split("\n")):
            if (yield from self.ahead(self._leads_to(line))):
                yield from self.expect(line)

    def skip(self, run: re.Pattern[str]) -> Reading[str]:
        """Reads and returns what `run` matches, which is a class of characters with a star."""
        pieces = []
        while True:
            match = run.match(self._buffer, self._position)
            pieces.append(self._advance(match.end() if match else self._position))
            if self._position < len(self._buffer) or self._has_ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Hands `sink` the text before the first marker. Returns that marker, which stays unread, or "" at the end."""
        while True:
            match = _pattern(markers, self._has_ended).search(self._buffer, self._position)
            if before := self._advance(match.start() if match else len(self._buffer)):
                sink(before)
            if match and match.lastgroup != _UNDECIDED:
                return match[0]
            if self._has_ended:
                return ""
            yield

    def text_until(self, *markers: str) -> Reading[str]:
        """The text before the first marker, which stays unread, or else all that is left."""
        pieces: list[str] = []
        yield from self.until(markers, pieces.append)
        return "".join(pieces)

    def _leads_to(self, line: str) -> Reading[bool]:
        return (yield from self.expect(line)) or not (yield from self.peek())

    def _advance(self, end: int) -> str:
        text = self._buffer[self._position : end]
        self._position += len(text)
        self.offset += len(text)
        if text and self._recording is not None:
            self._recording.append(text)
        return text


@functools.cache
def _pattern(markers: tuple[str, ...], has_ended: bool) -> re.Pattern[str]:
    """Matches the longest marker. While text may follow, a marker's start at the end matches as _UNDECIDED."""
    whole = [re.escape(marker) for marker in sorted(filter(None, markers), key=len, reverse=True)]
    if has_ended:
        return re.compile("|".join(whole) or "(?!)")
    starts = {re.escape(marker[:length]) for marker in markers for length in range(len(marker))}
    return re.compile("|".join([rf"(?P<{_UNDECIDED}>(?:{'|'.join(sorted(starts))})\Z)", *whole]))
