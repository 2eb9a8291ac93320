"""What the grammars have in common for arguments that are not JSON: keys in any order, and strings with no escapes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import NOTHING, Member, either, literal
from kvrelay.services.tokenizer.job import ConstraintKind
from kvrelay.services.tokenizer.text.formats.schemas import (
    MAX_PARTS,
    JsonType,
    Schema,
    TooManyParts,
    alternatives,
    list_of,
    properties_of,
)
from kvrelay.services.tokenizer.text.formats.syntax import PARAM, Function, Syntax, regex
from kvrelay.shared.errors import invalid

MAX_SIZE = 1 << 15  # This bounds the subschemas, keys and constants that one tool's grammar is written from.

_FREE_KEY = r'/[^\s<>"{}\[\]:,]{1,128}/'
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": r"P(\d+W|(\d+[YMD]){1,3}(T(\d+[HMS]){1,3})?|T(\d+[HMS]){1,3})",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w.!#$%&'*+/=?^`{{|}}~-]+@{_LABEL}(\.{_LABEL})*",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[\w.~:/?#\[\]@!$&'()*+,;=%-]*",
}
_CONDITIONS = ("not", "if", "anyOf", "oneOf")  # A union is left over only where a schema has both kinds.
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
        self._size = 0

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
        self._spend(len(properties))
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
        if "enum" in schema and (values := list_of(schema, "enum")):
            return f"{self._writer.terminal(either(map(literal, values)))} {syntax.text(closer)}"
        self._refuse_or_report(schema, ())
        conditions = []
        if isinstance(pattern := schema.get("pattern"), str):
            conditions.append(regex(_anchored(pattern)))
        if (name := schema.get("format")) is not None:
            if isinstance(name, str) and name in _FORMATS:
                conditions.append(regex(_FORMATS[name]))
            else:
                syntax.cannot_enforce(self._function, "format")
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(f"/(?s:.){self._repetition(schema, 'minLength', 'maxLength')}/")
        return syntax.until(closer, *conditions)

    def _repetition(self, schema: Schema, least: str, most: str, num_written: int = 0) -> str:
        """`{m,n}` for the bounds under these keywords, less what has been written."""
        low, high = (self._count(schema, keyword) for keyword in (least, most))
        return f"{{{max(0, (low or 0) - num_written)},{'' if high is None else max(0, high - num_written)}}}"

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
            found = alternatives(schema, self._function.schema)
        except TooManyParts:
            self._spend(MAX_PARTS)
            self._syntax.cannot_enforce(self._function, "anyOf")
            return alternatives(True, {})
        self._spend(sum(1 + len(list_of(each, "enum")) for each in found))
        return found

    def _either(self, expressions: Iterable[str]) -> str:
        if not (distinct := dict.fromkeys(expressions)):
            raise invalid(f"{PARAM} cannot be enforced: no value fits a schema of {self._function.name!r}", PARAM)
        return NOTHING if distinct.keys() == {NOTHING} else self._writer.rule(either(distinct))

    def _refuse_or_report(self, schema: Schema, keywords: Collection[str]) -> None:
        for keyword in (*_CONDITIONS, *keywords):
            if keyword in schema:
                self._syntax.cannot_enforce(self._function, keyword)

    def _spend(self, size: int) -> None:
        self._size += size
        if self._size > MAX_SIZE:
            problem = f"the schema of {self._function.name!r} expands to more than {MAX_SIZE} parts"
            raise invalid(f"{PARAM} cannot be enforced: {problem}", PARAM)


def _anchored(pattern: str) -> str:
    """JSON Schema's patterns may match anywhere, and a terminal must match the whole text."""
    has_end = pattern.endswith("$") and not pattern.endswith("\\$")
    if pattern.startswith("^") and has_end:
        return pattern
    before = "" if pattern.startswith("^") else "(?s:.*)"
    return f"{before}(?:{pattern[: -1 if has_end else None].removeprefix('^')}){'' if has_end else '(?s:.*)'}"
