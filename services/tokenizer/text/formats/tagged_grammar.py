"""The grammar of arguments that stand between tags. Arrays and objects among them are JSON."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import either
from kvrelay.services.tokenizer.grammar.schema.shapes import ANYTHING, Kind, Not, Schema, Schemas, Shape
from kvrelay.services.tokenizer.text.formats.bare_grammar import JSON_CONSTANTS, PYTHON_CONSTANTS, BareGrammar
from kvrelay.services.tokenizer.text.formats.schemas import ArgumentTypes, JsonType
from kvrelay.services.tokenizer.text.formats.syntax import PARAM, Function, Syntax

# A parser takes these texts for a value of that type, and not for a string.
_READS_AS = {
    JsonType.NULL: r"/\s*(null|None)\s*/",
    JsonType.BOOLEAN: r"/\s*([Tt]rue|[Ff]alse)\s*/",
    JsonType.INTEGER: r"/\s*-?(0|[1-9][0-9]*)\s*/",
    JsonType.NUMBER: r"/\s*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*/",
    JsonType.ARRAY: r"""/\s*\[\s*([\[\]{"'0-9-]|[Tt]rue|[Ff]alse|null|None)(?s:.*)/""",
    JsonType.OBJECT: r"""/\s*\{\s*["'}](?s:.*)/""",
}


@dataclass(frozen=True, kw_only=True)
class ArgumentTags:
    """How a format writes each argument:

    key_open KEY key_close  padding VALUE padding  value_close line_end
    """

    key_open: str
    key_close: str
    json_key_close: str = ""  # If the format has this, it stands for `key_close` before a value that is no string.
    padding: str = ""
    value_close: str
    line_end: str = "\n"
    writes_python: bool = False  # The model may write True, False and None.

    @property
    def non_string_key_close(self) -> str:
        return self.json_key_close or self.key_close


class TaggedGrammar(BareGrammar):
    """Writes the grammar of one tool's arguments, each of which stands between tags."""

    def __init__(self, syntax: Syntax, function: Function, tags: ArgumentTags) -> None:
        super().__init__(syntax, function)
        self._tags = tags
        self._types = ArgumentTypes(function.schema)
        self._values: dict[tuple[object, ...], str] = {}  # The branches of a union share most of their properties.

    def _arguments(self, shapes: list[Shape]) -> str:
        return self._either(map(self._members, shapes))

    def _member(self, key: str, name: str, schemas: Schemas) -> str:
        text, memo_key = self._syntax.text, (name, *map(id, schemas))
        if memo_key not in self._values:
            self._values[memo_key] = self._value(schemas, self._types.of(name))
        return f"{text(self._tags.key_open)} {key} {self._values[memo_key]} {text(self._tags.line_end)}"

    def _value(self, schemas: Schemas, types: Collection[JsonType]) -> str:
        """From `key_close` to `value_close`. `types` are those that the parser will expect."""
        tags, text = self._tags, self._syntax.text
        opener, closer = text(tags.key_close + tags.padding), tags.padding + tags.value_close
        if custom := self._custom_text(closer):
            return f"{opener} {custom}"
        shapes = self._shapes(schemas)
        strings = self._strings(shapes)
        shares_tags = not tags.json_key_close  # Strings and other values stand between the same tags.
        if shares_tags and ANYTHING in shapes:
            return f"{opener} {self._syntax.until(closer)}"
        like_strings: list[str] = []
        others = self._containers(schemas, shapes)
        for shape in shapes:
            # The lexer never backs up, so what may also be the start of a string must be in the strings' terminal.
            group = like_strings if strings and shares_tags and not shape.multiples else others
            group += self._scalars(shape, PYTHON_CONSTANTS if tags.writes_python else JSON_CONSTANTS)
        values = []
        if strings:
            if shares_tags and (misread := [pattern for each, pattern in _READS_AS.items() if each in types]):
                strings = self._writer.terminal(f"{strings} & ~{either(misread)}")
            values.append(f"{opener} {self._syntax.until(closer, either([strings, *like_strings]))}")
        if others:
            key_close = text(tags.non_string_key_close + tags.padding)
            values.append(f"{key_close} {self._either(others)} {text(closer)}")
        return self._either(values)

    def _containers(self, schemas: Schemas, shapes: list[Shape]) -> list[str]:
        if not any(self._kinds(shape) & (Kind.ARRAY | Kind.OBJECT) for shape in shapes):
            return []
        schema = {"type": ["array", "object"], "allOf": [*map(_as_json, schemas)] or [True]}
        return [self._writer.json(schema, strict=self._function.strict, param=PARAM, root=self._function.schema)]


def _as_json(schema: Schema) -> Any:
    return {"not": _as_json(schema.schema)} if isinstance(schema, Not) else schema
