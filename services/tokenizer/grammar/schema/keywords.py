"""Reads the keywords of one schema object that involve no logic, from draft 4 to 2020-12, into a shape."""

import math
from typing import Any

from kvrelay.services.tokenizer.grammar.schema.budget import Budget, SchemaError
from kvrelay.services.tokenizer.grammar.schema.formats import FREE_FORMATS, format_pattern, is_other_time_format
from kvrelay.services.tokenizer.grammar.schema.pattern_parser import MAX_COUNT, UnsupportedPattern, parse_pattern
from kvrelay.services.tokenizer.grammar.schema.patterns import Choice
from kvrelay.services.tokenizer.grammar.schema.shapes import (
    ANYTHING,
    Bound,
    Count,
    Gap,
    ItemRule,
    Kind,
    Pattern,
    PropertyRule,
    Shape,
)

_TYPES = {
    "null": Kind.NULL,
    "boolean": Kind.TRUE | Kind.FALSE,
    "integer": Kind.INTEGER,
    "number": Kind.NUMBER,
    "string": Kind.STRING,
    "array": Kind.ARRAY,
    "object": Kind.OBJECT,
}
_NEVER_ENFORCED = {
    "contains": Kind.ARRAY,
    "unevaluatedItems": Kind.ARRAY,
    "$dynamicRef": Kind.ANY,
    "$recursiveRef": Kind.ANY,
}


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def is_schema_list(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_schema, value))


def is_name_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_schema_map(value: Any) -> bool:
    return isinstance(value, dict) and all(map(is_schema, value.values()))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and not value % 1


