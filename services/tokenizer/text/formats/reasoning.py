"""Splits a reasoning model's thinking from its answer."""

from enum import Enum, auto

from kvrelay.services.tokenizer.text.detokenizer import partial_marker_start

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Thinking(Enum):
    """Where the prompt leaves the model."""

    OFF = auto()
    POSSIBLE = auto()  # it may begin with <think>
    OPEN = auto()  # the template has written <think> for it


def thinking_after(prompt: str) -> Thinking:
    end = prompt[-256:].rstrip()
    if end.endswith(THINK_OPEN):
        return Thinking.OPEN
    return Thinking.OFF if end.endswith(THINK_CLOSE) else Thinking.POSSIBLE


class ReasoningParser:
    """Newlines next to the markers are dropped. How the text is cut into pieces makes no difference."""

    def __init__(self, state: Thinking) -> None:
        self._state = state
        self._held = ""
        self._after_marker = state is Thinking.OPEN

    def feed(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        text, self._held, thinking = self._held + piece, "", ""
        if self._state is Thinking.POSSIBLE:
            start = text.lstrip()
            if start.startswith(THINK_OPEN):
                self._state, self._after_marker, text = Thinking.OPEN, True, start.removeprefix(THINK_OPEN)
            elif THINK_OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._state = Thinking.OFF
        if self._state is Thinking.OPEN:
            thinking, closed, text = self._trim(text).partition(THINK_CLOSE)
            if not closed:
                if not last:
                    end = len(thinking[: partial_marker_start(thinking, [THINK_CLOSE])].rstrip("\n"))
                    thinking, self._held = thinking[:end], thinking[end:]
                return thinking, ""
            self._state, self._after_marker, thinking = Thinking.OFF, True, thinking.rstrip("\n")
        return thinking, self._trim(text)

    def _trim(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text
