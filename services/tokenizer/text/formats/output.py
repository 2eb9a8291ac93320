"""Where a format's parser puts what it has read."""

import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kvrelay.services.tokenizer.job import Tool, ToolCall
from kvrelay.services.tokenizer.text.formats.json_text import unwrap_input
from kvrelay.services.tokenizer.text.formats.reader import Reader, Reading
from kvrelay.services.tokenizer.text.formats.schemas import ArgumentTypes, parameters_of

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
NAME_CHARS = re.compile(r"[\w.:/-]*")
CALL_ID_PREFIX = "call_"

_CALL_ID_CHARS = 24


@dataclass(slots=True)
class _Part:
    """A part of a call that the client has not been given yet."""

    call: ToolCall
    pieces: list[str] = field(default_factory=list)


class Output:
    """Owns one choice's text and calls until `take`. It names calls, and drops the white space around them."""

    def __init__(
        self,
        source: Reader,
        tools: Mapping[str, Tool],
        allowed: Collection[str] | None,
        *,
        keeps_space: bool,
        is_forced: bool,
    ) -> None:
        """With `keeps_space`, white space between text and a call stays part of the text."""
        self.tools = tools
        self.num_calls = 0
        self.is_in_call = False
        self._source = source
        self._allowed = allowed
        self._keeps_space = keeps_space
        self._is_forced = is_forced
        self._argument_types: dict[str, ArgumentTypes] = {}
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._has_text = False
        self._spaces: list[str] = []  # This white space is text only if no call follows.
        self._parts: list[_Part] = []
        self._echo = ""  # The client sent this text itself, so it is not passed on if it comes out next.
        self._custom: tuple[Reader, Reading[None]] | None = None  # These unwrap the input of a custom tool's call.

    @property
    def has_whole_call(self) -> bool:
        return self.num_calls > (1 if self.is_in_call else 0)

    def thinking(self, text: str) -> None:
        self._thoughts.append(text)

    def text(self, text: str) -> None:
        if self._echo:
            text = self._without_echo(text)
        words = text.rstrip() if self.tools else text
        if words:
            self._texts += [*self._spaces, words]
            self._spaces.clear()
            self._has_text = True
        if len(words) < len(text):
            self._spaces.append(text[len(words) :])

    def may_call(self, name: object) -> bool:
        """A tool that was not offered may be called, so that the client can tell the model that it does not exist."""
        if not (self.tools and isinstance(name, str) and TOOL_NAME.fullmatch(name)):
            return False
        return self._allowed is None or name in self._allowed

    def may_mend(self, name: str) -> bool:
        """Whether a parser may guess at what a broken call of this tool lacks.

        A call that a grammar enforces is never broken, and a guess could make of it a call that no grammar allowed.
        """
        tool = self.tools.get(name)
        return not (self._is_forced or (tool and (tool.strict or tool.input_constraint)))

    def argument_types(self, name: str) -> ArgumentTypes:
        if name not in self.tools:
            return ArgumentTypes(None)
        if name not in self._argument_types:
            self._argument_types[name] = ArgumentTypes(parameters_of(self.tools[name]))
        return self._argument_types[name]

    def begin_call(self, name: str, id_start: str = "") -> None:
        """What the reader has recorded was the start of this call, and so is not text."""
        self._source.stop_recording()
        if self._keeps_space and self._has_text and not self.num_calls:
            self._texts += self._spaces
        self._spaces.clear()
        self._echo = ""
        is_custom = name in self.tools and self.tools[name].is_custom
        call_id = CALL_ID_PREFIX + (id_start + secrets.token_hex(_CALL_ID_CHARS))[:_CALL_ID_CHARS]
        self._parts.append(_Part(ToolCall(self.num_calls, call_id, name, is_custom=is_custom)))
        self.num_calls += 1
        self.is_in_call = True
        self._custom = None
        if is_custom:
            reader = Reader()
            self._custom = reader, unwrap_input(reader, self._add_arguments)

    def arguments(self, text: str, *, last: bool = False) -> None:
        """A piece of the open call's JSON."""
        if self._custom:
            reader, reading = self._custom
            reader.add(text, last=last)
            next(reading, None)
        else:
            self._add_arguments(text)

    def end_call(self) -> None:
        self.arguments("", last=True)
        self.is_in_call = False

    def end(self) -> None:
        """The output has ended, so the white space that was held back is text, unless there was a call."""
        if not self.num_calls:
            self._texts += self._spaces

    def forget(self) -> None:
        """Drops all that has been read, which was in the prompt. A call that is still open will be given whole."""
        self._thoughts, self._texts, self._spaces = [], [], []
        self._parts = self._parts[-1:] if self.is_in_call else []
        self.num_calls = len(self._parts)
        for part in self._parts:
            part.call.index = 0
        self._echo = "" if self.is_in_call else self._source.undecided()

    def take(self) -> tuple[str, str, list[ToolCall]]:
        """The thinking, the text and the parts of calls that have become certain since the last call."""
        for part in self._parts:
            part.call.arguments = "".join(part.pieces)
        taken = "".join(self._thoughts), "".join(self._texts), [part.call for part in self._parts]
        self._thoughts, self._texts, self._parts = [], [], []
        return taken

    def _without_echo(self, text: str) -> str:
        if self._echo.startswith(text):  # More of the echo may follow.
            self._echo = self._echo[len(text) :]
            return ""
        echo, self._echo = self._echo, ""
        return text.removeprefix(echo)

    def _add_arguments(self, text: str) -> None:
        if text:
            if not self._parts:
                self._parts.append(_Part(ToolCall(self.num_calls - 1, is_custom=self._custom is not None)))
            self._parts[-1].pieces.append(text)


class ThinkingOutput(Output):
    """The output of a parser that reads thinking. It keeps only the calls that no text has followed."""

    num_certain_chars = 0  # This many characters are thinking, whatever follows.

    def thinking(self, text: str) -> None:
        self.text(text)

    def text(self, text: str) -> None:
        if words := text.rstrip():
            self.num_certain_chars = self._source.offset - (len(text) - len(words))
            self._parts.clear()
            self.num_calls = 0
