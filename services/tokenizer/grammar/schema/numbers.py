"""Terminals for numbers.

llguidance's own ranges admit 0 under `exclusiveMinimum: 0` and refuse 12.7 under `maximum: 12.75`. So it is asked only
for multiples that a regex cannot say briefly, such as those of 3.
"""

import bisect
import functools
import itertools
import json
import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import Rules
from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.multiples import WHOLE, common_step, exact, multiples_regex
from kvrelay.services.tokenizer.grammar.schema.shapes import Bound, Kind, Shape

_DECIMALS = r"(\.[0-9]+)?"
_MAGNITUDES = {
    Kind.INTEGER: WHOLE,
    Kind.FRACTION: rf"{WHOLE}\.[0-9]*[1-9][0-9]*",
    Kind.NUMBER: f"{WHOLE}{_DECIMALS}",
}
_ZERO = Bound(0)
_EXPONENTS = range(-307, 308)  # With these, no float overflows or rounds to zero.
_LARGEST_MAGNITUDE = 10**40  # A bound's regex grows with the square of its digits, so distant ones move in.
_LARGEST_FOR_LLGUIDANCE = 10**18
_MAX_LLGUIDANCE_STEP = 2**32 - 1  # This bounds a step's digits, without its point.
_EXPONENT_UNITS = 400
_CHARS_PER_UNIT = 32


class UnsupportedStep(Exception):
    """Neither a regex nor llguidance can say the multiples of this number."""


