"""What the formats share that put each argument between tags, with strings written as they are."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import literal
from kvrelay.services.tokenizer.text.formats.bare_grammar import BareGrammar
from kvrelay.services.tokenizer.text.formats.base import OutputFormat
from kvrelay.services.tokenizer.text.formats.json_text import dumps, escape
from kvrelay.services.tokenizer.text.formats.output import NAME_CHARS, Output
from kvrelay.services.tokenizer.text.formats.reader import SPACE, Reader, Reading, Sink
from kvrelay.services.tokenizer.text.formats.schemas import (
    ANY_TYPE,
    JsonType,
    argument_types,
    bare_value_as_json,
    must_be_string,
)
from kvrelay.services.tokenizer.text.formats.syntax import Function, Syntax

_PYTHON_CONSTANTS = {JsonType.BOOLEAN: ("True", "False"), JsonType.NULL: ("None",)}


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(OutputFormat):
    """A CALL is `NAME name_close`, and then for each argument:

        key_open KEY key_close  padding VALUE padding  value_close line_end

    A value has no quotes, so its type comes from the tool's schema. A string keeps all its white space, and streams.
    Any other value is passed on when it is whole.
    """

    name_close: str
    key_open: str
    key_close: str
    json_key_close: str = ""  # If the format has this, it stands for `key_close` before a value that is no string.
    padding: str = ""
    value_close: str
    line_end: str = "\n"
    no_arguments: str = ""  # Some templates write this in a call that has no arguments.
    writes_python: bool = False  # The model may write True, False and None.
    writes_json: bool = False

    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        yield from text.skip(SPACE)
        name = yield from text.skip(NAME_CHARS)
        if not (out.may_call(name) and (yield from text.expect(self.name_close))):
            return False
        if not (yield from self._is_between_arguments(text)) or not (yield from text.peek()):
            return False
        out.begin_call(name)
        out.arguments("{")
        comma = ""
        while (yield from text.take(self.key_open)):
            key = yield from text.text_until(self.key_close[0], "\n")
            types = yield from self._read_key_close(text, argument_types(out.tools.get(name), key))
            if not types:
                break
            out.arguments(f"{comma}{dumps(key)}: ")
            comma = ", "
            if not (yield from self._read_value(text, types, out.arguments)):
                return True
        if (yield from text.peek()):
            out.arguments("}")
            out.end_call()
        return True

    def write_call(self, name: str, arguments: Any) -> str:
        pieces = [name, self.name_close]
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            pieces += self.key_open, key, self.key_close if is_string else self.json_key_close or self.key_close
            pieces += self.padding, value if is_string else dumps(value), self.padding, self.value_close, self.line_end
        return "".join(pieces)

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        arguments = _TaggedGrammar(syntax, function, self).arguments()
        if self.no_arguments:
            arguments += f" ({syntax.text(self.no_arguments)})?"
        return f"{literal(function.name)} {syntax.text(self.name_close)} {arguments}"

    def _is_between_arguments(self, text: Reader) -> Reading[bool]:
        """Skips white space, and says whether an argument, the call's end or the text's end is next."""
        yield from text.skip(SPACE)
        following = (self.key_open, *self.call_close.split("\n"), self.opener, self.section_close.strip())
        return bool((yield from text.sees(*following))) or not (yield from text.peek())

    def _read_key_close(self, text: Reader, types: Collection[JsonType]) -> Reading[Collection[JsonType]]:
        """The types that the value may have, or none if the tag is broken."""
        if not self.json_key_close:
            return types if (yield from text.expect(self.key_close)) else ()
        found = yield from text.take(self.key_close, self.json_key_close)
        if found == self.json_key_close:
            return ANY_TYPE - {JsonType.STRING}
        return {JsonType.STRING} if found else ()

    def _read_value(self, text: Reader, types: Collection[JsonType], sink: Sink) -> Reading[bool]:
        """Says whether the value ended before the text did."""
        yield from text.take(self.padding)
        if must_be_string((yield from text.peek()) or " ", types):
            sink('"')
            if has_ended := (yield from self._copy_value(text, lambda piece: sink(escape(piece)))):
                sink('"')
            return has_ended
        pieces: list[str] = []
        if has_ended := (yield from self._copy_value(text, pieces.append)):
            sink(bare_value_as_json("".join(pieces), types))
        return has_ended

    def _copy_value(self, text: Reader, sink: Sink) -> Reading[bool]:
        """Nothing escapes a closing tag inside a value. So one ends the value only where the call's syntax goes on."""
        closers = (self.padding + self.value_close, self.value_close)
        while (yield from text.until(closers, sink)):
            text.record()
            yield from text.take(*closers)
            is_end = yield from self._is_between_arguments(text)
            passed = text.stop_recording()
            if is_end:
                return True
            sink(passed)
        return False


class _TaggedGrammar(BareGrammar):
    def __init__(self, syntax: Syntax, function: Function, form: TaggedFormat) -> None:
        super().__init__(syntax, function)
        self._form = form

    def _member(self, key: str, schema: Any) -> str:
        form, text = self._form, self._syntax.text
        closer = form.padding + form.value_close
        every = self._alternatives(schema)
        strings = [each for each in every if each["type"] is JsonType.STRING]
        others = [each for each in every if each["type"] is not JsonType.STRING]
        values = [f"{text(form.key_close + form.padding)} {self._string(each, closer)}" for each in strings]
        if others:
            spellings = [self._json({"anyOf": others} if strings else schema)]
            for each in others:
                if form.writes_python and "enum" not in each:
                    spellings += map(literal, _PYTHON_CONSTANTS.get(each["type"], ()))
            key_close = text((form.json_key_close or form.key_close) + form.padding)
            values.append(f"{key_close} {self._either(spellings)} {text(closer)}")
        return f"{text(form.key_open)} {key} {self._either(values)} {text(form.line_end)}"
