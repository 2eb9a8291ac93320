"""What the grammars have in common for arguments that are not JSON: keys in any order, and strings with no escapes.

The schema compiler expands a schema's references, unions and conditions into shapes. This only spells them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import orjson

from kvrelay.services.tokenizer.grammar.lark import NOTHING, Member, TooManyMembers, either, literal
from kvrelay.services.tokenizer.grammar.schema.budget import Budget, TooComplex
from kvrelay.services.tokenizer.grammar.schema.inspector import Inspector
from kvrelay.services.tokenizer.grammar.schema.logic import FormulaReader
from kvrelay.services.tokenizer.grammar.schema.numbers import NumberWriter
from kvrelay.services.tokenizer.grammar.schema.one_of import ExactExpander
from kvrelay.services.tokenizer.grammar.schema.pattern_parser import UnsupportedPattern
from kvrelay.services.tokenizer.grammar.schema.shapes import Count, Kind, Schemas, Shape
from kvrelay.services.tokenizer.job import ConstraintKind
from kvrelay.services.tokenizer.text.formats.syntax import PARAM, Function, Syntax, regex
from kvrelay.shared.errors import invalid

JSON_CONSTANTS = {Kind.NULL: ("null",), Kind.TRUE: ("true",), Kind.FALSE: ("false",)}
PYTHON_CONSTANTS = {Kind.NULL: ("null", "None"), Kind.TRUE: ("true", "True"), Kind.FALSE: ("false", "False")}

_FREE_KEY = r'/[^\s<>"{}\[\]:,]{1,128}/'
_MEMBER_UNITS = 32
# One step writes a whole tool, so the work on it is bounded by its size.
_BASE_UNITS = 50_000
_UNITS_PER_BYTE = 8


class BareGrammar(ABC):
    """Writes the grammar of one tool's arguments. Its methods raise TooComplex and SchemaError."""

    def __init__(self, syntax: Syntax, function: Function) -> None:
        self._syntax = syntax
        self._writer = syntax.writer
        self._function = function
        limit = _BASE_UNITS + _UNITS_PER_BYTE * len(orjson.dumps(function.schema))
        self._budget = Budget(min(limit, syntax.units_left))
        formulas = FormulaReader(function.schema, self._budget)
        self._inspector = Inspector(formulas, self._budget)
        self._expander = ExactExpander(formulas, self._inspector, self._budget, with_conditions=True)
        self._numbers = NumberWriter(syntax.writer, self._budget)

    def write(self) -> str:
        """The expression of all the arguments."""
        try:
            shapes = [shape for shape in self._shapes((self._function.schema,)) if self._kinds(shape) & Kind.OBJECT]
            expression = self._arguments(shapes)
        except RecursionError:
            raise TooComplex from None
        self._syntax.budget.spend(self._budget.spent)
        return expression

    @abstractmethod
    def _arguments(self, shapes: list[Shape]) -> str:
        """The arguments, which must have one of these shapes."""

    @abstractmethod
    def _member(self, key: str, name: str, schemas: Schemas) -> str:
        """A key, which is an expression, with its value. `name` is empty for a key that the schema does not name."""

    def _shapes(self, schemas: Schemas) -> list[Shape]:
        return [shape for shape in self._expander.shapes(schemas) if self._inspector.kinds(shape)]

    def _kinds(self, shape: Shape) -> Kind:
        """The kinds of the shape's values. What it leaves out of its schema is refused or reported."""
        kinds = self._inspector.kinds(shape)
        for gap in shape.gaps:
            if gap.kinds & kinds:
                self._cannot_enforce(gap.keyword)
        return kinds

    def _members(self, shape: Shape, separator: str = "") -> str:
        """Keys that the schema does not name are allowed only if it names none, or asks for more."""
        names = dict.fromkeys(name for rule in shape.property_rules for name in rule.named)
        names.update(dict.fromkeys(shape.required))
        self._budget.spend(_MEMBER_UNITS * len(names))
        required, members = set(shape.required), []
        for name in names:
            schemas = self._inspector.property_schemas(shape, name)
            if name in required or (self._inspector.allows_name(shape, name) and self._shapes(schemas)):
                members.append(Member(self._member(literal(name), name, schemas), is_required=name in required))
        if shape.property_patterns:
            self._cannot_enforce("patternProperties")
        others = () if shape.property_patterns else shape.property_schemas(None, ())
        if (shape.expects_other_properties or shape.property_patterns) and self._shapes(others):
            members += self._other_members(shape, names, others)
        try:
            return self._writer.any_order(members, separator, *shape.num_properties)
        except TooManyMembers:
            self._cannot_enforce("minProperties" if shape.num_properties.least else "maxProperties")
            return self._writer.any_order(members, separator)

    def _other_members(self, shape: Shape, names: Iterable[str], schemas: Schemas) -> list[Member]:
        conditions = [_FREE_KEY]
        if named := list(map(literal, names)):
            conditions.append(f"~{either(named)}")
        if shape.names:
            if not (allowed := self._strings(self._shapes(shape.names))):
                return []
            conditions.append(allowed)
        return [Member(self._member(self._writer.terminal(" & ".join(conditions)), "", schemas), is_repeatable=True)]

    def _custom_text(self, closer: str) -> str:
        """The text of a custom tool that has a constraint, and then `closer`. It is "" for any other tool."""
        if not (constraint := self._function.input_constraint):
            return ""
        if constraint.kind is ConstraintKind.REGEX:
            return self._syntax.until(closer, regex(constraint.value))
        return f"{self._writer.constraint(constraint)} {self._syntax.text(closer)}"

    def _strings(self, shapes: list[Shape]) -> str:
        """One terminal for the strings of all the shapes, or "" if they have none."""
        options: list[str] = []
        for shape in shapes:
            if self._kinds(shape) & Kind.STRING and shape.values is None:
                options.append(self._unlisted_strings(shape))
            options += (literal(value) for value in self._inspector.constants(shape) if isinstance(value, str))
        return self._writer.terminal(either(dict.fromkeys(options))) if options else ""

    def _unlisted_strings(self, shape: Shape) -> str:
        strings = self._syntax.strings
        required = [strings.any(*shape.length)] if shape.length != Count() else []
        forbidden = sorted(literal(value) for value in shape.excluded if isinstance(value, str))
        for pattern in shape.patterns:
            try:
                (required if pattern.must_match else forbidden).append(strings.matching(pattern.tree))
            except UnsupportedPattern:
                self._cannot_enforce(pattern.keyword)
        return strings.all_of(required, forbidden)

    def _scalars(self, shape: Shape, constants: Mapping[Kind, tuple[str, ...]]) -> list[str]:
        """The shape's numbers, booleans and null. They are terminals, unless the shape has `multiples`."""
        kinds = self._kinds(shape)
        options = [literal(word) for kind, words in constants.items() if kind & kinds for word in words]
        if listed := [value for value in self._inspector.constants(shape) if not isinstance(value, str)]:
            options.append(self._numbers.listed(listed))
        if shape.values is None and kinds & Kind.NUMBER:
            if shape.multiples and shape.kinds & Kind.NUMBER == Kind.FRACTION:
                self._cannot_enforce("multipleOf")
            options += self._numbers.unlisted(shape, kinds & Kind.NUMBER)
        return options

    def _either(self, expressions: Iterable[str]) -> str:
        if not (distinct := dict.fromkeys(expressions)):
            raise invalid(f"{PARAM} cannot be enforced: no value fits a schema of {self._function.name!r}", PARAM)
        return NOTHING if distinct.keys() == {NOTHING} else self._writer.rule(either(distinct))

    def _cannot_enforce(self, keyword: str) -> None:
        self._syntax.cannot_enforce(self._function, keyword)
