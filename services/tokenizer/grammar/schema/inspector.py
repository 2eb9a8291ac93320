"""Tells which values a shape has, so that a grammar offers no way that leads nowhere."""

from kvrelay.services.tokenizer.grammar.schema.alternatives import Expander
from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.conflicts import ConflictFinder
from kvrelay.services.tokenizer.grammar.schema.logic import FormulaReader
from kvrelay.services.tokenizer.grammar.schema.multiples import exact
from kvrelay.services.tokenizer.grammar.schema.numbers import number_kinds
from kvrelay.services.tokenizer.grammar.schema.patterns import search
from kvrelay.services.tokenizer.grammar.schema.shapes import (
    Kind,
    Scalar,
    Schemas,
    Shape,
    kind_of,
)

_EMPTINESS_DEPTH = 4


class Inspector:
    """Answers questions about shapes. Where it cannot tell, it answers that a value may exist."""

    def __init__(self, formulas: FormulaReader, budget: Budget) -> None:
        self._expander = Expander(formulas, budget)
        self._budget = budget
        self._conflicts = ConflictFinder(budget)
        self._is_empty: dict[tuple[int, ...], bool] = {}
        self._kinds: dict[Shape, Kind] = {}

    def is_empty(self, schemas: Schemas, depth: int = _EMPTINESS_DEPTH) -> bool:
        """Whether no value satisfies all the schemas."""
        if not schemas or not depth:
            return False
        key = tuple(map(id, schemas))
        if key not in self._is_empty:
            self._is_empty[key] = False  # This is the answer for a schema that contains itself.
            shapes = self._expander.shapes(schemas)
            self._is_empty[key] = not any(self.kinds(shape, depth - 1) for shape in shapes)
        return self._is_empty[key]

    def kinds(self, shape: Shape, depth: int = _EMPTINESS_DEPTH) -> Kind:
        """The kinds of which the shape has values."""
        if shape not in self._kinds:
            self._budget.spend(2)
            kinds = shape.kinds & ~Kind.SCALAR | self._scalar_kinds(shape)
            if kinds & Kind.ARRAY and not self._has_arrays(shape, depth):
                kinds &= ~Kind.ARRAY
            if kinds & Kind.OBJECT and not self._has_objects(shape, depth):
                kinds &= ~Kind.OBJECT
            self._kinds[shape] = kinds
        return self._kinds[shape]

    def constants(self, shape: Shape) -> list[Scalar]:
        """Those of the shape's `values` that pass its other limits, in a fixed order."""
        return [value for value in sorted(shape.values or (), key=repr) if self.allows(shape, value)]

    def allows(self, shape: Shape, value: Scalar) -> bool:
        self._budget.spend()
        is_listed = (shape.values is None or value in shape.values) and value not in shape.excluded
        if not is_listed or not kind_of(value) & shape.kinds:
            return False
        if isinstance(value, str):
            matches = (search(each.tree, value, self._budget) == each.must_match for each in shape.patterns)
            return shape.length.allows(len(value)) and all(matches)
        self._budget.spend(4 * len(shape.multiples))
        is_multiple = all(exact(value) % exact(step) == 0 for step in shape.multiples)
        is_above = value > shape.low.value if shape.low.is_exclusive else value >= shape.low.value
        is_below = value < shape.high.value if shape.high.is_exclusive else value <= shape.high.value
        return is_multiple and is_above and is_below

    def property_schemas(self, shape: Shape, name: str) -> Schemas:
        self._budget.spend(1 + len(shape.property_rules) // 2)
        matched = [pattern for pattern in shape.property_patterns if search(pattern, name, self._budget)]
        return shape.property_schemas(name, matched)

    def allows_name(self, shape: Shape, name: str) -> bool:
        return not shape.names or any(self.allows(each, name) for each in self._expander.shapes(shape.names))

    def tag_values(self, shape: Shape, name: str) -> set[Scalar] | None:
        """The few numbers and strings that a property may be, or None if it may be anything else."""
        shapes = self._expander.shapes(self.property_schemas(shape, name))
        if any(each.values is None or each.kinds & ~Kind.SCALAR for each in shapes):
            return None
        return {value for each in shapes for value in self.constants(each)}

    def _scalar_kinds(self, shape: Shape) -> Kind:
        kinds = shape.kinds & Kind.SCALAR
        if kinds and shape.values is not None:
            return Kind(sum(set(map(kind_of, self.constants(shape)))))
        if kinds & Kind.STRING and self._conflicts.has_no_string(shape):
            kinds &= ~Kind.STRING
        return kinds & ~Kind.NUMBER | kinds & number_kinds(shape.low, shape.high)

    def _has_arrays(self, shape: Shape, depth: int) -> bool:
        places = range(min(shape.num_items.least, shape.num_first_items + 1))
        self._budget.spend(len(places))
        return shape.num_items.is_possible and not any(self.is_empty(shape.item_schemas(at), depth) for at in places)

    def _has_objects(self, shape: Shape, depth: int) -> bool:
        count = shape.num_properties
        if not count.allows(max(count.least, len(shape.required))):
            return False
        return all(
            self.allows_name(shape, name) and not self.is_empty(self.property_schemas(shape, name), depth)
            for name in shape.required
        )
