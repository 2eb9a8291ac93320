"""Expands a schema's logic into a list of shapes, of which a value must have one.

Only the top of a schema is expanded. Its items and properties stay schemas, so recursion costs nothing here. Where an
exact answer would take too many shapes, a looser one stands in, with a gap that names the keyword.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from kvrelay.services.tokenizer.grammar.schema.budget import Budget, TooComplex
from kvrelay.services.tokenizer.grammar.schema.keywords import is_schema
from kvrelay.services.tokenizer.grammar.schema.logic import Clause, FormulaReader, Term
from kvrelay.services.tokenizer.grammar.schema.negation import violations
from kvrelay.services.tokenizer.grammar.schema.shapes import (
    ANYTHING,
    Gap,
    Kind,
    Not,
    PropertyRule,
    Shape,
)

# The parser follows every alternative that the text so far fits, so each one makes masks slower.
_MAX_UNION_SHAPES = 256  # Unions multiply with each other up to this.
MAX_CONDITION_SHAPES = 32  # So do negations, conditions and dependencies.
_MAX_NESTING = 48
_INTERSECTION_UNITS = 4
UNIONS = ("type", "$ref", "const", "enum", "allOf", "anyOf", "oneOf")


class Expander:
    """Expands the schemas of one document. By itself it takes `oneOf` as `anyOf`, and looks into no property."""

    def __init__(self, formulas: FormulaReader, budget: Budget) -> None:
        self._formulas = formulas
        self._budget = budget
        self._expanded: dict[int, tuple[list[Shape], object]] = {}  # Each holds its term, to keep the id in use.
        self._max_union_shapes = _MAX_UNION_SHAPES
        self._open: set[int] = set()

    def shapes(self, terms: Iterable[Term], keyword: str = "allOf") -> list[Shape]:
        """The shapes of the values that satisfy all the terms. `keyword` is blamed if there would be too many."""
        shapes = [ANYTHING]
        for term in terms:
            shapes = self._intersect(shapes, self._expand(term), keyword)
        return shapes

    def _expand(self, term: Term) -> list[Shape]:
        self._budget.spend()
        if isinstance(term, Shape):
            return [term]
        if isinstance(term, bool):
            return [ANYTHING] if term else []
        if id(term) in self._open:  # It refers to itself without descending into the value, which decides nothing.
            return []
        if id(term) not in self._expanded:
            if len(self._open) == _MAX_NESTING:
                raise TooComplex
            self._open.add(id(term))
            shapes = self._refused_by(term.schema, term.keyword) if isinstance(term, Not) else self._accepted_by(term)
            self._expanded[id(term)] = shapes, term
            self._open.remove(id(term))
        return self._expanded[id(term)][0]

    def _accepted_by(self, schema: dict[str, Any]) -> list[Shape]:
        shapes = [ANYTHING]
        for clause in self._formulas.clauses(schema):
            shapes = self._apply(shapes, clause)
        if (unevaluated := schema.get("unevaluatedProperties", True)) is not True:
            is_certain = len(shapes) == 1 and is_schema(unevaluated) and "not" not in schema and "if" not in schema
            return [_closed(shapes[0], unevaluated)] if is_certain else self._with_gap(shapes, "unevaluatedProperties")
        return shapes

    def _apply(self, shapes: list[Shape], clause: Clause) -> list[Shape]:
        choices = [shape for branch in clause.branches for shape in self.shapes(branch, clause.keyword)]
        return self._intersect(shapes, list(dict.fromkeys(choices)), clause.keyword)

    def _refused_by(self, term: Term, keyword: str) -> list[Shape]:
        if isinstance(term, Shape):
            self._budget.spend(term.size + sum(len(rule.named) for rule in term.property_rules))
            self._budget.spend(term.num_first_items**2 // 64)
            return list(violations(term, keyword, lambda schema: self._formulas.negate(schema, keyword)))
        if not isinstance(term, dict):
            return self._expand(self._formulas.negate(term, keyword))
        shapes = [Shape(Kind.OBJECT, gaps=(Gap(keyword),))] if "unevaluatedProperties" in term else []
        for clause in self._formulas.clauses(term):
            outside = [ANYTHING]
            for branch in clause.branches:
                outside = self._intersect(outside, self._outside(branch, keyword), keyword)
            shapes += outside
            if clause.is_exclusive:
                for first, second in itertools.combinations(clause.branches, 2):
                    shapes += self.shapes(first + second, keyword)
        return shapes

    def _outside(self, terms: tuple[Term, ...], keyword: str) -> list[Shape]:
        """The shapes of the values that break one of the terms."""
        shapes = []
        for term in terms:
            if isinstance(term, Shape):
                shapes += self._refused_by(term, keyword)
            else:
                shapes += self._expand(self._formulas.negate(term, keyword))
        self._budget.spend(len(shapes) // 8)
        return shapes

    def _intersect(self, shapes: list[Shape], others: list[Shape], keyword: str) -> list[Shape]:
        if shapes == [ANYTHING] or others == [ANYTHING]:
            self._budget.spend(len(others) // 8)
            return others if shapes == [ANYTHING] else shapes
        limit = max(self._max_union_shapes, len(others)) if keyword in UNIONS else MAX_CONDITION_SHAPES
        results = []
        for shape, other in itertools.product(shapes, others):
            self._budget.spend()
            if shape.kinds & other.kinds:
                self._budget.spend(_INTERSECTION_UNITS + (shape.size + other.size) // 16)
                if self._may_have_values(both := shape & other):
                    results.append(both)
                if len(results) > max(limit, len(shapes)):
                    return self._with_gap(shapes, keyword)
        return results

    def _with_gap(self, shapes: list[Shape], keyword: str) -> list[Shape]:
        self._budget.spend(sum(1 + shape.size // 16 for shape in shapes))
        gap = Shape(gaps=(Gap(keyword),))
        return [shape if gap.gaps[0] in shape.gaps else shape & gap for shape in shapes]

    def _may_have_values(self, shape: Shape) -> bool:
        return bool(shape.kinds & ~Kind.SCALAR) or shape.values is None or bool(shape.values - shape.excluded)


def _closed(shape: Shape, unevaluated: Any) -> Shape:
    """The shape with a schema for the properties that none of its rules speaks of."""
    if any(rule.other is not None for rule in shape.property_rules):
        return shape
    named = {name: True for rule in shape.property_rules for name in rule.named}
    patterned = tuple((pattern, True) for pattern in shape.property_patterns)
    return shape & Shape(property_rules=(PropertyRule(dict(named), patterned, unevaluated),))
