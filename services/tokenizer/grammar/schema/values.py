"""Writes the rules for the values of one schema document."""

import dataclasses
import itertools
import json
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import NOTHING, Member, Rules, TooManyMembers, either, literal, repeat
from kvrelay.services.tokenizer.grammar.schema.budget import SIZE_PER_UNIT, Budget, SchemaError, TooComplex
from kvrelay.services.tokenizer.grammar.schema.inspector import Inspector
from kvrelay.services.tokenizer.grammar.schema.logic import FormulaReader
from kvrelay.services.tokenizer.grammar.schema.numbers import NumberWriter, UnsupportedStep
from kvrelay.services.tokenizer.grammar.schema.one_of import ExactExpander
from kvrelay.services.tokenizer.grammar.schema.pattern_parser import UnsupportedPattern
from kvrelay.services.tokenizer.grammar.schema.patterns import Choice
from kvrelay.services.tokenizer.grammar.schema.shapes import ANYTHING, Count, Kind, Schemas, Shape, distinct
from kvrelay.services.tokenizer.grammar.schema.strings import NO_MATCH, StringWriter
from kvrelay.services.tokenizer.steps import Steps

# At most one space, after a comma or a colon: a model that may pad freely can do so until max_tokens.
COMMA, COLON = ", ?", ": ?"

_KEYWORD_VALUES = {Kind.NULL: '"null"', Kind.TRUE: '"true"', Kind.FALSE: '"false"'}
_MAX_OVERLAPPING_PATTERNS = 3  # Each subset of an object's patterns is a kind of name.
_MAX_UNIQUE_ITEMS = 56
_MAX_DEPTH = 256  # llguidance follows rules by recursion, and thousands in a chain overflow its stack.
_MAX_NEXT_PROPERTIES = 1500  # llguidance's parser keeps up to 2,000 ways to go on.

_Key = tuple[int, ...]
"""The ids of schemas that apply together."""


