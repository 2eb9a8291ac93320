"""Tokenizes a long text one window at a time.

A tokenizer takes well over 100 bytes of memory for each character, and cannot be stopped. But a cut changes only the
tokens near it. So windows overlap, and two are joined where they agree on every token of a stretch that is far from
the ends of both. With BPE, the result is that of one call. A Unigram model may choose other tokens inside a run
of thousands of like characters, where the choice depends on the length of the whole run.
"""

from bisect import bisect_left
from dataclasses import dataclass
from operator import itemgetter

from tokenizers import Tokenizer

from kvrelay.services.tokenizer.steps import Steps

WINDOW_CHARS = 1 << 16
MAX_WINDOW_CHARS = 1 << 19
_STRETCH_CHARS = 1024  # The overlap is a margin, the stretch that must agree, and another margin, each this long.
_STARTS_TO_TRY = 4


class NoSeam(Exception):
    """The tokens of some very long part of the text all depend on each other."""


@dataclass(frozen=True)
class _Window:
    """The tokens of `text[start:end]`. Their spans count from `start`."""

    start: int
    end: int
    ids: list[int]
    spans: list[tuple[int, int]]

    def index(self, position: int) -> int:
        """The index of the first token that starts at this position of the whole text, or later."""
        return bisect_left(self.spans, position - self.start, key=itemgetter(0))

    def stretch(self, position: int) -> list[tuple[int, int]]:
        """The id and the position of each token that starts in the stretch from `position` on."""
        indexes = range(self.index(position), self.index(position + _STRETCH_CHARS))
        return [(self.ids[index], self.start + self.spans[index][0]) for index in indexes]


def encode_long_text(tokenizer: Tokenizer, text: str, max_tokens: int) -> Steps[list[int] | None]:
    """The text's ids without special tokens around them, or None as soon as there are more than `max_tokens`."""
    ids: list[int] = []
    done_until = 0  # The tokens that start before this position are in `ids`.
    window = yield from _encode_window(tokenizer, text, 0, WINDOW_CHARS)
    while window.end < len(text):
        seam = window.end - 2 * _STRETCH_CHARS
        if len(ids) + window.index(seam) - window.index(done_until) > max_tokens:
            return None
        if following := (yield from _following_window(tokenizer, text, window, seam)):
            ids += window.ids[window.index(done_until) : window.index(seam)]
            window, done_until = following, seam
        elif (num_chars := 2 * (window.end - window.start)) <= MAX_WINDOW_CHARS:
            window = yield from _encode_window(tokenizer, text, window.start, num_chars)
        else:
            raise NoSeam
    return ids + window.ids[window.index(done_until) :]


def _following_window(tokenizer: Tokenizer, text: str, window: _Window, seam: int) -> Steps[_Window | None]:
    """A window that agrees with this one from the seam on.

    In a run of digits or of one letter, the tokens depend on where the run starts. A window that starts with one of
    this window's tokens keeps in step with it. If the tokenizer puts a space before a text, a start just after may.
    """
    expected = window.stretch(seam)
    if not expected:
        return None
    token_before_margin = max(0, window.index(seam - _STRETCH_CHARS) - 1)
    first_start = max(window.start + window.spans[token_before_margin][0], seam - 2 * _STRETCH_CHARS)
    for start in range(first_start, first_start + _STARTS_TO_TRY):
        following = yield from _encode_window(tokenizer, text, start, WINDOW_CHARS)
        if following.stretch(seam) == expected:
            return following
    return None


def _encode_window(tokenizer: Tokenizer, text: str, start: int, num_chars: int) -> Steps[_Window]:
    part = text[start : start + num_chars]
    yield len(part)
    (encoding,) = tokenizer.encode_batch([part], add_special_tokens=False)  # Unlike `encode`, it releases the GIL.
    return _Window(start, start + len(part), encoding.ids, encoding.offsets)
