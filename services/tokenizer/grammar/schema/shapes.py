"""A shape is one alternative of a schema: plain limits on a value, with no references and no logic left at its top."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntFlag, auto
from typing import Any, NamedTuple

from kvrelay.services.tokenizer.grammar.schema.patterns import Choice


class Kind(IntFlag):
    """JSON's types, cut so that each `type`, and its opposite, is a set of them."""

    NULL = auto()
    TRUE = auto()
    FALSE = auto()
    INTEGER = auto()
    FRACTION = auto()
    STRING = auto()
    ARRAY = auto()
    OBJECT = auto()
    NUMBER = INTEGER | FRACTION
    SCALAR = NUMBER | STRING  # These are the kinds that have many values and no parts.
    ANY = NULL | TRUE | FALSE | SCALAR | ARRAY | OBJECT


Scalar = str | int | float


def kind_of(value: Any) -> Kind:
    if value is None or isinstance(value, bool):
        return {None: Kind.NULL, True: Kind.TRUE, False: Kind.FALSE}[value]
    if isinstance(value, int | float):
        return Kind.FRACTION if value % 1 else Kind.INTEGER
    if isinstance(value, str):
        return Kind.STRING
    return Kind.ARRAY if isinstance(value, list) else Kind.OBJECT


@dataclass(frozen=True, eq=False)
class Not:
    """The values that a schema refuses. `keyword` is what the client wrote: `not`, `if` or `oneOf`."""

    schema: "Schema"
    keyword: str


Schema = dict[str, Any] | bool | Not
Schemas = tuple[Schema, ...]
"""A value must satisfy all of them. With none, it is free."""


class Bound(NamedTuple):
    value: float
    is_exclusive: bool = False


class Count(NamedTuple):
    """How many characters, items or properties there may be."""

    least: int = 0
    most: int | None = None

    def __and__(self, other: "Count") -> "Count":
        limits = [most for most in (self.most, other.most) if most is not None]
        return Count(max(self.least, other.least), min(limits, default=None))

    def allows(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    @property
    def is_possible(self) -> bool:
        return self.allows(self.least)


class Pattern(NamedTuple):
    tree: Choice
    keyword: str  # It is reported under this name if it cannot be enforced.
    must_match: bool = True


class ItemRule(NamedTuple):
    first: Schemas  # There is one for each of the first items.
    rest: Schema


class PropertyRule(NamedTuple):
    named: dict[str, Schema]
    patterned: tuple[tuple[Choice, Schema], ...] = ()
    other: Schema | None = None
    is_declaration: bool = False  # The client wrote it as `properties`.


class Gap(NamedTuple):
    """A keyword that the shape leaves out. It matters only if the value may be of one of these kinds."""

    keyword: str
    kinds: Kind = Kind.ANY


@dataclass(frozen=True, eq=False)
class Shape:
    """Each limit applies only to values of its own kind, as in JSON Schema."""

    kinds: Kind = Kind.ANY
    values: frozenset[Scalar] | None = None  # If it is set, a number or a string must be one of these.
    excluded: frozenset[Scalar] = frozenset()

    low: Bound = field(default=Bound(-math.inf))
    high: Bound = field(default=Bound(math.inf))
    multiples: tuple[float, ...] = ()

    length: Count = field(default=Count())
    patterns: tuple[Pattern, ...] = ()

    num_items: Count = field(default=Count())
    item_rules: tuple[ItemRule, ...] = ()
    has_unique_items: bool = False

    num_properties: Count = field(default=Count())
    property_rules: tuple[PropertyRule, ...] = ()
    required: tuple[str, ...] = ()
    names: Schemas = ()

    gaps: tuple[Gap, ...] = ()

    def __and__(self, other: "Shape") -> "Shape":
        if self is ANYTHING or other is ANYTHING:
            return other if self is ANYTHING else self
        if self.values is None or other.values is None:
            values = other.values if self.values is None else self.values
        else:
            values = self.values & other.values
        return Shape(
            kinds=self.kinds & other.kinds,
            values=values,
            excluded=self.excluded | other.excluded,
            low=max(self.low, other.low),
            high=min(self.high, other.high, key=lambda bound: (bound.value, not bound.is_exclusive)),
            multiples=self.multiples + other.multiples,
            length=self.length & other.length,
            patterns=self.patterns + other.patterns,
            num_items=self.num_items & other.num_items,
            item_rules=self.item_rules + other.item_rules,
            has_unique_items=self.has_unique_items or other.has_unique_items,
            num_properties=self.num_properties & other.num_properties,
            property_rules=self.property_rules + other.property_rules,
            required=tuple(dict.fromkeys(self.required + other.required)),
            names=self.names + other.names,
            gaps=self.gaps + other.gaps,
        )

    @property
    def size(self) -> int:
        """About how many things an intersection with it copies."""
        parts = (self.excluded, self.multiples, self.patterns, self.item_rules, self.property_rules, self.required)
        return sum(map(len, parts)) + len(self.values or ()) + len(self.names) + len(self.gaps)

    def item_schemas(self, place: int) -> Schemas:
        return distinct(rule.first[place] if place < len(rule.first) else rule.rest for rule in self.item_rules)

    @property
    def num_first_items(self) -> int:
        """The items from this place on all have the same schemas."""
        return max((len(rule.first) for rule in self.item_rules), default=0)

    @property
    def property_patterns(self) -> list[Choice]:
        return list(dict.fromkeys(pattern for rule in self.property_rules for pattern, _ in rule.patterned))

    @property
    def expects_other_properties(self) -> bool:
        """A schema that lists properties and is silent on others allows those, but its author does not want them."""
        rules = self.property_rules
        return any(rule.other is not None for rule in rules) or not any(rule.is_declaration for rule in rules)

    def property_schemas(self, name: str | None, matched: Iterable[Choice]) -> Schemas:
        """The schemas of a property whose name matches just these patterns. None is a name that no rule lists."""
        matched = set(matched)
        schemas: list[Schema] = []
        for rule in self.property_rules:
            own = [schema for pattern, schema in rule.patterned if pattern in matched]
            if name is not None and name in rule.named:
                own.append(rule.named[name])
            schemas += own or ([] if rule.other is None else [rule.other])
        return distinct(schemas)


ANYTHING = Shape()


def distinct(schemas: Iterable[Schema]) -> Schemas:
    """Without repeats, a recursive schema's intersections with itself are finite in number."""
    return tuple({id(schema): schema for schema in schemas if schema is not True}.values())
