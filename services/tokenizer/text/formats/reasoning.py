"""Splits a reasoning model's thinking from its answer."""

from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.services.tokenizer.text.stop_strings import StopStrings


class Thinking(Enum):
    """Where the prompt leaves the model."""

    OFF = auto()  # The answer comes next, or has begun.
    POSSIBLE = auto()  # The model may begin with the opener.
    OPEN = auto()  # The prompt has the opener, and not yet the closer.
    CLOSED = auto()  # The prompt ends with the closer, and lacks the gap that follows it.


@dataclass(frozen=True)
class ThinkingTags:
    """How a family marks its thinking."""

    opener: str
    closer: str
    padding: str = ""  # Templates write this character next to the tags, so there it is no part of the text.
    after_opener: str = ""  # The model writes this before its first thought.
    gap: str = ""  # This comes between the closer and the answer.
    lead: str = ""  # This may come before the opener.
    markers: tuple[str, ...] = ()  # These may be tokens, where the tags are made of several.

    def state_after(self, prompt: str) -> Thinking:
        if prompt.endswith(self.closer):
            return Thinking.CLOSED
        end = prompt[-256:].rstrip()
        if end.endswith(self.opener):
            return Thinking.OPEN
        return Thinking.OFF if end.endswith(self.closer) else Thinking.POSSIBLE


THINK_TAGS = ThinkingTags("<think>", "</think>", padding="\n", after_opener="\n", gap="\n\n")


class ReasoningParser:
    """Padding next to the tags is dropped. How the text is cut into pieces makes no difference."""

    def __init__(self, tags: ThinkingTags, state: Thinking, *, has_begun: bool = False) -> None:
        """With `has_begun`, the prompt already holds text that follows the last tag."""
        # Some models think again although the template has closed their thinking.
        self._state = Thinking.POSSIBLE if state is Thinking.CLOSED else state
        self._tags = tags
        self._closer = StopStrings([tags.closer])
        self._held: list[str] = []  # These pieces, none of them empty, may lead up to a tag.
        self._after_tag = state in (Thinking.OPEN, Thinking.CLOSED) and not has_begun

    @property
    def is_thinking(self) -> bool:
        return self._state is Thinking.OPEN

    def feed(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        if not last and self._decides_nothing(piece):
            self._hold(piece)
            return "", ""
        text = "".join(self._held) + piece
        self._held.clear()
        thinking, tags = "", self._tags
        if self._state is Thinking.POSSIBLE:
            start = text.lstrip()
            if start.startswith(tags.opener):
                self._state, self._after_tag, text = Thinking.OPEN, True, start.removeprefix(tags.opener)
            elif tags.opener.startswith(start) and not last:
                self._hold(text)
                return "", ""
            else:
                self._state = Thinking.OFF
        if self._state is Thinking.OPEN:
            thinking, closed, text = self._trim(text).partition(tags.closer)
            if not closed:
                if not last:
                    end = self._certain_length(thinking)
                    self._hold(thinking[end:])
                    thinking = thinking[:end]
                return thinking, ""
            self._state, self._after_tag, thinking = Thinking.OFF, True, thinking.rstrip(tags.padding)
        return thinking, self._trim(text)

    def _decides_nothing(self, piece: str) -> bool:
        """Whether the piece only lengthens held white space. A model may write any amount, so it is not read again."""
        if not piece:
            return True
        if not self._held:
            return False
        added = self._held[-1][-1] + piece
        return added.isspace() if self._state is Thinking.POSSIBLE else not added.strip(self._tags.padding)

    def _hold(self, text: str) -> None:
        if text:
            self._held.append(text)

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip(self._tags.padding)
            self._after_tag = not text
        return text

    def _certain_length(self, thinking: str) -> int:
        """The length without a possible start of the closer, and without the padding before that."""
        tail = thinking[-len(self._tags.closer) :]
        closer_start = len(thinking) - len(tail) + self._closer.partial_start(tail)
        return len(thinking[:closer_start].rstrip(self._tags.padding))
