"""The multiples of a number as a regex, where their last digits tell them."""

import math
from collections.abc import Iterable
from fractions import Fraction

from kvrelay.services.tokenizer.grammar.schema.budget import Budget

WHOLE = "(0|[1-9][0-9]*)"

_MAX_ENDINGS = 125  # This is enough for the multiples of 8.


def exact(value: float) -> Fraction:
    """The number as the client wrote it: 0.1 is a tenth, and not the float nearest to that."""
    return Fraction(str(value))


def common_step(steps: Iterable[float], budget: Budget) -> Fraction:
    """The least common multiple of the steps, of which there is at least one."""
    numerator, denominator = 1, 0
    for step in map(exact, steps):
        budget.spend(4 + numerator.bit_length() // 64)
        numerator, denominator = math.lcm(numerator, step.numerator), math.gcd(denominator, step.denominator)
    return Fraction(numerator, denominator)


def multiples_regex(step: Fraction, budget: Budget) -> str | None:
    """Every decimal spelling of the step's multiples, without a sign. None unless the step divides a power of ten.

    The multiples repeat with that power as their period, so each has one of a few endings.
    """
    least = math.floor(math.log10(step.numerator) - math.log10(step.denominator))
    for exponent in range(least, least + 4):
        num_endings = Fraction(10) ** exponent / step
        if num_endings.denominator == 1 and num_endings <= _MAX_ENDINGS:
            budget.spend(num_endings.numerator * (4 + abs(exponent) // 8))
            endings = [step * count for count in range(num_endings.numerator)]
            return _by_whole_digits(endings, exponent) if exponent > 0 else _by_decimals(endings, -exponent)
    return None


def _by_whole_digits(endings: list[Fraction], num_digits: int) -> str:
    """The endings take the last `num_digits` whole digits, and all the decimals."""
    forms = []
    for ending in endings:
        whole, decimals = math.floor(ending), _decimals(ending)
        rest = rf"\.{decimals}0*" if decimals else r"(\.0+)?"
        forms.append(f"([1-9][0-9]*{whole:0{num_digits}}|{whole}){rest}")
    return "|".join(forms)


def _by_decimals(endings: list[Fraction], num_free: int) -> str:
    """The endings take the decimals that follow the first `num_free`."""
    last_digits = "|".join(_decimals(ending)[num_free:] or "0" for ending in endings)
    only_free = f"[0-9]{{1,{num_free}}}|" if num_free else ""
    return rf"{WHOLE}(\.({only_free}[0-9]{{{num_free}}}({last_digits})0*))?"


def _decimals(value: Fraction) -> str:
    """The digits after the point, which end, since a JSON number's do."""
    places = value.denominator.bit_length()
    return f"{int(value % 1 * 10**places):0{places}}".rstrip("0")
