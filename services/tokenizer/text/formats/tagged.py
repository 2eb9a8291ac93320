"""What the formats share that put each argument between tags, with strings written as they are."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import literal
from kvrelay.services.tokenizer.text.formats.base import OutputFormat
from kvrelay.services.tokenizer.text.formats.json_text import CLOSER_OF, copy_value, dumps, escape
from kvrelay.services.tokenizer.text.formats.output import NAME_CHARS, Output
from kvrelay.services.tokenizer.text.formats.reader import SPACE, SPACE_CHARS, Reader, Reading, Sink
from kvrelay.services.tokenizer.text.formats.schemas import ANY_TYPE, JsonType, bare_value_as_json, must_be_string
from kvrelay.services.tokenizer.text.formats.syntax import Function, Syntax
from kvrelay.services.tokenizer.text.formats.tagged_grammar import ArgumentTags, TaggedGrammar


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(ArgumentTags, OutputFormat):
    """A CALL is `NAME name_close`, and then the arguments.

    A value has no quotes, so its type comes from the tool's schema. A string keeps all its white space. Strings,
    arrays and objects stream, unless only the whole value shows which of them it is.
    """

    name_close: str
    no_arguments: str = ""  # Some templates write this in a call that has no arguments.
    writes_json: bool = False

    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        yield from text.skip(SPACE)
        name = yield from text.skip(NAME_CHARS)
        if not (out.may_call(name) and (yield from text.expect(self.name_close))):
            return False
        if not (yield from self.is_between_arguments(text)) or not (yield from text.peek()):
            return False
        out.begin_call(name)
        if (yield from _ArgumentReader(self, text, out, name).read()):
            out.end_call()
        return True

    def write_call(self, name: str, arguments: Any) -> str:
        pieces = [name, self.name_close]
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            key_close = self.key_close if is_string else self.non_string_key_close
            written = value if is_string else dumps(value)
            pieces += [self.key_open, key, key_close, self.padding, written, self.padding, self.value_close]
            pieces.append(self.line_end)
        return "".join(pieces)

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        arguments = TaggedGrammar(syntax, function, self).write()
        if self.no_arguments:
            arguments += f" ({syntax.text(self.no_arguments)})?"
        return f"{literal(function.name)} {syntax.text(self.name_close)} {arguments}"

    def is_between_arguments(self, text: Reader) -> Reading[bool]:
        """Skips white space, and says whether an argument, the call's end or the text's end is next."""
        yield from text.skip(SPACE)
        following = (self.key_open, *self.call_close.split("\n"), self.opener, self.section_close.strip())
        return bool((yield from text.sees(*following))) or not (yield from text.peek())


class _ArgumentReader:
    """Reads the arguments of one call, and passes them on as a JSON object."""

    def __init__(self, form: TaggedFormat, text: Reader, out: Output, name: str) -> None:
        self._form = form
        self._text = text
        self._out = out
        self._types = out.argument_types(name)
        self._keys: set[str] = set()
        self._closers = (form.padding + form.value_close, form.value_close)
        # Models sometimes leave a value open. It may then end at one of these.
        following = (form.key_open, form.call_close.partition("\n")[0])
        self._open_ends = tuple(form.padding + form.line_end[len(form.padding) :] + tag for tag in following)
        if not out.may_mend(name):
            self._open_ends = ()

    def read(self) -> Reading[bool]:
        """Says whether the arguments ended before the text was cut."""
        text, sink = self._text, self._out.arguments
        sink("{")
        while (yield from text.take(self._form.key_open)):
            key = yield from self._read_key()
            types = yield from self._read_key_close(self._types.of(key))
            if not (yield from text.peek()):
                return False
            sink(f"{', ' if self._keys else ''}{dumps(key)}: ")
            self._keys.add(key)
            if not (yield from self._read_value(types)):
                return False
            yield from text.skip(SPACE)
        if has_ended := bool((yield from text.peek())) or text.is_finished:
            sink("}")
        return has_ended

    def _read_key(self) -> Reading[str]:
        """A key ends where `key_close` begins, or where a broken one must have."""
        return (yield from self._text.text_until(self._form.key_close[0], ">", "\n"))

    def _read_key_close(self, types: Collection[JsonType]) -> Reading[Collection[JsonType]]:
        """The types that the value may have. Models sometimes leave out a tag here, or its end."""
        form, text = self._form, self._text
        if form.json_key_close:
            found = yield from text.take(form.key_close, form.json_key_close, '">', ">")
            if found == form.json_key_close:
                return ANY_TYPE - {JsonType.STRING}
            return {JsonType.STRING} if found == form.key_close else types
        first, *others = re.findall("[^>]*>", form.key_close)
        yield from text.take(first)
        for tag in others:
            yield from text.drop(tag)
        return types

    def _read_value(self, types: Collection[JsonType]) -> Reading[bool]:
        """Says whether the value ended before the text did."""
        text, sink = self._text, self._out.arguments
        yield from text.take(self._form.padding)
        if must_be_string((yield from text.peek()) or " ", types):
            sink('"')
            if has_ended := (yield from self._copy_value(lambda piece: sink(escape(piece)))):
                sink('"')
            return has_ended
        pieces: list[str] = []
        if JsonType.STRING not in types and (yield from text.peek()) in CLOSER_OF:
            has_ended = yield from copy_value(text, sink, self._closers, takes_python=True)
            has_ended = has_ended and (yield from self._copy_value(pieces.append))
            sink("".join(pieces).strip(SPACE_CHARS + "]}"))  # Only surplus brackets are dropped.
        elif has_ended := (yield from self._copy_value(pieces.append)):
            sink(bare_value_as_json("".join(pieces), types))
        return has_ended

    def _copy_value(self, sink: Sink) -> Reading[bool]:
        """Nothing escapes a tag inside a value. So one ends the value only where the call's syntax goes on."""
        text = self._text
        while found := (yield from text.until(self._closers + self._open_ends, sink)):
            if found in self._open_ends:
                if (yield from text.ahead(self._is_at_open_end())):
                    return True
            elif (yield from text.ahead(self._is_at_end())):
                yield from text.take(found)
                return True
            sink((yield from text.take(found)))
        return False

    def _is_at_end(self) -> Reading[bool]:
        yield from self._text.take(*self._closers)
        return (yield from self._form.is_between_arguments(self._text))

    def _is_at_open_end(self) -> Reading[bool]:
        """Whether what follows is an argument that the call still lacks, or ends the turn, or calls an offered tool."""
        form, text = self._form, self._text
        yield from text.skip(SPACE)
        if (yield from text.take(form.key_open)):
            key = yield from text.skip(NAME_CHARS)
            is_lacking = key in self._types.names and key not in self._keys
            return is_lacking and bool((yield from text.take(form.key_close, form.json_key_close)))
        if not (yield from text.expect(form.call_close)):
            return False
        yield from text.drop(form.section_close)
        if (yield from text.expect(form.call_open)):
            name = yield from text.skip(NAME_CHARS)
            return name in self._out.tools and (yield from text.expect(form.name_close))
        return text.is_finished and not (yield from text.peek())
