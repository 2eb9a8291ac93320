"""Gemma 4. Its arguments are like JSON, with bare keys, and with strings that have a quote token and no escapes.

<|channel>thought
…
<channel|><|tool_call>call:f{a:1,b:[<|"|>x<|"|>]}<tool_call|>
"""

import itertools
import secrets
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import NOTHING, literal, repeat
from kvrelay.services.tokenizer.grammar.schema.budget import TooComplex
from kvrelay.services.tokenizer.grammar.schema.shapes import Kind, Schemas, Shape
from kvrelay.services.tokenizer.text.formats.bare_grammar import JSON_CONSTANTS, BareGrammar
from kvrelay.services.tokenizer.text.formats.base import OutputFormat, TemplateTurn
from kvrelay.services.tokenizer.text.formats.json_text import CLOSER_OF, QUOTES, dumps, escape, quoted_as_json
from kvrelay.services.tokenizer.text.formats.output import NAME_CHARS, Output
from kvrelay.services.tokenizer.text.formats.reader import SPACE, SPACE_OR_COMMAS, Reader, Reading, Sink
from kvrelay.services.tokenizer.text.formats.reasoning import ThinkingTags
from kvrelay.services.tokenizer.text.formats.schemas import ANY_TYPE, bare_value_as_json
from kvrelay.services.tokenizer.text.formats.syntax import Function, Syntax

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL = "call:"
_CALL_OPEN = _OPEN + _CALL
_CONSTANTS = JSON_CONSTANTS | {Kind.NULL: ("null", "None")}  # Earlier templates write None.
_MAX_DEPTH = 256  # llguidance follows rules by recursion.
_TEXT_MARK = secrets.token_hex(16)  # See `adapt`. No client can know it.


class Gemma4Format(OutputFormat):
    """A CALL is `NAME{ARGUMENTS}`, and its arguments are passed on as JSON."""

    def read(self, text: Reader, out: Output) -> Reading[None]:
        """Right after its thinking, the model sometimes leaves out the token that opens a call."""
        text.record()
        if (yield from text.take(_CALL)):
            name = yield from text.ahead(text.skip(NAME_CHARS))
            if name in out.tools and out.may_mend(name) and (yield from self.read_call(text, out)):
                yield from text.drop(_CLOSE)
        out.text(text.stop_recording())
        yield from super().read(text, out)

    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        """The model sometimes puts the arguments in round brackets."""
        name = yield from text.skip(NAME_CHARS)
        yield from text.skip(SPACE)
        if not (out.may_call(name) and (opener := (yield from text.take("{", "(")))):
            return False
        out.begin_call(name)
        if (yield from _object_as_json(text, out.arguments, is_round=opener == "(")):
            out.end_call()
        return True

    def write_call(self, name: str, arguments: Any) -> str:
        return name + _write(arguments)

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        return f"{literal(function.name)} {_Gemma4Grammar(syntax, function).write()}"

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


def _object_as_json(text: Reader, sink: Sink, *, is_round: bool) -> Reading[bool]:
    """Reads from after the opening bracket, and says whether the object ended before the text did.

    The model sometimes writes keys and strings in ordinary quotes, and with escapes.
    """
    sink("{")
    closers, comma = ["}"], ""
    ends, key_ends = (("}", "]", ")"), (":", "=")) if is_round else (("}", "]"), (":",))
    while closers:
        yield from text.skip(SPACE_OR_COMMAS)
        is_at_end = not (yield from text.peek())
        if is_at_end and not text.is_finished:
            return False
        if is_at_end or (yield from text.sees(_CLOSE, _OPEN)) or (yield from text.take(*ends)):
            sink(closers.pop())
            comma = ", "
            continue
        sink(comma)
        comma = ", "
        if closers[-1] == "}":
            sink(dumps((yield from _read_key(text, key_ends))) + ": ")
        opener = yield from text.take(_QUOTE, *CLOSER_OF)
        if opener == _QUOTE:
            sink('"')
            yield from text.until((_QUOTE,), lambda piece: sink(escape(piece)))
            if not (yield from text.take(_QUOTE)):
                return False
            sink('"')
        elif opener:
            sink(opener)
            closers.append(CLOSER_OF[opener])
            comma = ""
        elif (yield from text.peek()) in QUOTES:
            if not (yield from quoted_as_json(text, sink)):
                return False
        else:
            word = yield from text.text_until(",", *ends, _CLOSE, _OPEN)
            if (yield from text.peek()) or text.is_finished:
                sink(bare_value_as_json(word, ANY_TYPE))
    return True


def _read_key(text: Reader, ends: tuple[str, ...]) -> Reading[str]:
    if quote := (yield from text.take(_QUOTE, '"')):
        key = yield from text.text_until(quote, _CLOSE)
        yield from text.take(quote)
    else:
        key = (yield from text.text_until(*ends, "}", _CLOSE, _OPEN)).strip()
    yield from text.skip(SPACE)
    yield from text.take(*ends)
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
        self._names: dict[tuple[int, ...], str] = {}  # The keys are the ids of schemas that apply together.
        self._written: dict[Shape, list[str]] = {}
        self._unwritten: list[tuple[str, Schemas]] = []

    def _arguments(self, shapes: list[Shape]) -> str:
        whole = self._either(map(self._object, shapes))
        for _ in range(_MAX_DEPTH):
            level, self._unwritten = self._unwritten, []
            for name, schemas in level:
                self._writer.define(name, self._union(self._shapes(schemas)))
            if not self._unwritten:
                return whole
        raise TooComplex

    def _member(self, key: str, name: str, schemas: Schemas) -> str:
        return f'{key} ":" {self._value(schemas)}'

    def _value(self, schemas: Schemas) -> str:
        key = tuple(map(id, schemas))
        if key not in self._names:
            self._names[key] = self._writer.new_name()
            self._unwritten.append((self._names[key], schemas))
        return self._names[key]

    def _union(self, shapes: list[Shape]) -> str:
        options = []
        if strings := self._strings(shapes):
            quoted = self._custom_text(_QUOTE) or self._syntax.until(_QUOTE, strings)
            options.append(f"{self._syntax.text(_QUOTE)} {quoted}")
        for shape in shapes:
            if shape not in self._written:
                self._written[shape] = self._unquoted(shape)
            options += self._written[shape]
        return self._either(options)

    def _unquoted(self, shape: Shape) -> list[str]:
        options, kinds = self._scalars(shape, _CONSTANTS), self._kinds(shape)
        if kinds & Kind.OBJECT:
            options.append(self._object(shape))
        if kinds & Kind.ARRAY:
            options.append(f'"[" {self._items(shape)} "]"')
        return options

    def _object(self, shape: Shape) -> str:
        return f'"{{" {self._members(shape, literal(","))} "}}"'

    def _items(self, shape: Shape) -> str:
        """All the items of a tuple are required."""
        least, most = shape.num_items
        if shape.has_unique_items and shape.num_items.allows(max(2, least)):
            self._cannot_enforce("uniqueItems")
        places = range(shape.num_first_items + 1)[:most]
        self._budget.spend(len(places))
        values = [self._value(each) for each in itertools.takewhile(self._shapes, map(shape.item_schemas, places))]
        first, rest = values[: shape.num_first_items], values[shape.num_first_items :]
        written = ' "," '.join(first)
        if not rest:
            return written or NOTHING
        if not first:
            return self._writer.separated(rest[0], literal(","), least, most)
        most_others = None if most is None else most - len(first)
        others = repeat(f'("," {rest[0]})', max(0, least - len(first)), most_others)
        return f"{written} {others}"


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
