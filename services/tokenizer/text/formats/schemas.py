"""What a tool's schema says of its arguments, for the formats that do not write them as JSON."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from enum import StrEnum
from typing import Any

from kvrelay.services.tokenizer.grammar.schema.budget import Budget, SchemaError, TooComplex
from kvrelay.services.tokenizer.grammar.schema.references import References
from kvrelay.services.tokenizer.job import Tool
from kvrelay.services.tokenizer.text.formats.json_text import dumps

Schema = dict[str, Any]

INPUT = "input"  # A custom tool is offered as a function with this one parameter.

# A parser looks up types on the event loop, so no more of one value's subschemas are looked at.
_MAX_PARTS = 512
_NAMES_PER_PART = 32
_MAX_REFERENCE_UNITS = 4096
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")


class JsonType(StrEnum):
    STRING = "string"
    INTEGER = "integer"
    NUMBER = "number"
    BOOLEAN = "boolean"
    NULL = "null"
    ARRAY = "array"
    OBJECT = "object"


ANY_TYPE = frozenset(JsonType)

_TYPE_OF = {
    str: JsonType.STRING,
    int: JsonType.INTEGER,
    float: JsonType.NUMBER,
    bool: JsonType.BOOLEAN,
    type(None): JsonType.NULL,
    list: JsonType.ARRAY,
    dict: JsonType.OBJECT,
}
_NUMBERS = {JsonType.INTEGER, JsonType.NUMBER}
_FIRST_CHARS = {
    **dict.fromkeys(_NUMBERS, "-0123456789"),
    JsonType.STRING: "",
    JsonType.BOOLEAN: "tTfF",
    JsonType.NULL: "nN",
    JsonType.ARRAY: "[",
    JsonType.OBJECT: "{",
}
# Some templates write values with Python's `str`, so their models do too. A string may lack its closing quote, or the
# search would start again at every quote inside it.
_PYTHON_TOKEN = re.compile(r"""'((?:[^'\\]|\\.)*+)'?|"(?:[^"\\]|\\.)*+"?|True|False|None""", re.DOTALL)
_PYTHON_AS_JSON = {"True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}
_MAX_PYTHON_CHARS = 1 << 16


def parameters_of(tool: Tool) -> Schema | None:
    if tool.is_custom:
        return {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
    return tool.parameters


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def list_of(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


class ArgumentTypes:
    """The types that one tool's schema gives its arguments. Only one thread at a time may use it.

    It follows references and unions, and ignores conditions. So a value that is valid has one of the types.
    """

    def __init__(self, schema: Schema | None) -> None:
        self._root = schema or {}
        self._references = References(self._root, Budget(_MAX_REFERENCE_UNITS))
        self._known: dict[str, Collection[JsonType]] = {}
        self._budget = Budget(_MAX_PARTS)
        self._declared: dict[str, list[Any]] = {}  # The branches of a union may each declare a property.
        with contextlib.suppress(TooComplex, SchemaError, RecursionError):
            for part in self._parts(self._root):
                self._budget.spend(len(properties_of(part)) // _NAMES_PER_PART)
                for name, schema in properties_of(part).items():
                    self._declared.setdefault(name, []).append(schema)

    @property
    def names(self) -> Collection[str]:
        return self._declared.keys()

    def of(self, name: str) -> Collection[JsonType]:
        """An argument may have any type if the schema says nothing of it, or would take long to read."""
        key = name if name in self._declared else ""
        if key not in self._known:
            self._budget = Budget(_MAX_PARTS)
            self._known[key] = ANY_TYPE
            with contextlib.suppress(TooComplex, SchemaError, RecursionError):
                self._known[key] = self._declared_types(key) or ANY_TYPE
        return self._known[key]

    def _declared_types(self, name: str) -> frozenset[JsonType]:
        if name in properties_of(self._root) and (types := self._types(self._root["properties"][name])) != ANY_TYPE:
            return types
        # A branch that only adds a limit to a property says nothing of its type.
        every = map(self._types, self._declared.get(name, [self._root.get("additionalProperties")]))
        return frozenset().union(*(types for types in every if types != ANY_TYPE))

    def _parts(self, schema: Any) -> Iterator[Schema]:
        """The schema, and all the schemas that it combines."""
        self._budget.spend()
        if isinstance(schema, dict):
            yield schema
            combined = (list_of(schema, keyword) for keyword in ("allOf", "anyOf", "oneOf"))
            others = (self._target(schema), schema.get("then"), schema.get("else"))
            for part in itertools.chain(*combined, filter(None, others)):
                yield from self._parts(part)

    def _types(self, schema: Any) -> frozenset[JsonType]:
        self._budget.spend()
        if not isinstance(schema, dict):
            return frozenset() if schema is False else ANY_TYPE
        named = list_of(schema, "type") or [schema.get("type")]
        types = _with_integers(each for each in JsonType if each in named) or ANY_TYPE
        if values := [schema["const"]] if "const" in schema else list_of(schema, "enum"):
            self._budget.spend(len(values) // _NAMES_PER_PART)
            types &= _with_integers(_TYPE_OF[kind] for kind in set(map(type, values)))
        for part in (*list_of(schema, "allOf"), self._target(schema)):
            types &= ANY_TYPE if part is None else self._types(part)
        for keyword in ("anyOf", "oneOf"):
            if branches := list_of(schema, keyword):
                types &= frozenset().union(*map(self._types, branches))
        return types | {JsonType.NULL} if schema.get("nullable") is True else types

    def _target(self, schema: Schema) -> Any:
        """Nearly every reference names a definition, and finding that takes no index of the whole schema."""
        if "$ref" not in schema:
            return None
        if definition := _DEFINITION.fullmatch(str(schema["$ref"])):
            definitions = self._root.get(definition[1])
            if isinstance(definitions, dict) and definition[2] in definitions:
                return definitions[definition[2]]
        return self._references.target(schema)


def _with_integers(types: Iterable[JsonType]) -> frozenset[JsonType]:
    found = frozenset(types)
    return found | {JsonType.INTEGER} if JsonType.NUMBER in found else found


def must_be_string(first_char: str, types: Collection[JsonType]) -> bool:
    """Whether a bare value that begins so is a string, whatever follows."""
    if JsonType.STRING not in types:
        return False
    return not any(first_char in _FIRST_CHARS[each] for each in types)


def bare_value_as_json(text: str, types: Collection[JsonType]) -> str:
    """A value that has no quotes to show its type. It is a string unless it reads as another type that fits."""
    written = text.strip()
    found = _type_of_json(written)
    if found is None and len(written) <= _MAX_PYTHON_CHARS:
        written = _PYTHON_TOKEN.sub(_python_token_as_json, written)
        found = _type_of_json(written)
    if found is None or (JsonType.STRING in types and (found is JsonType.STRING or found not in types)):
        return dumps(text)
    return written


def _type_of_json(text: str) -> JsonType | None:
    """Numbers are passed on as text, so they may have any size. `len` spares converting them, and `int` refuses NaN."""
    try:
        return _TYPE_OF[type(json.loads(text, parse_int=len, parse_constant=int))]
    except (ValueError, RecursionError):
        return None


def _python_token_as_json(token: re.Match[str]) -> str:
    if token[1] is None:
        return _PYTHON_AS_JSON.get(token[0], token[0])
    return '"' + re.sub(r'\\.|"', lambda char: _PYTHON_AS_JSON.get(char[0], char[0]), token[1]) + '"'
