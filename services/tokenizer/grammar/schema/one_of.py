"""`oneOf`, whose value must fit exactly one branch. Most are unions whose branches share no value anyway."""

import itertools

from kvrelay.services.tokenizer.grammar.schema.alternatives import (
    MAX_CONDITION_SHAPES,
    UNIONS,
    Expander,
)
from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.inspector import Inspector
from kvrelay.services.tokenizer.grammar.schema.logic import Clause, FormulaReader
from kvrelay.services.tokenizer.grammar.schema.shapes import (
    ANYTHING,
    Kind,
    Scalar,
    Shape,
)

_MAX_EXCLUSIVE_BRANCHES = 128  # The branches are compared in pairs.


class ExactExpander(Expander):
    """Also drops the shapes that no value has, and keeps the branches of a `oneOf` apart."""

    def __init__(self, formulas: FormulaReader, inspector: Inspector, budget: Budget, *, with_conditions: bool) -> None:
        """Without conditions it does far less work, and leaves gaps for them, for `oneOf` and for large products."""
        super().__init__(formulas, budget)
        self._inspector = inspector
        self._with_conditions = with_conditions
        if not with_conditions:
            self._max_union_shapes = MAX_CONDITION_SHAPES

    def _may_have_values(self, shape: Shape) -> bool:
        return bool(self._inspector.kinds(shape))

    def _apply(self, shapes: list[Shape], clause: Clause) -> list[Shape]:
        if not self._with_conditions and clause.keyword not in UNIONS:
            return self._with_gap(shapes, clause.keyword)
        if not clause.is_exclusive:
            return super()._apply(shapes, clause)
        if len(shapes) * len(clause.branches) > max(self._max_union_shapes, len(clause.branches)):
            return self._with_gap(shapes, "oneOf")
        branches = [self._intersect(shapes, self.shapes(branch), "oneOf") for branch in clause.branches]
        everything = list(itertools.chain.from_iterable(branches))
        if self._are_distinct_constants(everything):
            return everything
        if clause.tag is not None and (tagged := self._require_tag(branches, clause.tag)):
            return tagged
        can_compare = self._with_conditions and len(branches) <= _MAX_EXCLUSIVE_BRANCHES
        if can_compare and not any(self._overlap(*pair) for pair in itertools.combinations(branches, 2)):
            return everything
        if tagged := self._require_any_tag(branches):
            return tagged
        exclusive = self._exclude_each_other(branches, clause) if can_compare else None
        return self._with_gap(everything, "oneOf") if exclusive is None else exclusive

    def _overlap(self, shapes: list[Shape], others: list[Shape]) -> bool:
        return bool(self._intersect(shapes, others, "oneOf"))

    def _exclude_each_other(self, branches: list[list[Shape]], clause: Clause) -> list[Shape] | None:
        """Each branch without the values of the others, or None if that cannot be said in a few shapes."""
        results: list[Shape] = []
        limit = max(MAX_CONDITION_SHAPES, sum(map(len, branches)))
        for place, shapes in enumerate(branches):
            for other in clause.branches[:place] + clause.branches[place + 1 :]:
                kept: list[Shape] = []
                overlapping: list[Shape] = []
                other_shapes = self.shapes(other)
                for shape in shapes:
                    (overlapping if self._overlap([shape], other_shapes) else kept).append(shape)
                if overlapping:
                    # This is a condition, and has a condition's lower limit on shapes.
                    apart = self._intersect(overlapping, self._outside(other, "oneOf"), "if")
                    if any(gap.keyword in ("oneOf", "if") for shape in apart for gap in shape.gaps):
                        return None
                    shapes = kept + apart
            results += shapes
            if len(results) > limit:
                return None
        return results

    def _are_distinct_constants(self, shapes: list[Shape]) -> bool:
        if any(shape.values is None or shape.kinds & ~Kind.SCALAR for shape in shapes):
            return False
        values = [value for shape in shapes for value in self._inspector.constants(shape)]
        return len(values) == len(set(values))

    def _require_any_tag(self, branches: list[list[Shape]]) -> list[Shape] | None:
        first = next(itertools.chain.from_iterable(branches), ANYTHING)
        names = (name for rule in first.property_rules for name in rule.named)
        return next(filter(None, (self._require_tag(branches, name) for name in names)), None)

    def _require_tag(self, branches: list[list[Shape]], name: str) -> list[Shape] | None:
        """The branches with the property required, if its value tells them apart.

        A tag with a default is optional in pydantic's schema, and yet pydantic refuses an object without it.
        """
        seen: set[Scalar] = set()
        for shapes in branches:
            own: set[Scalar] = set()
            for shape in shapes:
                values = self._inspector.tag_values(shape, name) if shape.kinds == Kind.OBJECT else None
                if values is None or values & seen:
                    return None
                own |= values
            seen |= own
        tagged = Shape(required=(name,))
        return [shape & tagged for shapes in branches for shape in shapes]
