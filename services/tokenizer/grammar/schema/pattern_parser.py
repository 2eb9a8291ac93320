"""Reads a `pattern` in ECMAScript's syntax, with the common additions of Python's and Rust's."""

import contextlib
import re

import regex

from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.characters import (
    EVERY_CHARACTER,
    Ranges,
    complement,
    intersection,
    is_single,
    ranges_of,
    symmetric_difference,
    unicode_property,
    union,
    without,
)
from kvrelay.services.tokenizer.grammar.schema.patterns import Anchor, Characters, Choice, Lookahead, Node, Repeat

MAX_COUNT = 1 << 30  # An upper bound above this is no bound, since no output is so long.

_MAX_DEPTH = 32
_PROPERTY_UNITS = 4000  # Looking up a Unicode property reads every character.
_QUANTIFIER = re.compile(r"(?:([*+?])|\{ *+(\d{1,10}|(?=,\d)) *+(, *+(\d{0,10}) *+)?\})\??")
_GROUP_OPENER = re.compile(r"\((?:\?(?:=|!|P?<\w+>))?")
_FLAGS = re.compile(r"\(\?([isu]*)(?:-([is]+))?\)")
_FLAGGED_OPENER = re.compile(r"\(\?([isu]*)(?:-([is]+))?:")
_SURROGATE_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CODE_POINT = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00[0-9a-fA-F]{6})|[ux]\{([0-9a-fA-F]{1,6})\}")
_PROPERTY = re.compile(r"([pP])(?:\{([\w=]{1,64})\}|([A-Z]))")
_POSIX_CLASS = re.compile(r"\[:(\^?)([a-z]{1,8}):\]")
_SET_OPERATOR = re.compile("&&|--|~~")
_SET_OPERATIONS = {"&&": intersection, "--": without, "~~": symmetric_difference}
_ASCII: Ranges = ((0, 0x7F),)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_LINE_ENDS = ranges_of("\n\r\u2028\u2029")
_CLASSES: dict[str, Ranges] = {
    "d": ((ord("0"), ord("9")),),
    "w": union((ord(low), ord(high)) for low, high in ("09", "AZ", "__", "az")),
    "s": union([(0x2000, 0x200A), *_LINE_ENDS, *ranges_of(" \t\v\f\xa0\u1680\u202f\u205f\u3000\ufeff")]),
}


class UnsupportedPattern(Exception):
    """The pattern is not valid, or needs what a grammar lacks, such as a look-behind or a back-reference."""


def parse_pattern(text: str, budget: Budget) -> Choice:
    """A class that is valid in both syntaxes, such as `[^]]` or `[a-z&&[^x]]`, is read as Rust and pydantic read it."""
    budget.spend(len(text))
    with contextlib.suppress(UnsupportedPattern):
        return _RustParser(text, budget).parse()
    budget.spend(len(text))
    return _Parser(text, budget).parse()