class ValueWriter:
    """Adds rules to a grammar. A part that several schemas of the document share is written once.

    `unenforced` has the keywords that the rules so far leave out.
    """

    def __init__(self, rules: Rules, root: Any, budget: Budget, *, with_conditions: bool) -> None:
        self.unenforced: dict[str, None] = {}  # It is an ordered set.
        self._rules = rules
        self._budget = budget
        formulas = FormulaReader(root, budget)
        self._inspector = Inspector(formulas, budget)
        self._expander = ExactExpander(formulas, self._inspector, budget, with_conditions=with_conditions)
        self._strings = StringWriter(rules, budget)
        self._numbers = NumberWriter(rules, budget)
        self._comma, self._colon = rules.terminal(f"/{COMMA}/"), rules.terminal(f"/{COLON}/")
        self._names: dict[_Key, str | None] = {}
        self._written: dict[Shape, list[str]] = {}
        self._num_properties: dict[Shape, int] = {}
        self._unwritten: list[tuple[_Key, str, list[Shape]]] = []

    def write(self, schema: Any) -> Steps[str]:
        """The name of the schema's rule."""
        if not isinstance(schema, dict | bool):
            raise SchemaError("a schema must be an object or a boolean")
        while name := self._value(distinct([schema])):
            if (yield from self._write_queued()):
                return name
            # Rules that lead to the empty ones would be dead ends, so all are written again, without those.
            self._names = {key: None for key, known in self._names.items() if known is None}
            self._written.clear()
        raise SchemaError("no value satisfies the schema")

    def _write_queued(self) -> Steps[bool]:
        """Returns whether every rule turned out to have values."""
        have_values = True
        for _ in range(_MAX_DEPTH):
            level, self._unwritten = self._unwritten, []
            for key, name, shapes in level:
                spent = self._budget.spent
                if not (expressions := self._union(shapes)):
                    self._names[key], have_values = None, False
                self._rules.define(name, " | ".join(expressions) or self._rules.terminal(NO_MATCH))
                yield (self._budget.spent - spent) * SIZE_PER_UNIT
            if not self._unwritten:
                return have_values
        raise TooComplex

    def _value(self, schemas: Schemas) -> str | None:
        """The name of a rule that will be written later, or None if no value satisfies the schemas."""
        key = tuple(map(id, schemas))
        if key not in self._names:
            self._names[key] = None
            if shapes := self._shapes(schemas):
                self._names[key] = name = self._rules.new_name()
                self._unwritten.append((key, name, shapes))
        return self._names[key]

    def _shapes(self, schemas: Schemas) -> list[Shape]:
        return [shape for shape in self._expander.shapes(schemas) if self._inspector.kinds(shape)]

    def _union(self, shapes: list[Shape]) -> list[str]:
        """All the listed strings are one terminal, since the parser's work grows with the number of terminals."""
        expressions: list[str] = []
        constants: list[Any] = []
        num_properties = 0
        self._budget.spend(len(shapes))
        for shape in shapes:
            if shape not in self._written:
                self._written[shape] = self._unlisted_values(shape)
            num_properties += self._num_properties.get(shape, 0)
            if num_properties > _MAX_NEXT_PROPERTIES:
                raise TooComplex
            expressions += self._written[shape]
            constants += self._inspector.constants(shape)
        if texts := [value for value in constants if isinstance(value, str)]:
            expressions.append(self._strings.quoted_constants(texts))
        if listed := [value for value in constants if not isinstance(value, str)]:
            expressions.append(self._numbers.listed(listed))
        return list(dict.fromkeys(expressions))

    def _unlisted_values(self, shape: Shape) -> list[str]:
        kinds = self._inspector.kinds(shape)
        self._note_gaps(shape, kinds)
        expressions = [text for kind, text in _KEYWORD_VALUES.items() if kind & kinds]
        if shape.values is None and kinds & Kind.NUMBER:
            expressions += self._unlisted_numbers(shape, kinds & Kind.NUMBER)
        if shape.values is None and kinds & Kind.STRING:
            is_free = not shape.patterns and not shape.excluded
            limits = ([self._strings.free(*shape.length)], []) if is_free else self._string_limits(shape)
            expressions.append(self._strings.quoted_all_of(*limits))
        if kinds & Kind.ARRAY and (items := self._items(shape)):
            expressions.append(self._rules.rule(f'"[" {items} "]"'))
        if kinds & Kind.OBJECT and (properties := self._properties(shape)):
            expressions.append(self._rules.rule(f'"{{" {properties} "}}"'))
        return expressions

    def _unlisted_numbers(self, shape: Shape, kinds: Kind) -> list[str]:
        if shape.multiples and shape.kinds & Kind.NUMBER == Kind.FRACTION:
            self.unenforced["multipleOf"] = None  # llguidance's multiples cannot be told to leave the integers out.
        try:
            return self._numbers.unlisted(shape, kinds)
        except UnsupportedStep:
            self.unenforced["multipleOf"] = None
            return self._numbers.unlisted(dataclasses.replace(shape, multiples=()), kinds)

    def _note_gaps(self, shape: Shape, kinds: Kind) -> None:
        self.unenforced.update({gap.keyword: None for gap in shape.gaps if gap.kinds & kinds})

    def _string_limits(self, shape: Shape) -> tuple[list[str], list[str]]:
        """What the inside of a string must match, and what it must not."""
        required = [self._strings.any(*shape.length)] if shape.length != Count() else []
        excluded = sorted(value for value in shape.excluded if isinstance(value, str))
        forbidden = list(map(self._strings.constant, excluded))
        for pattern in shape.patterns:
            try:
                (required if pattern.must_match else forbidden).append(self._strings.matching(pattern.tree))
            except UnsupportedPattern:
                self.unenforced[pattern.keyword] = None
        return required, forbidden

    # Arrays.

    def _items(self, shape: Shape) -> str | None:
        """What stands between the brackets."""
        count = shape.num_items
        if shape.has_unique_items and count.allows(max(2, count.least)):
            if (members := self._unique_items(shape)) is not None:
                is_possible = count.least <= len(members)
                return self._rules.any_order(members, self._comma, *count) if is_possible else None
            self.unenforced["uniqueItems"] = None
        if shape.num_first_items > _MAX_DEPTH:
            raise TooComplex
        first: list[str] = []
        rest = None
        while count.most is None or len(first) < count.most:
            self._budget.spend()
            item = self._value(shape.item_schemas(len(first)))
            if item is None or len(first) >= shape.num_first_items:
                rest = item
                break
            first.append(item)
        if rest is None and len(first) < count.least:
            return None
        if not first:
            return self._rules.separated(rest, self._comma, *count) if rest else NOTHING
        num_more = Count(max(0, count.least - len(first)), count.most and count.most - len(first))
        tail = repeat(f"({self._comma} {rest})", *num_more) if rest else NOTHING
        for place, item in reversed(list(enumerate(first))):
            tail = self._rules.rule(f"{self._comma if place else ''} {item} {tail}")
            if place >= count.least:
                tail += "?"
        return tail

    def _unique_items(self, shape: Shape) -> list[Member] | None:
        """A member for each value that an item may be, or None unless those are a few constants."""
        if shape.num_first_items:
            return None
        expressions: dict[str, None] = {}
        for item in self._shapes(shape.item_schemas(0)):
            kinds = self._inspector.kinds(item)
            if kinds & (Kind.ARRAY | Kind.OBJECT) or (kinds & Kind.SCALAR and item.values is None):
                return None
            if len(expressions) + len(item.values or ()) > _MAX_UNIQUE_ITEMS:
                return None
            self._note_gaps(item, kinds)
            expressions.update({text: None for kind, text in _KEYWORD_VALUES.items() if kind & kinds})
            for value in self._inspector.constants(item):
                if isinstance(value, str):
                    expressions[self._strings.quoted(self._strings.constant(value))] = None
                else:
                    expressions[literal(json.dumps(value if value % 1 else int(value)))] = None
        return [Member(expression) for expression in expressions]

    # Objects.

    def _properties(self, shape: Shape) -> str | None:
        """What stands between the braces."""
        name_shapes = [each for each in self._shapes(shape.names) if self._inspector.kinds(each) & Kind.STRING]
        names = dict.fromkeys(name for rule in shape.property_rules for name in rule.named)
        names.update(dict.fromkeys(shape.required))
        for each in name_shapes:
            self._note_gaps(each, Kind.STRING)
            names.update({name: None for name in self._inspector.constants(each) if isinstance(name, str)})

        members = []
        required = set(shape.required)
        for name in names:
            is_allowed = any(self._inspector.allows(each, name) for each in name_shapes)
            value = self._value(self._inspector.property_schemas(shape, name)) if is_allowed else None
            if value:
                key = self._strings.quoted(self._strings.constant(name))
                members.append(Member(f"{key} {self._colon} {value}", is_required=name in required))
            elif name in required:
                return None
        if unlisted := [each for each in name_shapes if each.values is None]:
            members += self._other_properties(shape, list(names), unlisted)

        self._num_properties[shape] = len(members)
        count = shape.num_properties
        if count.least > len(members) and not any(member.is_repeatable for member in members):
            return None
        try:
            return self._rules.any_order(members, self._comma, *count)
        except TooManyMembers:
            if count.least:
                self.unenforced["minProperties"] = None
            if count.most is not None:
                self.unenforced["maxProperties"] = None
            return self._rules.any_order(members, self._comma)

    def _other_properties(self, shape: Shape, listed: list[str], name_shapes: list[Shape]) -> list[Member]:
        """A member for each kind of name that the schema does not list."""
        patterns = shape.property_patterns
        try:
            spelled = {pattern: self._strings.matching(pattern) for pattern in patterns}
        except UnsupportedPattern:
            self.unenforced["patternProperties"] = None
            return [self._other_property([], list(map(self._strings.constant, listed)), self._value(()))]
        members = []
        is_exact = len(patterns) <= _MAX_OVERLAPPING_PATTERNS
        if not is_exact and not _begin_differently(patterns):
            self.unenforced["patternProperties"] = None
        for size in range(len(patterns) + 1 if is_exact else 2):
            for matched in itertools.combinations(patterns, size):
                self._budget.spend(1 + len(patterns) // 4)
                if size > 1 and _begin_differently(list(matched)):
                    continue
                if not (value := self._value(shape.property_schemas(None, matched))):
                    continue
                required = [spelled[pattern] for pattern in matched]
                if ANYTHING not in name_shapes:
                    required.append(either(self._strings.all_of(*self._string_limits(each)) for each in name_shapes))
                forbidden = list(map(self._strings.constant, listed))
                if is_exact or not matched:
                    forbidden += [spelled[pattern] for pattern in patterns if pattern not in matched]
                member = self._other_property(required, forbidden, value)
                # A model that has not seen the schema would otherwise invent names, and never find the required ones.
                waits = not matched and not shape.expects_other_properties
                members.append(dataclasses.replace(member, waits_for_required=waits))
        return members

    def _other_property(self, required: list[str], forbidden: list[str], value: str | None) -> Member:
        name = self._strings.quoted_all_of(required if required or forbidden else [self._strings.free()], forbidden)
        return Member(f"{name} {self._colon} {value}", is_repeatable=True)


def _begin_differently(patterns: list[Choice]) -> bool:
    """Whether each pattern demands a beginning that rules out the others, as `^x-` and `^y-` do."""
    beginnings = sorted(pattern.beginning for pattern in patterns)
    return not any(later.startswith(earlier) for earlier, later in itertools.pairwise(beginnings))