class NumberWriter:
    """Each method returns expressions for a rule. An integer has no fraction and no exponent."""

    def __init__(self, rules: Rules, budget: Budget) -> None:
        self._rules = rules
        self._budget = budget
        self._ranges: dict[tuple[Bound, Bound, Kind], str] = {}

    def listed(self, values: list[float]) -> str:
        self._budget.spend(len(values))
        forms = []
        for value in values:
            if isinstance(value, int):
                forms.append(str(value))
            else:
                forms += [("-" if value < 0 else "") + _equal_to(abs(value)), re.escape(repr(value))]
        return self._rules.terminal(f"/{'|'.join(forms)}/")

    def unlisted(self, shape: Shape, kinds: Kind) -> list[str]:
        """The numbers of these kinds that the shape allows. Raises UnsupportedStep."""
        holes = sorted(value for value in shape.excluded if not isinstance(value, str))
        edges = [Bound(value, is_exclusive=True) for value in holes if shape.low.value <= value <= shape.high.value]
        expressions = []
        for low, high in itertools.pairwise([shape.low, *edges, shape.high]):
            if not number_kinds(low, high) & kinds:
                continue
            if shape.multiples:
                step = common_step((*shape.multiples, 1) if kinds == Kind.INTEGER else shape.multiples, self._budget)
                if _has_multiple(step, low, high):
                    expressions.append(self._multiples(step, low, high, kinds))
                continue
            if (low, high, kinds) not in self._ranges:
                self._ranges[low, high, kinds] = self._range(low, high, kinds)
            expressions.append(self._ranges[low, high, kinds])
        return expressions

    def _range(self, low: Bound, high: Bound, kinds: Kind) -> str:
        if math.isinf(low.value) and math.isinf(high.value):
            exponent = "([eE][+-]?[0-9]+)?" if kinds == Kind.NUMBER else ""
            return self._rules.terminal(f"/-?{_MAGNITUDES[kinds]}{exponent}/")
        forms = []
        for sign, least, most in _by_sign(low, high):
            if number_kinds(least, most) & kinds:
                forms.append(f'"{sign}" ({_magnitudes(least, most, kinds)})')
            if kinds == Kind.NUMBER:
                self._budget.spend(_EXPONENT_UNITS)
                if scientific := _with_exponents(least, most):
                    forms.append(f'"{sign}" /{scientific}/')
        self._budget.spend(sum(map(len, forms)) // _CHARS_PER_UNIT)
        return self._rules.terminal(" | ".join(forms))

    def _multiples(self, step: Fraction, low: Bound, high: Bound, kinds: Kind) -> str:
        if not (multiples := multiples_regex(step, self._budget)):
            return self._multiples_by_llguidance(step, low, high, kinds)
        forms = [
            f'"{sign}" (/{multiples}/ & {_magnitudes(least, most, kinds)})'
            for sign, least, most in _by_sign(low, high)
            if _has_multiple(step, least, most)
        ]
        self._budget.spend(sum(map(len, forms)) // _CHARS_PER_UNIT)
        return self._rules.terminal(" | ".join(forms))

    def _multiples_by_llguidance(self, step: Fraction, low: Bound, high: Bound, kinds: Kind) -> str:
        """The bounds move in to the nearest multiples, so that none is exclusive."""
        if not _llguidance_can_read(step):
            raise UnsupportedStep
        is_whole = step.denominator == 1
        schema: dict[str, Any] = {"type": "integer" if is_whole else "number", "multipleOf": _as_json(step)}
        if low.value > -math.inf:
            schema["minimum"] = _as_json(_first_multiple(step, max(low, Bound(-_LARGEST_FOR_LLGUIDANCE))))
        if high.value < math.inf:
            schema["maximum"] = _as_json(-_first_multiple(step, max(_negated(high), Bound(-_LARGEST_FOR_LLGUIDANCE))))
        multiples = self._rules.rule("%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}}))
        return self._rules.rule(rf"{multiples} /\.0+/?") if is_whole and kinds & Kind.FRACTION else multiples


def number_kinds(low: Bound, high: Bound) -> Kind:
    """The kinds of number that lie within the bounds."""
    if low.value > high.value or (low.value == high.value and (low.is_exclusive or high.is_exclusive)):
        return Kind(0)
    if math.isinf(low.value) or math.isinf(high.value):
        return Kind.NUMBER
    first = math.floor(low.value) + 1 if low.is_exclusive else math.ceil(low.value)
    last = math.ceil(high.value) - 1 if high.is_exclusive else math.floor(high.value)
    return Kind.NUMBER if first <= last else Kind.FRACTION


def _has_multiple(step: Fraction, low: Bound, high: Bound) -> bool:
    if math.isinf(low.value) or math.isinf(high.value):
        return low.value < high.value
    first = _first_multiple(step, low)
    return first < exact(high.value) if high.is_exclusive else first <= exact(high.value)


def _first_multiple(step: Fraction, low: Bound) -> Fraction:
    num_steps = exact(low.value) / step
    return step * (math.floor(num_steps) + 1 if low.is_exclusive else math.ceil(num_steps))


def _llguidance_can_read(step: Fraction) -> bool:
    """It multiplies the float by ten until that is whole, so it finds 16 digits in 0.07, which are too many."""
    if step > _MAX_LLGUIDANCE_STEP:
        return False
    digits = float(step)
    while digits % 1:
        digits *= 10
    return digits <= _MAX_LLGUIDANCE_STEP


def _as_json(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)


def _negated(bound: Bound) -> Bound:
    return Bound(-bound.value, bound.is_exclusive)


def _by_sign(low: Bound, high: Bound) -> list[tuple[str, Bound, Bound]]:
    """The bounds on a number's magnitude, for each sign. Where negative numbers lead up to zero, `-0.0` is one."""
    return [
        ("", max(low, _ZERO), high),
        ("-", max(_negated(high), Bound(0, is_exclusive=low.value >= 0)), _negated(low)),
    ]


def _magnitudes(least: Bound, most: Bound, kinds: Kind) -> str:
    """A terminal's expression for the numbers between the bounds, in decimal notation and without a sign."""
    parts = [f"/{_MAGNITUDES[kinds]}/"]
    if least != _ZERO:
        parts.append(f"/{_above(least.value, or_equal=not least.is_exclusive)}/")
    if most.value < math.inf:
        limit = min(most.value, max(_LARGEST_MAGNITUDE, 10 * least.value))
        parts.append(f"~/{_above(limit, or_equal=most.is_exclusive)}/")
    return " & ".join(parts)


def _digits(value: float) -> tuple[str, str]:
    whole, _, decimals = f"{Decimal(str(abs(value))):f}".partition(".")
    return whole, decimals.rstrip("0")


def _equal_to(value: float) -> str:
    whole, decimals = _digits(value)
    return rf"{whole}\.{decimals}0*" if decimals else rf"{whole}(\.0+)?"


def _above(value: float, *, or_equal: bool) -> str:
    """A greater number has more whole digits, or a greater digit at the first place where it differs."""
    whole, decimals = _digits(value)
    greater_wholes = [f"[1-9][0-9]{{{len(whole)},}}"] + [
        f"{whole[:place]}[{int(digit) + 1}-9][0-9]{{{len(whole) - place - 1}}}"
        for place, digit in enumerate(whole)
        if digit != "9"
    ]
    greater_decimals = [f"{decimals}0*[1-9]"] + [
        f"{decimals[:place]}[{int(digit) + 1}-9]" for place, digit in enumerate(decimals) if digit != "9"
    ]
    forms = [f"({'|'.join(greater_wholes)}){_DECIMALS}", rf"{whole}\.({'|'.join(greater_decimals)})[0-9]*"]
    return "|".join([*forms, _equal_to(value)] if or_equal else forms)


@functools.lru_cache(maxsize=256)
def _with_exponents(least: Bound, most: Bound) -> str:
    """A regex for numbers like `1.5e-7`, whose first digit and exponent show that they are within the bounds."""
    digits_by_exponents: dict[str, str] = {}
    for digit in range(1, 10):
        if written := _exponents(_exponents_within(digit, least, most)):
            digits_by_exponents[written] = digits_by_exponents.get(written, "") + str(digit)
    return "|".join(f"[{digits}]{_DECIMALS}[eE]({written})" for written, digits in digits_by_exponents.items())


def _exponents_within(digit: int, least: Bound, most: Bound) -> range:
    """The exponents with which every number that begins with the digit is within the bounds."""
    start = bisect.bisect(_EXPONENTS, least, key=lambda exponent: Bound(float(f"{digit}e{exponent}"), True))
    stop = bisect.bisect(_EXPONENTS, most.value, key=lambda exponent: float(f"{digit + 1}e{exponent}"))
    return _EXPONENTS[start:stop]


def _exponents(exponents: range) -> str:
    negative = range(max(1, 1 - exponents.stop), 1 - exponents.start)
    others = range(max(0, exponents.start), exponents.stop)
    return "|".join(f"{sign}0?({_one_of(values)})" for sign, values in (("-", negative), (r"\+?", others)) if values)


def _one_of(numbers: range) -> str:
    """A regex for the numbers, of which none is negative."""
    forms = []
    for tens in range(numbers[0] // 10, numbers[-1] // 10 + 1):
        first, last = max(numbers[0] - 10 * tens, 0), min(numbers[-1] - 10 * tens, 9)
        forms.append(f"{tens or ''}[{first}-{last}]")
    return "|".join(forms)
