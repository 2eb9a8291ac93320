"""Hermes, Qwen2.5 and Qwen3, and any model whose template knows no tools.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import literal
from kvrelay.services.tokenizer.text.formats.base import OutputFormat
from kvrelay.services.tokenizer.text.formats.json_text import (
    SURPLUS_BRACES,
    copy_value,
    dumps,
    loads_or_none,
    read_value,
)
from kvrelay.services.tokenizer.text.formats.output import Output
from kvrelay.services.tokenizer.text.formats.reader import SPACE, SPACE_OR_COMMAS, Reader, Reading
from kvrelay.services.tokenizer.text.formats.syntax import Function, Syntax

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


@dataclass(frozen=True, kw_only=True)
class JsonCallFormat(OutputFormat):
    """A call is one JSON object, with the tool's name and its arguments."""

    arguments_key: str = "arguments"

    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        """The arguments stream if the name comes first. A call whose last brace is missing is still a call."""
        if not (yield from text.expect("{")):
            return False
        name, arguments, has_begun = None, None, False
        while (yield from self._is_at_key(text)):
            key = loads_or_none((yield from read_value(text)))
            # Where no marker announces a call, JSON with other keys is an answer, and must not be held back.
            is_announced = self.opener or has_begun or (out.may_call(name) and name in out.tools)
            if not (is_announced or key in _CALL_KEYS):
                return False
            if not (yield from text.expect(":")):
                break
            yield from text.skip(SPACE)
            if key in _ARGUMENT_KEYS and not has_begun and out.may_call(name) and (yield from text.peek()) == "{":
                out.begin_call(str(name))
                has_begun = True
                if not (yield from copy_value(text, out.arguments, self.markers)):
                    return True
                continue
            value = yield from read_value(text, self.markers)
            if key == "name":
                name = loads_or_none(value)
            elif key in _ARGUMENT_KEYS:
                arguments = value
        is_closed = (yield from text.take("}")) or (yield from text.sees(*self.markers))
        if not has_begun:
            if not (is_closed and out.may_call(name) and (self.opener or name in out.tools)):
                return False
            out.begin_call(str(name))
            out.arguments(_as_arguments(arguments))
        out.end_call()
        yield from text.skip(SURPLUS_BRACES)
        return True

    def write_call(self, name: str, arguments: Any) -> str:
        return dumps({"name": name, self.arguments_key: arguments})

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        head = literal(f'{{"name": "{function.name}", "{self.arguments_key}": ')
        return f'{head} {syntax.json_arguments(function)} "}}"'

    def _is_at_key(self, text: Reader) -> Reading[bool]:
        yield from text.skip(SPACE_OR_COMMAS)
        return (yield from text.peek()) == '"'


def _as_arguments(written: str | None) -> str:
    """Some models write their arguments as a string that holds JSON."""
    value = loads_or_none(written or "null")
    if isinstance(value, str):
        return value or "{}"
    return "{}" if not written or written in ("null", "[]") else written


HERMES = JsonCallFormat(
    name="hermes",
    signature="<tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    call_open="<tool_call>\n",
    call_close="\n</tool_call>",
    separator="\n",
)
