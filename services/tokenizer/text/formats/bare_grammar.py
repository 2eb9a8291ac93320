"""What the grammars have in common for arguments that are not JSON: keys in any order, and strings with no escapes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import NOTHING, Member, either, literal
from kvrelay.services.tokenizer.grammar.schema.budget import BudgetSpent, TooComplex
from kvrelay.services.tokenizer.grammar.schema.formats import FREE_FORMATS, format_pattern
from kvrelay.services.tokenizer.grammar.schema.patterns import UnsupportedPattern, parse_pattern
from kvrelay.services.tokenizer.job import ConstraintKind
from kvrelay.services.tokenizer.text.formats.schemas import (
    JsonType,
    Schema,
    ToolSchema,
    list_of,
    properties_of,
)
from kvrelay.services.tokenizer.text.formats.syntax import PARAM, Function, Syntax, regex
from kvrelay.shared.errors import invalid

_FREE_KEY = r'/[^\s<>"{}\[\]:,]{1,128}/'
_MEMBER_UNITS = 32
_CONSTANT_UNITS = 4
_CONDITIONS = ("not", "if", "$ref", "oneOf")  # `oneOf` is left over only where a schema also has `anyOf`.
_OBJECT_KEYWORDS = (
    *("patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)


class BareGrammar(ABC):
    """Writes the grammar of one tool's arguments."""

    def __init__(self, syntax: Syntax, function: Function) -> None:
        self._syntax = syntax
        self._writer = syntax.writer
        self._function = function
        self._schema = ToolSchema(function.schema, syntax.budget)

    @abstractmethod
    def _member(self, key: str, schema: Any) -> str:
        """A key, which is an expression, with its value."""

    def arguments(self) -> str:
        """The members of the arguments' object."""
        objects = [each for each in self._alternatives(self._function.schema) if each["type"] is JsonType.OBJECT]
        return self._either(self._members(each) for each in objects)

    def _members(self, schema: Schema, separator: str = "") -> str:
        """Keys that the schema does not name are allowed only if it names none, or asks for more."""
        self._refuse_or_report(schema, _OBJECT_KEYWORDS)
        if schema.get("propertyNames") not in (None, True, {}, {"type": "string"}):
            self._syntax.cannot_enforce(self._function, "propertyNames")
        required = [name for name in list_of(schema, "required") if isinstance(name, str)]
        others = schema.get("additionalProperties", "properties" not in schema)
        properties = dict.fromkeys(required, others or True) | properties_of(schema)
        self._syntax.budget.spend(_MEMBER_UNITS * len(properties))
        is_required = set(required)
        members = [
            Member(self._member(literal(name), value), is_required=name in is_required)
            for name, value in properties.items()
            if value is not False
        ]
        if others is not False:
            named = f" & ~{either(map(literal, properties))}" if properties else ""
            members.append(Member(self._member(self._writer.terminal(_FREE_KEY + named), others), is_repeatable=True))
        return self._writer.any_order(members, separator)

    def _string(self, schema: Schema, closer: str) -> str:
        """A string that is written as it is, and then `closer`."""
        syntax = self._syntax
        if constraint := self._function.input_constraint:
            if constraint.kind is ConstraintKind.REGEX:
                return syntax.until(closer, regex(constraint.value))
            return f"{self._writer.constraint(constraint)} {syntax.text(closer)}"
        if values := list_of(schema, "enum"):
            return f"{self._writer.terminal(either(map(literal, values)))} {syntax.text(closer)}"
        self._refuse_or_report(schema, ())
        conditions = []
        for keyword in ("pattern", "format"):
            if keyword in schema and (condition := self._matching(keyword, schema[keyword])):
                conditions.append(condition)
        if "minLength" in schema or "maxLength" in schema:
            least, most = self._count(schema, "minLength"), self._count(schema, "maxLength")
            conditions.append(syntax.strings.any(least or 0, most))
        return syntax.until(closer, *conditions)

    def _matching(self, keyword: str, value: Any) -> str:
        """The terminal for a `pattern` or a `format`, or "" if it has none."""
        if isinstance(value, str):
            if keyword == "format" and value in FREE_FORMATS:
                return ""
            with contextlib.suppress(UnsupportedPattern):
                pattern = format_pattern(value) if keyword == "format" else parse_pattern(value, self._syntax.budget)
                if pattern:
                    return self._syntax.strings.matching(pattern)
        self._syntax.cannot_enforce(self._function, keyword)
        return ""

    def _count(self, schema: Schema, keyword: str) -> int | None:
        value = schema.get(keyword)
        if value is not None and not (type(value) in (int, float) and 0 <= value < 2**31):
            self._syntax.cannot_enforce(self._function, keyword)
            return None
        return None if value is None else int(value)

    def _json(self, schema: Any) -> str:
        function = self._function
        return self._writer.json(schema, strict=function.strict, param=PARAM, root=function.schema)

    def _alternatives(self, schema: Any) -> list[Schema]:
        try:
            found = self._schema.alternatives(schema)
        except BudgetSpent:
            raise
        except TooComplex:
            self._syntax.cannot_enforce(self._function, "anyOf")
            found = self._schema.alternatives(True)
        self._syntax.budget.spend(_CONSTANT_UNITS * sum(len(list_of(each, "enum")) for each in found))
        return found

    def _either(self, expressions: Iterable[str]) -> str:
        if not (distinct := dict.fromkeys(expressions)):
            raise invalid(f"{PARAM} cannot be enforced: no value fits a schema of {self._function.name!r}", PARAM)
        return NOTHING if distinct.keys() == {NOTHING} else self._writer.rule(either(distinct))

    def _refuse_or_report(self, schema: Schema, keywords: Collection[str]) -> None:
        for keyword in (*_CONDITIONS, *keywords):
            if keyword in schema:
                self._syntax.cannot_enforce(self._function, keyword)
