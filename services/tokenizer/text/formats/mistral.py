"""Mistral's three ways to write calls, newest first. Its reasoning models think between [THINK] and [/THINK].

[TOOL_CALLS]f[ARGS]{"a": 1}
[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}
[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "a1B2c3D4e"}]
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import either, literal
from kvrelay.services.tokenizer.text.formats.base import Expected, OutputFormat, TemplateTurn, stream_json_arguments
from kvrelay.services.tokenizer.text.formats.hermes import JsonCallFormat
from kvrelay.services.tokenizer.text.formats.json_text import dumps
from kvrelay.services.tokenizer.text.formats.output import CALL_ID_PREFIX, NAME_CHARS, Output
from kvrelay.services.tokenizer.text.formats.reader import SPACE, SPACE_OR_COMMAS, Reader, Reading
from kvrelay.services.tokenizer.text.formats.reasoning import ThinkingTags
from kvrelay.services.tokenizer.text.formats.syntax import Function, Syntax

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
MISTRAL_THINKING = ThinkingTags("[THINK]", "[/THINK]")

_ID_CHARS = 9  # The templates that write ids refuse any other length.
_ID = f"[A-Za-z0-9]{{{_ID_CHARS}}}"
_OUR_ID = re.compile(f"{CALL_ID_PREFIX}({_ID})[0-9a-f]{{15}}")


@dataclass(frozen=True, kw_only=True)
class MistralFormat(OutputFormat):
    """A CALL is `NAME[ARGS]JSON`, or with `writes_id` `NAME[CALL_ID]ID[ARGS]JSON`."""

    writes_id: bool = False

    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        """The model's id begins the call's id, so that the next turn can show it to the model again."""
        yield from text.skip(SPACE)
        name, call_id = (yield from text.skip(NAME_CHARS)), ""
        if (yield from text.take(_CALL_ID)):
            call_id = yield from text.skip(NAME_CHARS)
        if not (out.may_call(name) and ((yield from text.take(_ARGS)) or (yield from text.sees("{")))):
            return False
        out.begin_call(name, call_id if re.fullmatch(_ID, call_id) else "")
        yield from stream_json_arguments(text, out, (_CALLS,))
        return True

    def write_call(self, name: str, arguments: Any) -> str:
        return name + _ARGS + dumps(arguments)

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        call_id = f"{syntax.text(_CALL_ID)} /{_ID}/" if self.writes_id else ""
        return f"{literal(function.name)} {call_id} {syntax.text(_ARGS)} {syntax.json_arguments(function)}"

    def adapt(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        return [_adapt(turn) for turn in turns]


class MistralListFormat(JsonCallFormat):
    """One JSON list holds all the calls."""

    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        """Reads all the calls of the list."""
        if not ((yield from text.expect("[")) and (yield from super().read_call(text, out))):
            return False
        while True:
            yield from text.skip(SPACE_OR_COMMAS)
            text.record()
            if (yield from text.take("]")):
                text.stop_recording()
                return True
            if not (yield from super().read_call(text, out)):
                return True

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return f"{_CALLS}[{', '.join(self.write_call(*call) for call in calls)}]"

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        head = literal(f'{{"name": "{function.name}", "arguments": ')
        return f'{head} {syntax.json_arguments(function)} /, "id": "{_ID}"/? "}}"'

    def adapt(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        return [_adapt(turn) for turn in turns]

    def _calls_after_opener(self, syntax: Syntax, expected: Expected) -> str:
        call = syntax.writer.rule(either(expected.calls))
        more = "" if expected.is_single else f'(", " {call})*'
        return rf'/ ?\[/ {call} {more} "]"'


def _adapt(turn: TemplateTurn) -> TemplateTurn:
    turn = dict(turn)
    turn.pop("reasoning", None)
    if reasoning := turn.pop("reasoning_content", ""):
        turn["content"] = MISTRAL_THINKING.opener + reasoning + MISTRAL_THINKING.closer + turn["content"]
    if turn["role"] == "tool":
        turn["tool_call_id"] = _short_id(turn.get("tool_call_id", ""))
    if "tool_calls" in turn:
        turn["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]
    return turn


def _short_id(call_id: str) -> str:
    if ours := _OUR_ID.fullmatch(call_id):
        return ours[1]
    return call_id if re.fullmatch(_ID, call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:_ID_CHARS]


_SHARED: dict[str, Any] = {"name": "mistral", "thinking": MISTRAL_THINKING, "call_open": _CALLS, "keeps_space": True}

MISTRAL = MistralFormat(signature=_ARGS, markers=(_CALLS, _CALL_ID, _ARGS), **_SHARED)
MISTRAL_WITH_IDS = MistralFormat(signature=_CALL_ID, markers=(_CALLS, _CALL_ID, _ARGS), writes_id=True, **_SHARED)
MISTRAL_LIST = MistralListFormat(signature=_CALLS, markers=(_CALLS,), **_SHARED)
