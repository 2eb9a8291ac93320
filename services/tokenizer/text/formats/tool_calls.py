"""Finds tool calls in a model's text while it streams.

hermes   any text, then  <tool_call>{"name": "f", "arguments": {…}}</tool_call>  once or more
llama3   from the start  {"name": "f", "parameters": {…}}  once or more, with `;` between
"""

import json
import re
import secrets
from collections.abc import Collection, Generator
from dataclasses import dataclass

from kvrelay.services.tokenizer.job import ToolCall


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str
    separator: str
    arguments_key: str


HERMES = ToolFormat("<tool_call>", "</tool_call>", "\n", "arguments")
LLAMA3 = ToolFormat("", "", "; ", "parameters")
TOOL_FORMATS = {"hermes": HERMES, "llama3": LLAMA3}

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call.
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class ToolCallParser:
    """Text that turns out not to call an offered tool comes out as text. Whitespace around calls is dropped.

    The parser is a coroutine that is sent one character at a time, so how the text is cut makes no difference.
    A model may write any amount before a call is certain, so what is held is not read again for each character.
    """

    def __init__(self, form: ToolFormat, names: Collection[str], *, parallel: bool) -> None:
        self.num_calls = 0
        self.done = False  # The one call that is allowed is complete.
        self._form = form
        self._names = names
        self._parallel = parallel
        self._held: list[str] = []  # These characters are neither text nor a call yet.
        self._text = ""
        self._parts: list[ToolCall] = []
        self._reader = self._read_tagged() if form.opener else self._read_bare()
        next(self._reader)

    def feed(self, piece: str, *, last: bool) -> tuple[str, list[ToolCall]]:
        """The text and the parts of calls that are now certain."""
        for char in piece:
            if not self.done:
                self._reader.send(char)
        if last and not (self.num_calls and self._form.closer.startswith("".join(self._held).strip(" \n;"))):
            self._release()
        result = self._text, self._parts
        self._text, self._parts = "", []
        return result

    def _read_tagged(self) -> Generator[None, str, None]:
        opener, closer = self._form.opener, self._form.closer
        marker = ""  # This is what is held, without the white space that leads it.
        while True:
            self._held.append(char := (yield))
            if marker or not char.isspace():
                marker += char
            if marker == opener:
                marker = ""
                while (char := (yield)).isspace():
                    self._held.append(char)
                self._held.append(char)
                if char != "{" or not (yield from self._read_call()):
                    self._release()
            elif self.num_calls and closer.startswith(marker):
                if marker == closer:
                    marker = ""
                    self._held.clear()
            elif not opener.startswith(marker):
                marker = char if char == opener[0] else ""
                self._release(keep=1 if marker or char.isspace() else 0)

    def _read_bare(self) -> Generator[None, str, None]:
        tag = ""  # This much of the tag is held.
        while True:
            self._held.append(char := (yield))
            if _PYTHON_TAG.startswith(tag + char):
                tag += char
            elif tag not in ("", _PYTHON_TAG):
                break
            elif char.isspace() or (char == ";" and self.num_calls and not tag):
                continue
            elif char == "{" and (yield from self._read_call()):
                tag = ""
            else:
                break
        self._release()
        while True:
            char = yield
            self._text += char

    def _read_call(self) -> Generator[None, str, bool]:
        """Reads the object whose `{` was just held, and says whether it was a call."""
        start = len(self._held) - 1
        depth, in_string, escaped = 1, False, False
        named = in_arguments = False
        may_stream = True
        while depth:
            char = yield
            if in_string:
                in_string, escaped = escaped or char != '"', char == "\\" and not escaped
            else:
                in_string = char == '"'
                depth += (char in "{[") - (char in "}]")
            if in_arguments:
                self._add_arguments(char)
                in_arguments = depth > 1
            elif not named:
                self._held.append(char)
                if may_stream and char == "{" and not in_string:
                    may_stream = False  # Only the first inner object can be the arguments that follow the name.
                    head = _HEAD.fullmatch("".join(self._held[start:]))
                    if head and head[1] in self._names:
                        self._begin(head[1], "{")
                        named = in_arguments = True
        if not named and not self._read_whole("".join(self._held[start:])):
            return False
        self.done = not self._parallel
        return True

    def _read_whole(self, text: str) -> bool:
        """Takes a call that could not be streamed: its name came last, or its arguments are a string or missing."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        if not isinstance(call.get("name"), str) or call["name"] not in self._names:
            return False
        arguments = call.get("arguments", call.get("parameters")) or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._begin(call["name"], text.encode(errors="replace").decode())  # JSON can spell lone surrogates.
        return True

    def _begin(self, name: str, arguments: str) -> None:
        self._held.clear()
        self._parts.append(ToolCall(self.num_calls, "call_" + secrets.token_hex(12), name, arguments))
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._parts:
            self._parts.append(ToolCall(self.num_calls - 1))
        self._parts[-1].arguments += text

    def _release(self, keep: int = 0) -> None:
        end = len(self._held) - keep
        self._text += "".join(self._held[:end])
        del self._held[:end]
