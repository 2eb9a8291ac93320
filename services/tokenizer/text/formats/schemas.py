"""What a tool's schema says of its arguments, for the formats that do not write them as JSON."""

import json
import re
from collections.abc import Collection
from enum import StrEnum
from typing import Any

from kvrelay.services.tokenizer.grammar.schema.budget import Budget, SchemaError, TooComplex
from kvrelay.services.tokenizer.grammar.schema.references import References
from kvrelay.services.tokenizer.job import Tool
from kvrelay.services.tokenizer.text.formats.json_text import dumps

Schema = dict[str, Any]

INPUT = "input"  # A custom tool is offered as a function with this one parameter.

_MAX_PARTS = 1024  # No more of one value's subschemas are looked at.
_ITEMS_PER_UNIT = 8
_LOOKUP_UNITS = 2048  # A parser looks up types on the event loop.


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


class ToolSchema:
    """Reads the parts of one tool's schema. Its methods raise TooComplex and SchemaError."""

    def __init__(self, root: Schema, budget: Budget) -> None:
        self._budget = budget
        self._references = References(root, budget)

    def alternatives(self, schema: Any) -> list[Schema]:
        """The schema as a union. Each member has one JsonType as its `type`, and no `const`.

        A member has a `$ref` only if that leads to another document.
        """
        found: list[Schema] = []
        pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # Each has what is merged, and what is yet to be.
        for _ in range(_MAX_PARTS):
            if not pending:
                return found
            merged, parts = pending.pop()
            self._budget.spend(1 + (len(parts) + _size(merged)) // _ITEMS_PER_UNIT)
            if not parts:
                found += _by_type(merged)
            elif parts[0] is not False:
                pending += self._expand(merged, parts[0] if isinstance(parts[0], dict) else {}, parts[1:])
        raise TooComplex

    def _expand(self, merged: Schema, part: Schema, rest: list[Any]) -> list[tuple[Schema, list[Any]]]:
        own = {keyword: value for keyword, value in part.items() if keyword != "allOf"}
        rest = rest + list_of(part, "allOf")
        if "$ref" in part and (target := self._references.target(part)) is not None:
            rest.append(target)
            del own["$ref"]
        union = next((keyword for keyword in ("anyOf", "oneOf") if list_of(own, keyword)), None)
        options = own.pop(union) if union else []
        self._budget.spend(len(options) + (len(options) + 1) * len(rest) // _ITEMS_PER_UNIT)
        merged = _merge(merged, own)
        return [(merged, [option, *rest]) for option in reversed(options)] or [(merged, rest)]


def argument_types(tool: Tool | None, name: str) -> Collection[JsonType]:
    """An argument may have any type if the schema says nothing of it, or would take long to read."""
    root = (parameters_of(tool) if tool else None) or {}
    schema = ToolSchema(root, Budget(_LOOKUP_UNITS))
    try:
        wholes = [root] if name in properties_of(root) else schema.alternatives(root)
        named = (properties_of(whole)[name] for whole in wholes if name in properties_of(whole))
        return {each["type"] for each in schema.alternatives(next(named, root.get("additionalProperties")))} or ANY_TYPE
    except (TooComplex, SchemaError):
        return ANY_TYPE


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
    if found is None or (JsonType.STRING in types and (found is JsonType.STRING or not _fits(found, types))):
        return dumps(text)
    return written


def _fits(found: JsonType, types: Collection[JsonType]) -> bool:
    return found in types or (found is JsonType.INTEGER and JsonType.NUMBER in types)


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


def _size(schema: Schema) -> int:
    return len(schema) + len(properties_of(schema)) + len(list_of(schema, "required")) + len(list_of(schema, "enum"))


def _merge(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = properties_of(first) | properties_of(second)
    if "required" in first and "required" in second:
        merged["required"] = list_of(first, "required") + list_of(second, "required")
    return merged


def _by_type(schema: Schema) -> list[Schema]:
    named = list_of(schema, "type") or [schema.get("type")]
    types = [each for each in JsonType if each in named]
    if not types:
        types = [JsonType.OBJECT] if "properties" in schema else list(JsonType)
    if schema.get("nullable") is True and JsonType.NULL not in types:
        types.append(JsonType.NULL)
    values = [schema["const"]] if "const" in schema else list_of(schema, "enum")
    if not values:
        return [schema | {"type": each} for each in types]
    groups: dict[JsonType, list[Any]] = {}
    for value in values:
        groups.setdefault(_TYPE_OF[type(value)], []).append(value)
    return [{"type": each, "enum": group} for each, group in groups.items() if _fits(each, types)]
