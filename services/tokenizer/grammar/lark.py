"""Pieces of llguidance's Lark dialect that every part of a grammar needs.

llguidance's lexer is greedy and never backs up. So where two alternatives begin alike, the terminal of one must not
run on into text that the other spells as two terminals.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'

_PARAMETER_BITS = 64  # llguidance gives a rule one parameter of this size.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def nested(lark: str) -> str:
    """A whole grammar as the body of a rule. Its names are its own."""
    return f"%lark {{\n{lark}\n}}"


@dataclass(frozen=True)
class Member:
    """One of the things that may come in any order, such as a property with its value."""

    expression: str
    is_required: bool = False
    is_repeatable: bool = False


class Rules:
    """The rules of one grammar. Each method adds those that it needs, and returns an expression."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._num_names = 0
        self._names: dict[tuple[str, str, str], str] = {}

    def new_name(self, kind: str = "r") -> str:
        self._num_names += 1
        return f"{kind}{self._num_names}"

    def rule(self, body: str, attributes: str = "") -> str:
        return self._define("r", attributes, body)

    def terminal(self, body: str) -> str:
        """The body may hold only literals, regexes and other terminals."""
        return self._define("T", "", body)

    def any_order(self, members: Sequence[Member], separator: str = "") -> str:
        """The members in any order, with `separator` between them. It may match nothing if none is required.

        A bit of the rule's parameter records each member that has come. Past 64 members, optional ones may repeat,
        and the required ones that have no bit keep their order among themselves.
        """
        if not members:
            return NOTHING
        required = [member for member in members if member.is_required]
        optional = [member for member in members if not member.is_required]
        in_order: list[Member] = []
        counter_bits = len(required).bit_length() if len(required) > _PARAMETER_BITS else 0
        if counter_bits:
            required, in_order = required[: _PARAMETER_BITS - counter_bits], required[_PARAMETER_BITS - counter_bits :]
        once = [member for member in optional if not member.is_repeatable]
        num_once = _PARAMETER_BITS - counter_bits - len(required)
        repeatable = once[num_once:] + [member for member in optional if member.is_repeatable]
        tracked = required + once[:num_once]

        if not tracked:
            member = self.rule(either(member.expression for member in repeatable))
            return f"({member} ({separator} {member})*)?"
        some, rest = self.new_name(), self.new_name()
        # Right recursion costs time for each member so far, so the members that repeat are a loop between the others.
        loop = self.rule(either(member.expression for member in repeatable)) if repeatable else ""
        choices = [
            f"{member.expression} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(tracked)
        ]
        counter = f"[{_PARAMETER_BITS - counter_bits}:{_PARAMETER_BITS}]"
        choices += [
            f"{member.expression} {rest}::incr({counter}) %if eq({counter}, {place})"
            for place, member in enumerate(in_order)
        ]
        is_whole = f"is_ones([0:{len(required)}])" if required else "true"
        if in_order:
            is_whole = f"and({is_whole}, eq({counter}, {len(in_order)}))"
        # Without this condition a separator would be allowed after the last member, and then nothing could follow.
        has_more = f"not(is_ones([0:{len(tracked)}]))"
        if in_order:
            has_more = f"not({is_whole})"
        more = self.rule(f"({separator} {loop})*") if loop else ""
        self.lines.append(f"{some}::_: " + "\n  | ".join(choices))
        self.lines.append(
            f"{rest}::_: {more} {separator} {some}::_ %if {has_more}\n  | {more or NOTHING} %if {is_whole}"
        )
        starts = [f"{some}::0"]
        if loop:
            starts.append(f"{loop} {rest}::0")
        if not required:
            starts.append(NOTHING)
        return self.rule(either(starts))

    def _define(self, kind: str, attributes: str, body: str) -> str:
        key = (kind, attributes, body)
        if key not in self._names:
            self._names[key] = self.new_name(kind)
            self.lines.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]
