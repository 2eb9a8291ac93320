"""Sets of characters, and every way in which a JSON string spells them."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np
import regex

Ranges = tuple[tuple[int, int], ...]
"""Code points as inclusive ranges, which are sorted and do not touch."""

_LAST = 0x10FFFF
_FIRST_ASTRAL = 0x10000
_HIGH_SURROGATES, _LOW_SURROGATES = 0xD800, 0xDC00
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    edges = [(-1, -1), *ranges, (_LAST + 1, _LAST + 1)]
    return tuple((end + 1, start - 1) for (_, end), (start, _) in itertools.pairwise(edges) if end + 1 < start)


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    return complement(union(complement(ranges) + removed))


def intersection(ranges: Ranges, others: Ranges) -> Ranges:
    return without(ranges, complement(others))


def symmetric_difference(ranges: Ranges, others: Ranges) -> Ranges:
    return without(union(ranges + others), intersection(ranges, others))


def is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def ranges_of(characters: str) -> Ranges:
    return union((ord(char), ord(char)) for char in characters)


EVERY_CHARACTER: Ranges = ((0, _LAST),)
_SURROGATES: Ranges = ((_HIGH_SURROGATES, 0xDFFF),)
_NEVER_RAW = union([(0, 0x1F), *ranges_of('"\\'), *_SURROGATES])

PLAIN = without(((0x20, 0x7E),), ranges_of("\"\\/<>&'=+`"))
"""No JSON writer escapes these. Those that it leaves out are escaped by PHP, Go, Gson or .NET."""


@functools.lru_cache(maxsize=64)
def unicode_property(name: str) -> Ranges:
    """The characters of `\\p{name}`. Raises regex.error if there is no such property."""
    runs = regex.compile(rf"\p{{{name}}}+")
    every_character = np.arange(_LAST + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return tuple((run.start(), run.end() - 1) for run in runs.finditer(every_character, concurrent=True))


def spellings(ranges: Ranges, never_escaped: Ranges = PLAIN) -> str:
    """A regex for one of the characters inside a JSON string, raw or escaped. It is empty if there is none."""
    choices = []
    if raw := without(ranges, _NEVER_RAW):
        choices.append(_regex_class(raw))
    short = "".join(
        letter for char, letter in _SHORT_ESCAPES.items() if any(low <= ord(char) <= high for low, high in ranges)
    )
    escapes = [_regex_class(ranges_of(short))] if short else []
    escaped = without(ranges, union(never_escaped + _SURROGATES))
    if basic := without(escaped, ((_FIRST_ASTRAL, _LAST),)):
        escapes.append("u" + _hex_digits(basic, 4))
    for highs, lows in _surrogate_pairs(without(escaped, ((0, _FIRST_ASTRAL - 1),))):
        escapes.append(rf"u{_hex_digits(highs, 4)}\\u{_hex_digits(lows, 4)}")
    if escapes:
        choices.append(rf"\\({'|'.join(escapes)})")
    return "|".join(choices)


def bare_spelling(ranges: Ranges) -> str:
    """A regex for one of the characters as itself. It is empty if there is none."""
    characters = without(ranges, _SURROGATES)
    return _regex_class(characters) if characters else ""


def _regex_class(ranges: Ranges) -> str:
    parts = (rf"\x{{{low:x}}}" + (rf"-\x{{{high:x}}}" if high > low else "") for low, high in ranges)
    return f"[{''.join(parts)}]"


def _by_remainders(ranges: Ranges, size: int) -> dict[Ranges, list[int]]:
    """Cuts the numbers into blocks of `size`, and groups the blocks by which of their places are in the ranges."""
    blocks: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for block in range(low // size, high // size + 1):
            start = block * size
            blocks.setdefault(block, []).append((max(low - start, 0), min(high - start, size - 1)))
    groups: dict[Ranges, list[int]] = {}
    for block, remainders in blocks.items():
        groups.setdefault(tuple(remainders), []).append(block)
    return groups


def _surrogate_pairs(astral: Ranges) -> list[tuple[Ranges, Ranges]]:
    offsets = tuple((low - _FIRST_ASTRAL, high - _FIRST_ASTRAL) for low, high in astral)
    return [
        (
            union((_HIGH_SURROGATES + block, _HIGH_SURROGATES + block) for block in blocks),
            tuple((_LOW_SURROGATES + low, _LOW_SURROGATES + high) for low, high in remainders),
        )
        for remainders, blocks in _by_remainders(offsets, 1024).items()
    ]


def _hex_digits(ranges: Ranges, width: int) -> str:
    """A regex for the numbers in the ranges, with `width` digits in either case."""
    if not width:
        return ""
    if ranges == ((0, 16**width - 1),):
        return f"[0-9a-fA-F]{{{width}}}"
    choices = []
    for remainders, digits in _by_remainders(ranges, 16 ** (width - 1)).items():
        letters = "".join(f"{digit:x}{digit:X}" if digit > 9 else str(digit) for digit in digits)
        choices.append((f"[{letters}]" if len(letters) > 1 else letters) + _hex_digits(remainders, width - 1))
    return choices[0] if len(choices) == 1 else f"({'|'.join(choices)})"