class _Parser:
    """Reads one pattern, with ECMAScript's classes. Its methods raise UnsupportedPattern."""

    def __init__(self, text: str, budget: Budget) -> None:
        self._text = text
        self._budget = budget
        self._place = 0
        self._flags: frozenset[str] = frozenset()  # These letters are in force at `_place`.

    def parse(self) -> Choice:
        pattern = self._choice(depth=0)
        if self._place < len(self._text):
            raise UnsupportedPattern
        return pattern

    def _choice(self, depth: int) -> Choice:
        if depth > _MAX_DEPTH:
            raise UnsupportedPattern
        branches: list[list[Node]] = [[]]
        while self._place < len(self._text) and self._text[self._place] != ")":
            if self._take("|"):
                branches.append([])
            elif flags := self._match(_FLAGS):
                self._set_flags(flags)
            else:
                branches[-1].append(self._quantified(self._atom(depth)))
        return Choice(tuple(map(tuple, branches)))

    def _quantified(self, node: Node) -> Node:
        if not (found := self._match(_QUANTIFIER)):
            return node
        if found[1]:
            return Repeat(node, least=int(found[1] == "+"), most=1 if found[1] == "?" else None)
        least = int(found[2] or 0)
        most = least if not found[3] else int(found[4]) if found[4] else None
        if least > MAX_COUNT or (most is not None and most < least):
            raise UnsupportedPattern
        return Repeat(node, least, None if most is None or most > MAX_COUNT else most)

    def _atom(self, depth: int) -> Node:
        if opener := self._match(_FLAGGED_OPENER) or self._match(_GROUP_OPENER):
            return self._group(opener, depth + 1)
        if self._take("^") or self._take(r"\A"):
            return Anchor.START
        if self._take("$") or self._take(r"\z") or self._take(r"\Z"):
            return Anchor.END
        if self._take("."):
            return Characters(EVERY_CHARACTER if "s" in self._flags else complement(_LINE_ENDS))
        if self._take("["):
            return Characters(self._class(depth))
        if _QUANTIFIER.match(self._text, self._place):
            raise UnsupportedPattern
        return Characters(self._in_both_cases(self._character()))

    def _group(self, opener: re.Match[str], depth: int) -> Node:
        """Reads from after the opener. Flags that the group sets end with it."""
        outer_flags = self._flags
        if opener.re is _FLAGGED_OPENER:
            self._set_flags(opener)
        inner = self._choice(depth)
        self._flags = outer_flags
        if not self._take(")"):
            raise UnsupportedPattern
        return Lookahead(inner, opener[0] == "(?!") if opener[0] in ("(?=", "(?!") else inner

    def _set_flags(self, found: re.Match[str]) -> None:
        turned_on, turned_off = found.groups("")
        self._flags = self._flags.union(turned_on).difference(turned_off)

    def _class(self, depth: int) -> Ranges:
        """Reads from after the opening bracket."""
        is_negated = self._take("^")
        members = self._class_members(depth)
        return complement(members) if is_negated else members

    def _class_members(self, depth: int) -> Ranges:
        """Reads past the closing bracket."""
        ranges: list[tuple[int, int]] = []
        while not self._take("]"):
            ranges += self._class_item(range_enders=("-]",))
        return self._in_both_cases(union(ranges))

    def _class_item(self, range_enders: tuple[str, ...]) -> Ranges:
        """A character, a range or a named class. A hyphen that begins one of `range_enders` makes no range."""
        if posix := self._match(_POSIX_CLASS):
            members = intersection(self._property(f"posix_{posix[2]}", posix[2]), _ASCII)
            return complement(members) if posix[1] else members
        first = self._character()
        if not is_single(first) or self._text.startswith(range_enders, self._place) or not self._take("-"):
            return first
        last = self._character()
        if not is_single(last):  # As in `[a-\d]`, the hyphen stands for itself.
            return union(first + ranges_of("-") + last)
        if first > last:
            raise UnsupportedPattern
        return ((first[0][0], last[0][0]),)

    def _character(self) -> Ranges:
        """One character, or the class that an escape names."""
        if not self._take("\\"):
            return ranges_of(self._next())
        if pair := self._match(_SURROGATE_PAIR):
            return ranges_of(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if digits := self._match(_CODE_POINT):
            code = int(digits[digits.lastindex or 0], 16)
            if code > EVERY_CHARACTER[0][1]:
                raise UnsupportedPattern
            return ((code, code),)
        if named := self._match(_PROPERTY):
            ranges = self._property(named[2] or named[3])
            return ranges if named[1] == "p" else complement(ranges)
        letter = self._next()
        if letter in "dwsDWS":
            return _CLASSES[letter] if letter.islower() else complement(_CLASSES[letter.lower()])
        if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
            raise UnsupportedPattern
        return ranges_of(_CONTROLS.get(letter, letter))

    def _property(self, *names: str) -> Ranges:
        """The characters of the first of these properties that exists."""
        for name in names:
            self._budget.spend(_PROPERTY_UNITS)
            try:
                return unicode_property(name)
            except regex.error:
                continue
        raise UnsupportedPattern

    def _in_both_cases(self, ranges: Ranges) -> Ranges:
        """Under `(?i)`, adds the other case of Latin, Greek and Cyrillic letters."""
        if "i" not in self._flags:
            return ranges
        letters = [chr(code) for low, high in ranges for code in range(low, min(high, 0x52F) + 1)]
        self._budget.spend(len(letters) // 4)
        return union(ranges + ranges_of("".join(other for char in letters if len(other := char.swapcase()) == 1)))

    def _next(self) -> str:
        if self._place == len(self._text):
            raise UnsupportedPattern
        self._place += 1
        return self._text[self._place - 1]

    def _take(self, text: str) -> bool:
        is_there = self._text.startswith(text, self._place)
        if is_there:
            self._place += len(text)
        return is_there

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._place):
            self._place = found.end()
        return found


class _RustParser(_Parser):
    """Rust's classes may begin with `]`, hold other classes, and have the operators `&&`, `--` and `~~`."""

    def _class_members(self, depth: int) -> Ranges:
        if depth > _MAX_DEPTH:
            raise UnsupportedPattern
        members = self._operand(depth, takes_bracket=True)
        while operator := self._match(_SET_OPERATOR):
            self._budget.spend(len(members))
            members = _SET_OPERATIONS[operator[0]](members, self._operand(depth, takes_bracket=False))
        if not members or not self._take("]"):  # Nobody means an empty class, so `[!&&?]` is ECMAScript's.
            raise UnsupportedPattern
        return members

    def _operand(self, depth: int, *, takes_bracket: bool) -> Ranges:
        ranges = list(ranges_of("]")) if takes_bracket and self._take("]") else []
        while not self._text.startswith(("]", *_SET_OPERATIONS), self._place):
            if not _POSIX_CLASS.match(self._text, self._place) and self._take("["):
                ranges += self._class(depth + 1)
                self._budget.spend(len(ranges) // 4)
            else:
                ranges += self._class_item(range_enders=("-]", "--"))
        if not ranges:
            raise UnsupportedPattern
        return self._in_both_cases(union(ranges))
