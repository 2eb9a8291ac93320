"""Gemma 4. Its arguments are like JSON, with bare keys, and with strings that have a quote token and no escapes.

<|channel>thought
…
<channel|><|tool_call>call:f{a:1,b:[<|"|>x<|"|>]}<tool_call|>
"""

import secrets
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import NOTHING, literal, repeat
from kvrelay.services.tokenizer.text.formats.bare_grammar import BareGrammar
from kvrelay.services.tokenizer.text.formats.base import OutputFormat, TemplateTurn
from kvrelay.services.tokenizer.text.formats.json_text import CLOSER_OF, dumps, escape
from kvrelay.services.tokenizer.text.formats.output import NAME_CHARS, Output
from kvrelay.services.tokenizer.text.formats.reader import SPACE, SPACE_OR_COMMAS, Reader, Reading, Sink
from kvrelay.services.tokenizer.text.formats.reasoning import ThinkingTags
from kvrelay.services.tokenizer.text.formats.schemas import ANY_TYPE, JsonType, Schema, bare_value_as_json, list_of
from kvrelay.services.tokenizer.text.formats.syntax import Function, Syntax

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL_OPEN = f"{_OPEN}call:"
_TEXT_MARK = secrets.token_hex(16)  # See `adapt`. No client can know it.


class Gemma4Format(OutputFormat):
    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        name = yield from text.skip(NAME_CHARS)
        if not (out.may_call(name) and (yield from text.expect("{"))):
            return False
        out.begin_call(name)
        if (yield from _object_as_json(text, out.arguments)):
            out.end_call()
        return True

    def write_call(self, name: str, arguments: Any) -> str:
        return name + _write(arguments)

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        return f"{literal(function.name)} {_Gemma4Grammar(syntax, function).whole()}"

    def adapt(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        """The template puts a turn's text after its calls' results, and then ends the turn and opens no other.

        So the text goes in as the name of a first call, and `amend` takes that call's syntax away again.
        """
        return [_adapt(turn) for turn in turns]

    def amend(self, prompt: str) -> str:
        return prompt.replace(_CALL_OPEN + _TEXT_MARK, "").replace(f"{_TEXT_MARK}{{}}{_CLOSE}", "")


def _adapt(turn: TemplateTurn) -> TemplateTurn:
    if turn["role"] == "tool":  # The template needs a name for a result whose id is that of no call.
        return {"name": "unknown"} | turn
    if not (turn.get("tool_calls") and turn["content"]):
        return turn
    function = {"name": _TEXT_MARK + turn["content"] + _TEXT_MARK, "arguments": {}}
    call = {"id": _TEXT_MARK, "type": "function", "function": function}
    return turn | {"content": "", "tool_calls": [call, *turn["tool_calls"]]}


def _object_as_json(text: Reader, sink: Sink) -> Reading[bool]:
    """Reads from after the opening brace, and says whether the object ended before the text did."""
    sink("{")
    closers, comma = ["}"], ""
    while closers:
        yield from text.skip(SPACE_OR_COMMAS)
        if not (yield from text.peek()):
            return False
        if (yield from text.sees(_CLOSE, _OPEN)) or (yield from text.take("}", "]")):
            sink(closers.pop())
            comma = ", "
            continue
        sink(comma)
        comma = ", "
        if closers[-1] == "}":
            sink(dumps((yield from _read_key(text))) + ": ")
        opener = yield from text.take(_QUOTE, *CLOSER_OF)
        if opener == _QUOTE:
            sink('"')
            yield from text.until((_QUOTE,), lambda piece: sink(escape(piece)))
            if (yield from text.take(_QUOTE)):
                sink('"')
        elif opener:
            sink(opener)
            closers.append(CLOSER_OF[opener])
            comma = ""
        else:
            word = yield from text.text_until(*",}]", _CLOSE, _OPEN)
            if (yield from text.peek()):
                sink(bare_value_as_json(word, ANY_TYPE))
    return True


def _read_key(text: Reader) -> Reading[str]:
    if (yield from text.take(_QUOTE)):
        key = yield from text.text_until(_QUOTE)
        yield from text.take(_QUOTE)
    else:
        key = (yield from text.text_until(":", "}", _CLOSE, _OPEN)).strip()
    yield from text.expect(":")
    yield from text.skip(SPACE)
    return key


def _write(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return dumps(value)


class _Gemma4Grammar(BareGrammar):
    """Schemas may refer to themselves, so each value gets its rule's name first and the rule's body later."""

    def __init__(self, syntax: Syntax, function: Function) -> None:
        super().__init__(syntax, function)
        self._names: dict[int | str, str] = {}  # The keys are references, or the ids of schemas.
        self._unwritten: list[tuple[str, Any]] = []

    def whole(self) -> str:
        whole = self._value(self._function.schema)
        while self._unwritten:
            name, schema = self._unwritten.pop()
            body = self._either(self._typed(each) for each in self._alternatives(schema))
            self._writer.define(name, body)
        return whole

    def _member(self, key: str, schema: Any) -> str:
        return f'{key} ":" {self._value(schema)}'

    def _value(self, schema: Any) -> str:
        """The function's schema holds every schema that comes here, so their ids stay their own."""
        is_reference = isinstance(schema, dict) and schema.keys() == {"$ref"}
        key = str(schema["$ref"]) if is_reference else id(schema)
        if key not in self._names:
            self._names[key] = self._writer.new_name()
            self._unwritten.append((self._names[key], schema))
        return self._names[key]

    def _typed(self, schema: Schema) -> str:
        kind, text = schema["type"], self._syntax.text
        if kind is JsonType.STRING:
            return f"{text(_QUOTE)} {self._string(schema, _QUOTE)}"
        if kind is JsonType.NULL:
            return '("null" | "None")'  # Earlier templates write None.
        if kind not in (JsonType.OBJECT, JsonType.ARRAY):
            return self._json(schema)
        if values := list_of(schema, "enum"):
            return self._either(text(_write(value)) for value in values)
        if kind is JsonType.OBJECT:
            return f'"{{" {self._members(schema, literal(","))} "}}"'
        return f'"[" {self._items(schema)} "]"'

    def _items(self, schema: Schema) -> str:
        """All the items of a tuple are required."""
        self._refuse_or_report(schema, ("contains", "unevaluatedItems"))
        if schema.get("uniqueItems"):
            self._syntax.cannot_enforce(self._function, "uniqueItems")
        leading = list_of(schema, "prefixItems") or list_of(schema, "items")
        rest = schema.get("additionalItems" if list_of(schema, "items") else "items", True)
        most = self._count(schema, "maxItems")
        written = [self._value(each) for each in leading[:most]]
        least = self._count(schema, "minItems") or 0
        first = ' "," '.join(written)
        if rest is False or most == len(written):
            return first or NOTHING
        if not written:
            return self._writer.separated(self._value(rest), literal(","), least, most)
        others = repeat(f'("," {self._value(rest)})', max(0, least - len(written)), most and most - len(written))
        return f"{first} {others}"


GEMMA4 = Gemma4Format(
    name="gemma4",
    signature=_CALL_OPEN,
    markers=(_OPEN, _CLOSE, _QUOTE),
    end_tokens=("<|tool_response>",),
    thinking=ThinkingTags(
        "<|channel>thought", "<channel|>", padding="\n", after_opener="\n", markers=("<|channel>", "<channel|>")
    ),
    call_open=_CALL_OPEN,
    call_close=_CLOSE,
    keeps_space=True,
    writes_json=False,
)
