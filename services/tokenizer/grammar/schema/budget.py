"""Bounds the work on a schema, which references and combinations can make exponential in its size."""

SIZE_PER_UNIT = 8  # This turns the units of a budget into the sizes of steps; see steps.py.


class SchemaError(Exception):
    """The schema is not valid, or nothing satisfies it. The message is for the client."""


class TooComplex(Exception):
    """The schema passes a limit on size or nesting."""


class BudgetSpent(TooComplex):
    """The work passes its budget."""


class Budget:
    """A unit is a few microseconds of work."""

    def __init__(self, limit: int) -> None:
        self.spent = 0
        self._limit = limit

    def spend(self, units: int = 1) -> None:
        self.spent += units
        if self.spent > self._limit:
            raise BudgetSpent
