"""The values that a shape refuses, as shapes. `not`, `if` and the exclusiveness of `oneOf` need them."""

import math
from collections.abc import Callable, Iterator

from kvrelay.services.tokenizer.grammar.schema.shapes import (
    Bound,
    Count,
    Gap,
    ItemRule,
    Kind,
    Pattern,
    PropertyRule,
    Schema,
    Shape,
)


def violations(shape: Shape, keyword: str, negate: Callable[[Schema], Schema]) -> Iterator[Shape]:
    """A shape for each way in which a value can break `shape`.

    Some ways have no shape, such as an array with a wrong item somewhere. Any value of that kind then stands in,
    with a gap under the name `keyword`.
    """
    if other_kinds := Kind.ANY & ~shape.kinds:
        yield Shape(other_kinds)
    for each in _within_kinds(shape, keyword, negate):
        if each.kinds & shape.kinds:
            yield each
    for kinds in _kinds_without_opposite(shape):
        if kinds & shape.kinds:
            yield Shape(kinds & shape.kinds, gaps=(Gap(keyword),))


def _within_kinds(shape: Shape, keyword: str, negate: Callable[[Schema], Schema]) -> Iterator[Shape]:
    if shape.values is not None:
        yield Shape(Kind.SCALAR, excluded=shape.values)
    if shape.low.value > -math.inf:
        yield Shape(Kind.NUMBER, high=Bound(shape.low.value, not shape.low.is_exclusive))
    if shape.high.value < math.inf:
        yield Shape(Kind.NUMBER, low=Bound(shape.high.value, not shape.high.is_exclusive))

    yield from (Shape(Kind.STRING, length=count) for count in _other_counts(shape.length))
    for pattern in shape.patterns:
        yield Shape(Kind.STRING, patterns=(Pattern(pattern.tree, keyword, must_match=False),))

    yield from (Shape(Kind.ARRAY, num_items=count) for count in _other_counts(shape.num_items))
    for item_rule in shape.item_rules:
        for place, schema in enumerate(item_rule.first):
            wrong_item = ItemRule((True,) * place + (negate(schema),), True)
            yield Shape(Kind.ARRAY, num_items=Count(place + 1), item_rules=(wrong_item,))
        if item_rule.rest is False:
            yield Shape(Kind.ARRAY, num_items=Count(len(item_rule.first) + 1))

    yield from (Shape(Kind.OBJECT, num_properties=count) for count in _other_counts(shape.num_properties))
    for name in shape.required:
        yield lacking(name, Kind.OBJECT)
    for rule in shape.property_rules:
        for name, schema in rule.named.items():
            yield Shape(Kind.OBJECT, required=(name,), property_rules=(PropertyRule({name: negate(schema)}),))


def lacking(name: str, kinds: Kind) -> Shape:
    return Shape(kinds, property_rules=(PropertyRule({name: False}),))


def _kinds_without_opposite(shape: Shape) -> Iterator[Kind]:
    if shape.multiples:
        yield Kind.NUMBER
    if shape.has_unique_items or any(not isinstance(rule.rest, bool) for rule in shape.item_rules):
        yield Kind.ARRAY
    if shape.names or any(rule.patterned or rule.other not in (None, True, {}) for rule in shape.property_rules):
        yield Kind.OBJECT
    yield from (gap.kinds for gap in shape.gaps)


def _other_counts(count: Count) -> Iterator[Count]:
    if count.least:
        yield Count(0, count.least - 1)
    if count.most is not None:
        yield Count(count.most + 1)
