"""Pieces of llguidance's Lark dialect that every part of a grammar needs.

llguidance's lexer is greedy and never backs up. So where two alternatives begin alike, the terminal of one must not
run on into text that the other spells as two terminals.
"""

import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'

_PARAMETER_BITS = 64  # llguidance gives a rule one parameter of this size.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def repeat(expression: str, least: int, most: int | None) -> str:
    """The expression must be a name, a literal or in brackets."""
    return NOTHING if most == 0 else f"{expression}{{{least},{'' if most is None else most}}}"


def nested(lark: str) -> str:
    """A whole grammar as the body of a rule. Its names are its own."""
    return f"%lark {{\n{lark}\n}}"


class TooManyMembers(Exception):
    """A rule's parameter cannot both record and count so many members."""


@dataclass(frozen=True)
class Member:
    """One of the things that may come in any order, such as a property with its value."""

    expression: str
    is_required: bool = False
    is_repeatable: bool = False
    waits_for_required: bool = False  # This repeatable member may come only after all the required ones.


class Rules:
    """The rules of one grammar. Each method adds those that it needs, and returns an expression."""

    def __init__(self, prefix: str = "") -> None:
        """Sets of rules with different prefixes, which are digits and end in `_`, can share a grammar."""
        self.lines: list[str] = []
        self._prefix = prefix
        self._num_names = 0
        self._orders: dict[Hashable, str] = {}
        self._names: dict[tuple[str, str, str], str] = {}

    def new_name(self, kind: str = "r") -> str:
        self._num_names += 1
        return f"{kind}{self._prefix}{self._num_names}"

    def rule(self, body: str, attributes: str = "") -> str:
        return self._define("r", attributes, body)

    def terminal(self, body: str) -> str:
        """The body may hold only literals, regexes and other terminals."""
        return self._define("T", "", body)

    def define(self, name: str, body: str) -> None:
        """Writes the rule for a name from `new_name`."""
        self.lines.append(f"{name}: {body}")

    def separated(self, expression: str, separator: str, least: int = 0, most: int | None = None) -> str:
        """From `least` to `most` matches of the expression, with `separator` between them."""
        if most == 0:
            return NOTHING
        others = repeat(f"({separator} {expression})", max(0, least - 1), most and most - 1)
        return f"({expression} {others}){'' if least else '?'}"

    def any_order(self, members: Sequence[Member], separator: str = "", least: int = 0, most: int | None = None) -> str:
        """From `least` to `most` of the members in any order, with `separator` between them.

        A bit of the rule's parameter records each member that has come. Where there are too few bits, the last optional
        members may repeat, and the last required ones keep their order among themselves. With `least` or `most` that
        raises TooManyMembers instead.
        """
        if all(member.is_repeatable and not member.is_required for member in members):
            any_member = self.rule(either(member.expression for member in members)) if members else ""
            return self.separated(any_member, separator, least, most) if members else NOTHING
        key = (tuple(members), separator, least, most)
        if key not in self._orders:
            self._orders[key] = self._permutations(_Tally(members, least, most), separator)
        return self._orders[key]

    def _permutations(self, tally: "_Tally", separator: str) -> str:
        """`one` is a member and all that follows it, and `rest` is what follows a member."""
        one, rest = self.new_name(), self.new_name()

        def counted(expression: str) -> str:
            """A reference can change the parameter in only one way, so counting takes a rule of its own."""
            name = self.new_name()
            self.define(f"{name}::_", f"{expression} {rest}::incr({tally.counter})")
            return name

        choices = []
        for bit, member in enumerate(tally.with_bits):
            if tally.is_counting and not member.is_required:
                condition = f"and(bit_clear({bit}), {tally.has_room})"
                choices.append(f"{counted(member.expression)}::set_bit({bit}) %if {condition}")
            else:
                choices.append(f"{member.expression} {rest}::set_bit({bit}) %if bit_clear({bit})")
        for place, member in enumerate(tally.in_order):
            choices.append(f"{member.expression} {rest}::incr({tally.counter}) %if eq({tally.counter}, {place})")
        starts = [f"{one}::0"] if tally.has_first else []
        if tally.may_be_empty:
            starts.append(NOTHING)

        continuations = []
        early = [member for member in tally.repeatable if not member.waits_for_required]
        for members, phase in ((early, f"not({tally.required_came})"), (tally.repeatable, tally.required_came)):
            run = ""
            repeatable = self.rule(either(member.expression for member in members)) if members else ""
            if repeatable and tally.is_counting:
                choices.append(f"{repeatable} {rest}::incr({tally.counter}) %if and({phase}, {tally.has_room})")
            elif repeatable:  # Right recursion takes time for each member so far, so these come in runs.
                run = self.rule(f"({separator} {repeatable})*")
                if (members is early) == tally.has_required_members:
                    starts.append(f"{repeatable} {rest}::0")
            continuations.append(f"{run} {separator} {one}::_ %if and({phase}, {tally.has_more})")
        continuations.append(f"{run or NOTHING} %if {tally.is_whole}")
        self.define(f"{one}::_", "\n  | ".join(choices))
        self.define(f"{rest}::_", "\n  | ".join(continuations))
        return self.rule(either(starts))

    def _define(self, kind: str, attributes: str, body: str) -> str:
        key = (kind, attributes, body)
        if key not in self._names:
            self._names[key] = self.new_name(kind)
            self.lines.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]


class _Tally:
    """How the bits of a rule's parameter record the members so far, and the conditions on those bits.

    The lowest bits are one for each member, required ones first. The highest are a counter: of the optional members if
    their number is bounded, or else of the required members that have no bit.
    """

    def __init__(self, members: Sequence[Member], least: int, most: int | None) -> None:
        required = [member for member in members if member.is_required]
        once = [member for member in members if not member.is_required and not member.is_repeatable]
        repeatable = [member for member in members if not member.is_required and member.is_repeatable]
        self.may_be_empty = not required and not least
        self.has_required_members = bool(required)
        self.has_first = most != 0

        # From here on, the bounds are for the optional members. A first member comes without counting.
        least = 0 if least == 1 else max(0, least - len(required))
        most = None if most is None or (not repeatable and most >= len(members)) else most - len(required)
        self.is_counting = bool(least) or most is not None
        if self.is_counting:
            counter_bits = max(1, least, most or 0).bit_length()
            if len(required) + len(once) + counter_bits > _PARAMETER_BITS:
                raise TooManyMembers
        else:
            counter_bits = len(required).bit_length() if len(required) > _PARAMETER_BITS else 0
        num_bits = _PARAMETER_BITS - counter_bits
        self.counter = f"[{num_bits}:{_PARAMETER_BITS}]"
        self.with_bits = (required + once)[:num_bits]
        self.in_order = required[num_bits:]
        self.repeatable = once[max(0, num_bits - len(required)) :] + repeatable

        has_required = f"is_ones([0:{min(len(required), num_bits)}])" if required else "true"
        if self.in_order:
            has_required = f"and({has_required}, eq({self.counter}, {len(self.in_order)}))"
        self.required_came = has_required
        self.has_room = "true" if most is None else f"lt({self.counter}, {most})"
        self.is_whole = f"and({has_required}, ge({self.counter}, {least}))" if least else has_required
        # A separator may come only if a member can follow it.
        if self.in_order:
            self.has_more = f"not({has_required})"
        else:
            has_optional = "true" if self.is_counting and repeatable else f"not(is_ones([0:{len(self.with_bits)}]))"
            self.has_more = f"or(not({has_required}), and({has_optional}, {self.has_room}))"
