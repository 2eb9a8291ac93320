"""Splits one choice's text into thinking, answer and tool calls while it streams."""

from typing import Generic, TypeVar

from kvrelay.services.tokenizer.job import Delta, Finish, ToolCall
from kvrelay.services.tokenizer.steps import Steps
from kvrelay.services.tokenizer.text.formats.output import Output, ThinkingOutput
from kvrelay.services.tokenizer.text.formats.reader import Reader
from kvrelay.services.tokenizer.text.formats.reasoning import ReasoningParser, Thinking
from kvrelay.services.tokenizer.text.formats.turn import Turn

OutputT = TypeVar("OutputT", bound=Output)

_RESUME_CHARS = 1024
_SIZE_PER_CHAR = 8


class TurnParser:
    """Owns the parsers of one choice. One thread at a time may use it. How the text is cut makes no difference."""

    def __init__(self, turn: Turn) -> None:
        self.num_calls = 0
        self.is_done = False  # The one call that is allowed is complete.
        self._turn = turn
        self._reasoning = self._calls_in_thinking = self._calls = None
        if turn.thinking is not Thinking.OFF:
            self._reasoning = ReasoningParser(turn.format.thinking, turn.thinking, has_begun=bool(turn.written))
            self._calls_in_thinking = _CallsInThinking(turn) if turn.tools else None
        if turn.reads_calls:
            self._calls = _CallParser(turn, Output)

    def resume(self) -> Steps[None]:
        """Reads the start of the answer, which the prompt holds. It comes before the first `parse`."""
        if calls := self._calls:
            written = self._turn.written_answer
            for start in range(0, len(written), _RESUME_CHARS):
                piece = written[start : start + _RESUME_CHARS]
                yield len(piece) * _SIZE_PER_CHAR
                calls.feed(piece, last=False)
            calls.out.forget()

    def parse(self, delta: Delta) -> None:
        """Moves the thinking and the calls out of the delta's text, and counts its tokens if they are thinking."""
        last = delta.finish is not None
        calls: list[ToolCall] = []
        was_thinking = False
        if reasoning := self._reasoning:
            was_thinking = reasoning.is_thinking
            delta.reasoning, delta.text = reasoning.feed(delta.text, last=last)
            was_thinking = was_thinking or reasoning.is_thinking or bool(delta.reasoning)
            if self._calls_in_thinking and was_thinking:
                delta.reasoning = self._calls_in_thinking.feed(delta.reasoning)
                if last or not reasoning.is_thinking:
                    rest, calls = self._calls_in_thinking.end(
                        ends_turn=reasoning.is_thinking and delta.finish is Finish.STOP
                    )
                    delta.reasoning += rest
        if self._calls and (delta.text or last):
            self._calls.feed(delta.text, last=last, is_finished=delta.finish is Finish.STOP)
            thinking, delta.text, parts = self._calls.out.take()
            delta.reasoning += thinking
            calls += parts
        if was_thinking or delta.reasoning:
            delta.num_reasoning_tokens = len(delta.token_ids)
        if self._turn.is_single:
            calls = [part for part in calls if part.index == 0]
            out = self._calls.out if self._calls else None
            # The grammar of a forced call ends the output itself.
            self.is_done = out is not None and not self._turn.is_forced and out.has_whole_call
        self.num_calls += sum(1 for part in calls if part.id)
        delta.tool_calls = calls or None


class _CallParser(Generic[OutputT]):
    """Runs a format's parser."""

    def __init__(self, turn: Turn, make_output: type[OutputT]) -> None:
        self._reader = Reader()
        self.out = make_output(
            self._reader, turn.tools, turn.allowed, keeps_space=turn.format.keeps_space, is_forced=turn.is_forced
        )
        self._reading = turn.format.read(self._reader, self.out)

    def feed(self, piece: str, *, last: bool, is_finished: bool = False) -> None:
        self._reader.is_finished = is_finished
        self._reader.add(piece, last=last)
        next(self._reading, None)
        if last:
            self.out.end()


class _CallsInThinking:
    """Holds back the calls inside thinking. They are thinking too, unless the turn ends with them.

    Models sometimes forget to close their thinking before a call, and the client would see a turn with nothing in it.
    """

    def __init__(self, turn: Turn) -> None:
        self._parser = _CallParser(turn, ThinkingOutput)
        self._held: list[str] = []
        self._num_released = 0

    def feed(self, thinking: str, *, last: bool = False) -> str:
        """What is now certain to be thinking."""
        self._held.append(thinking)
        self._parser.feed(thinking, last=last)
        count = self._parser.out.num_certain_chars - self._num_released
        if not count:
            return ""
        held = "".join(self._held)
        self._held = [held[count:]]
        self._num_released += count
        return held[:count]

    def end(self, *, ends_turn: bool) -> tuple[str, list[ToolCall]]:
        """The rest of the thinking, and the calls."""
        thinking, out = self.feed("", last=True), self._parser.out
        if ends_turn and out.num_calls and not out.is_in_call:
            _, _, calls = out.take()
            return thinking, calls
        return thinking + "".join(self._held), []