# The kinds that each keyword limits, and the test of its value. One whose value fails is left out, as a gap.
_KEYWORDS = {
    **dict.fromkeys(("minimum", "maximum"), (Kind.NUMBER, _is_number)),
    **dict.fromkeys(
        ("exclusiveMinimum", "exclusiveMaximum"),
        (Kind.NUMBER, lambda value: isinstance(value, bool) or _is_number(value)),
    ),
    "multipleOf": (Kind.NUMBER, lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(("minLength", "maxLength"), (Kind.STRING, _is_count)),
    **dict.fromkeys(("pattern", "format"), (Kind.STRING, lambda value: isinstance(value, str))),
    **dict.fromkeys(("minItems", "maxItems"), (Kind.ARRAY, _is_count)),
    "items": (Kind.ARRAY, lambda value: is_schema(value) or is_schema_list(value)),
    "prefixItems": (Kind.ARRAY, is_schema_list),
    "additionalItems": (Kind.ARRAY, is_schema),
    "uniqueItems": (Kind.ARRAY, lambda value: isinstance(value, bool)),
    **dict.fromkeys(("minProperties", "maxProperties"), (Kind.OBJECT, _is_count)),
    **dict.fromkeys(("properties", "patternProperties"), (Kind.OBJECT, lambda value: isinstance(value, dict))),
    **dict.fromkeys(("additionalProperties", "propertyNames"), (Kind.OBJECT, is_schema)),
    "required": (Kind.OBJECT, is_name_list),
}


class KeywordReader:
    """Reads each schema object once, and each pattern once, however many schemas have it."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._patterns: dict[str, Choice | None] = {}
        self._shapes: dict[int, tuple[Shape, object]] = {}  # Each holds its schema, so that the id is not reused.

    def read(self, schema: dict[str, Any]) -> Shape:
        if id(schema) not in self._shapes:
            self._shapes[id(schema)] = self._read(schema), schema
        return self._shapes[id(schema)][0]

    def _read(self, schema: dict[str, Any]) -> Shape:
        given: dict[str, Any] = {}
        gaps = []
        self._budget.spend(4 + len(schema) // 8)
        for keyword, value in schema.items():
            if keyword in _KEYWORDS:
                kinds, is_valid = _KEYWORDS[keyword]
                if is_valid(value):
                    given[keyword] = value
                else:
                    gaps.append(Gap(keyword, kinds))
            elif keyword in _NEVER_ENFORCED:
                gaps.append(Gap(keyword, _NEVER_ENFORCED[keyword]))
        if not (given or gaps or "type" in schema):
            return ANYTHING
        patterns = self._string_patterns(given, gaps, schema.get("allOf"))
        property_rules = self._property_rules(given, gaps)
        low, high = _bounds(given)
        return Shape(
            kinds=_kinds(schema["type"]) if "type" in schema else Kind.ANY,
            low=low,
            high=high,
            multiples=(given["multipleOf"],) if "multipleOf" in given else (),
            length=_count(given, "minLength", "maxLength"),
            patterns=patterns,
            num_items=_count(given, "minItems", "maxItems"),
            item_rules=_item_rules(given),
            has_unique_items=given.get("uniqueItems", False),
            num_properties=_count(given, "minProperties", "maxProperties"),
            property_rules=property_rules,
            required=tuple(dict.fromkeys(given.get("required", ()))),
            names=(given["propertyNames"],) if "propertyNames" in given else (),
            gaps=tuple(gaps),
        )

    def _string_patterns(self, given: dict[str, Any], gaps: list[Gap], all_of: Any) -> tuple[Pattern, ...]:
        patterns = []
        if "pattern" in given:
            if tree := self._parse(given["pattern"]):
                patterns.append(Pattern(tree, "pattern"))
            else:
                gaps.append(Gap("pattern", Kind.STRING))
        name = given.get("format")
        if name is None or name in FREE_FORMATS:
            return tuple(patterns)
        if patterns and is_other_time_format(name, patterns[0].tree, self._budget):
            return tuple(patterns)
        if tree := format_pattern(name):
            patterns.append(Pattern(tree, "format"))
        elif not patterns and not _has_pattern(all_of):  # zod spells out its own formats as one pattern or several.
            gaps.append(Gap("format", Kind.STRING))
        return tuple(patterns)

    def _property_rules(self, given: dict[str, Any], gaps: list[Gap]) -> tuple[PropertyRule, ...]:
        named, other = given.get("properties", {}), given.get("additionalProperties")
        if not _is_schema_map(named):
            named = {name: schema if is_schema(schema) else True for name, schema in named.items()}
            gaps.append(Gap("properties", Kind.OBJECT))
        patterned = []
        for text, schema in given.get("patternProperties", {}).items():
            if (tree := self._parse(text)) and is_schema(schema):
                patterned.append((tree, schema))
            else:
                other = None  # It is unknown which properties are additional.
                gaps.append(Gap("patternProperties", Kind.OBJECT))
        rule = PropertyRule(named, tuple(patterned), other, is_declaration=bool(named))
        return (rule,) if named or patterned or other is not None else ()

    def _parse(self, text: str) -> Choice | None:
        if text not in self._patterns:
            try:
                self._patterns[text] = parse_pattern(text, self._budget)
            except UnsupportedPattern:
                self._patterns[text] = None
        return self._patterns[text]


def _has_pattern(schemas: Any) -> bool:
    return isinstance(schemas, list) and any(isinstance(each, dict) and "pattern" in each for each in schemas)


def _kinds(names: Any) -> Kind:
    kinds = Kind(0)
    for name in names if isinstance(names, list) else [names]:
        if not isinstance(name, str) or name not in _TYPES:
            raise SchemaError(f"{str(name)[:100]!r} is not a type of JSON Schema")
        kinds |= _TYPES[name]
    return kinds


def _count(given: dict[str, Any], least_keyword: str, most_keyword: str) -> Count:
    least, most = given.get(least_keyword, 0), given.get(most_keyword, math.inf)
    if least > MAX_COUNT:
        raise SchemaError(f"{least_keyword} is more than {MAX_COUNT}")
    return Count(int(least), int(most) if most <= MAX_COUNT else None)


def _bounds(given: dict[str, Any]) -> tuple[Bound, Bound]:
    """In draft 4, `exclusiveMinimum` and `exclusiveMaximum` are flags beside the bounds."""
    above, below = given.get("exclusiveMinimum", False), given.get("exclusiveMaximum", False)
    low = Bound(given.get("minimum", -math.inf), above is True and "minimum" in given)
    high = Bound(given.get("maximum", math.inf), below is True and "maximum" in given)
    if not isinstance(above, bool) and above >= low.value:
        low = Bound(above, is_exclusive=True)
    if not isinstance(below, bool) and below <= high.value:
        high = Bound(below, is_exclusive=True)
    return low, high


def _item_rules(given: dict[str, Any]) -> tuple[ItemRule, ...]:
    """Before draft 2020-12, a tuple is a list of `items`, and `additionalItems` is for the rest."""
    items = given.get("items", True)
    if isinstance(items, list):
        return (ItemRule(tuple(items), given.get("additionalItems", True)),)
    first = tuple(given.get("prefixItems", ()))
    return (ItemRule(first, items),) if first or items is not True else ()
