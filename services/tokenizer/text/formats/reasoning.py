"""Splits a reasoning model's thinking from its answer."""

from enum import Enum, auto

from kvrelay.services.tokenizer.text.stop_strings import StopStrings

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_CLOSE = StopStrings([THINK_CLOSE])


class Thinking(Enum):
    """Where the prompt leaves the model."""

    OFF = auto()
    POSSIBLE = auto()  # The model may begin with <think>.
    OPEN = auto()  # The template has written <think> for the model.


def thinking_after(prompt: str) -> Thinking:
    end = prompt[-256:].rstrip()
    if end.endswith(THINK_OPEN):
        return Thinking.OPEN
    return Thinking.OFF if end.endswith(THINK_CLOSE) else Thinking.POSSIBLE


class ReasoningParser:
    """Newlines next to the markers are dropped. How the text is cut into pieces makes no difference."""

    def __init__(self, state: Thinking) -> None:
        self._state = state
        self._held: list[str] = []  # These pieces, none of them empty, may lead up to a marker.
        self._after_marker = state is Thinking.OPEN

    def feed(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        if not last and self._decides_nothing(piece):
            self._hold(piece)
            return "", ""
        text = "".join(self._held) + piece
        self._held.clear()
        thinking = ""
        if self._state is Thinking.POSSIBLE:
            start = text.lstrip()
            if start.startswith(THINK_OPEN):
                self._state, self._after_marker, text = Thinking.OPEN, True, start.removeprefix(THINK_OPEN)
            elif THINK_OPEN.startswith(start) and not last:
                self._hold(text)
                return "", ""
            else:
                self._state = Thinking.OFF
        if self._state is Thinking.OPEN:
            thinking, closed, text = self._trim(text).partition(THINK_CLOSE)
            if not closed:
                if not last:
                    end = _certain_length(thinking)
                    self._hold(thinking[end:])
                    thinking = thinking[:end]
                return thinking, ""
            self._state, self._after_marker, thinking = Thinking.OFF, True, thinking.rstrip("\n")
        return thinking, self._trim(text)

    def _decides_nothing(self, piece: str) -> bool:
        """Whether the piece only lengthens held white space. A model may write any amount, so it is not read again."""
        if not piece:
            return True
        if not self._held:
            return False
        added = self._held[-1][-1] + piece
        return added.isspace() if self._state is Thinking.POSSIBLE else not added.strip("\n")

    def _hold(self, text: str) -> None:
        if text:
            self._held.append(text)

    def _trim(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text


def _certain_length(thinking: str) -> int:
    """The length without a possible start of the closing marker, and without the newlines before that."""
    tail = thinking[-len(THINK_CLOSE) :]
    marker_start = len(thinking) - len(tail) + _CLOSE.partial_start(tail)
    return len(thinking[:marker_start].rstrip("\n"))
