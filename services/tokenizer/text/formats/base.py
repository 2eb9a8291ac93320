"""The interface of an output format, with the behaviour that most families share."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import either
from kvrelay.services.tokenizer.text.formats.json_text import SURPLUS_BRACES, copy_value
from kvrelay.services.tokenizer.text.formats.output import NAME_CHARS, Output
from kvrelay.services.tokenizer.text.formats.reader import SPACE, Reader, Reading
from kvrelay.services.tokenizer.text.formats.reasoning import THINK_TAGS, Thinking, ThinkingTags
from kvrelay.services.tokenizer.text.formats.syntax import NEWLINES, Function, Syntax

TemplateTurn = dict[str, Any]
"""A message in the form that chat templates take."""


@dataclass(frozen=True)
class Expected:
    """What a grammar allows after the thinking."""

    calls: Sequence[str]  # These are the expressions of the calls that may be made. There may be none.
    answer: str = ""  # This is the expression of a constrained answer. Without one, text is free.
    is_forced: bool = False  # Only calls will do.
    is_single: bool = False
    thinking: Thinking = Thinking.OFF


@dataclass(frozen=True, kw_only=True)
class OutputFormat(ABC):
    """One family's way to write thinking and tool calls. It holds no state, so any thread may use it.

    Calls follow the text, in this layout, of which any part may be empty:

        section_open  call_open CALL call_close  separator  call_open CALL call_close  section_close

    A family says how to read, write and constrain one CALL. A grammar enforces the layout exactly, so that the template
    writes the same tokens in the next turn. The parser takes any white space in place of the layout's newlines.
    """

    name: str  # This is the value of --tool-format. A family's variants share it.
    signature: str  # A template that writes this when it renders a call has this format.
    markers: tuple[str, ...] = ()  # These pieces of the calls' syntax may be tokens of their own.
    end_tokens: tuple[str, ...] = ()  # These end a turn, whether or not the model's config says so.
    thinking: ThinkingTags = THINK_TAGS
    efforts: tuple[str, ...] = ()  # If the template takes any word as its reasoning effort, the model knows only these.
    section_open: str = ""
    call_open: str = ""
    call_close: str = ""
    separator: str = ""
    section_close: str = ""
    bare_opener: str = ""  # Models often leave out all of `call_open` but this end of it.
    newlines_first: bool = False  # Newlines may precede the calls even where no text does.
    newline_last: bool = False  # A newline may follow the calls.
    keeps_space: bool = False  # The template writes no white space of its own between text and calls.
    writes_json: bool = True  # Arguments are written as JSON. Otherwise templates fail on any but an object.
    marks_answer: bool = False  # Even a plain answer has markers, so the parser runs without tools too.

    @property
    def opener(self) -> str:
        """The marker at which text ends and calls begin."""
        layout = self.section_open or self.call_open
        return next((marker for marker in self.markers if layout.startswith(marker)), layout)

    @abstractmethod
    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        """Reads one CALL. It returns False, before it begins a call, if the text is none."""

    @abstractmethod
    def write_call(self, name: str, arguments: Any) -> str:
        """One CALL, for a template that writes none itself."""

    @abstractmethod
    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        """The expression of one CALL."""

    def read(self, text: Reader, out: Output) -> Reading[None]:
        """Reads all that follows the thinking. What only looks like the start of a call comes out as text."""
        while found := (yield from text.until(self._breaks_in_text(out), out.text)):
            if found not in (self.opener, self.bare_opener):
                yield from text.take(found)
                continue
            text.record()
            yield from text.take(found)
            before_call = (self.section_open + self.call_open).removeprefix(self.opener)
            if found == self.bare_opener:
                # That is less sure to begin a call, so the tool must be one that was offered.
                before_call = ""
                if (yield from text.ahead(text.skip(NAME_CHARS))) not in out.tools:
                    out.text(text.stop_recording())
                    continue
            while (yield from text.expect(before_call)) and (yield from self.read_call(text, out)):
                yield from text.drop(self.call_close)
                if not self.section_open:
                    break
                before_call = self.separator + self.call_open
                if not (yield from text.ahead(text.expect(before_call))):
                    yield from text.drop(self.section_close)
                    break
                text.record()
            out.text(text.stop_recording())

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = (self.call_open + self.write_call(name, arguments) + self.call_close for name, arguments in calls)
        return self.section_open + self.separator.join(written) + self.section_close

    def grammar(self, syntax: Syntax, expected: Expected) -> str:
        """The expression of all that follows the thinking."""
        free_text = syntax.without(self.opener, self.bare_opener)
        if not expected.calls:
            return expected.answer or free_text
        calls = self._calls_after_opener(syntax, expected)
        only_calls = f"{NEWLINES if self.newlines_first else ''} {syntax.text(self.opener)} {calls}"
        if expected.is_forced:
            return only_calls
        if expected.answer:
            return either([only_calls, expected.answer])
        options = [free_text, f"{syntax.until(self.opener, free_text)} {calls}"]
        if self.bare_opener:
            options.append(
                f"{syntax.until(self.bare_opener, free_text)} {self._calls_after_call_open(syntax, expected)}"
            )
        return either(options)

    def calls_in(self, answer: str) -> str:
        """The part of an answer from its first call on."""
        if not self.opener:
            return answer.lstrip() if answer.lstrip().startswith("{") else ""
        _, opener, rest = answer.partition(self.opener)
        return opener + rest

    def adapt(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        """The conversation as the family's templates need it."""
        return turns

    def amend(self, prompt: str) -> str:
        """The template's text, with past calls as the model wrote them where the template writes them otherwise."""
        return prompt

    def _breaks_in_text(self, out: Output) -> tuple[str, ...]:
        """What begins a call. After one there are also its closing tags, which models repeat or write late."""
        return (self.opener, self.bare_opener, *(self.call_close.split("\n") if out.num_calls else ()))

    def _calls_after_opener(self, syntax: Syntax, expected: Expected) -> str:
        """The expression of all that follows the marker `opener`."""
        first = syntax.text((self.section_open + self.call_open).removeprefix(self.opener))
        return f"{first} {self._calls_after_call_open(syntax, expected)}"

    def _calls_after_call_open(self, syntax: Syntax, expected: Expected) -> str:
        """The expression of the calls, from the first CALL on."""
        call = syntax.writer.rule(f"{either(expected.calls)} {syntax.text(self.call_close)}")
        more = "" if expected.is_single else f"({syntax.text(self.separator + self.call_open)} {call})*"
        last = r'"\n"?' if self.newline_last else ""
        return syntax.writer.rule(f"{call} {more} {syntax.text(self.section_close)} {last}")


def stream_json_arguments(text: Reader, out: Output, breaks: tuple[str, ...]) -> Reading[None]:
    """Reads the arguments of the call that has just begun, and ends it. Arguments that are missing are `{}`."""
    yield from text.skip(SPACE)
    first = yield from text.peek()
    if first == "{":
        if (yield from copy_value(text, out.arguments, breaks)):
            out.end_call()
            yield from text.skip(SURPLUS_BRACES)
    elif first or text.is_finished:
        out.arguments("{}")
        out.end_call()


def one_call_a_turn(turns: list[TemplateTurn]) -> list[TemplateTurn]:
    """For templates that take no more: each call becomes a turn, followed by its result."""
    split: list[TemplateTurn] = []
    rest = deque(turns)
    while rest:
        turn = rest.popleft()
        calls, results = turn.get("tool_calls", ()), []
        if len(calls) < 2:
            split.append(turn)
            continue
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        places = {call["id"]: place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            # The turn's text and thinking go with its first call.
            rest_of_turn = turn if place == 0 else {"role": turn["role"], "content": ""}
            split.append(rest_of_turn | {"tool_calls": [call]})
            split += results[place : place + 1]
        split += results[len(calls) :]
    return split
