"""What a tool's schema says of its arguments, for the formats that do not write them as JSON."""

import json
import re
from collections.abc import Collection
from enum import StrEnum
from typing import Any
from urllib.parse import unquote

from kvrelay.services.tokenizer.job import Tool
from kvrelay.services.tokenizer.text.formats.json_text import dumps

Schema = dict[str, Any]

INPUT = "input"  # A custom tool is offered as a function with this one parameter.
MAX_PARTS = 256  # No more of one value's subschemas are looked at.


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


class TooManyParts(Exception):
    """A value's schema has more than MAX_PARTS references and alternatives."""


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


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schema as a union. Each member has one JsonType as its `type`, and no reference, union or `const`."""
    found: list[Schema] = []
    pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # Each has what is merged, and what is yet to be.
    for _ in range(MAX_PARTS):
        if not pending:
            return found
        merged, parts = pending.pop()
        if not parts:
            found += _by_type(merged)
            continue
        part, *rest = parts
        if part is False:
            continue
        own = dict(part) if isinstance(part, dict) else {}
        if "$ref" in own:
            rest.append(_resolve(own.pop("$ref"), root))
        rest += list_of(own, "allOf")[:MAX_PARTS]
        own.pop("allOf", None)
        union = next((keyword for keyword in ("anyOf", "oneOf") if list_of(own, keyword)), None)
        options = own.pop(union)[:MAX_PARTS] if union else None
        merged = _merge(merged, own)
        pending += [(merged, [option, *rest]) for option in reversed(options)] if options else [(merged, rest)]
    raise TooManyParts


def argument_types(tool: Tool | None, name: str) -> Collection[JsonType]:
    """An argument that the schema says nothing of may have any type."""
    root = (parameters_of(tool) if tool else None) or {}
    try:
        for whole in alternatives(root, root):
            if name in properties_of(whole):
                return {each["type"] for each in alternatives(whole["properties"][name], root)} or ANY_TYPE
        return {each["type"] for each in alternatives(root.get("additionalProperties"), root)} or ANY_TYPE
    except TooManyParts:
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


def _resolve(reference: Any, root: Schema) -> Any:
    """None, which allows anything, if the reference leads nowhere."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, dict):
            target = target.get(unquote(step).replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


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
