"""A schema's `pattern` as a tree, and a matcher for it.

A pattern speaks of a string's characters, and a grammar of their spellings, so the text cannot just be passed on. It
is matched here, against names and constants, because a backtracking matcher may take exponential time.
"""

import bisect
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.characters import Ranges, is_single


@dataclass(frozen=True)
class Facts:
    """What is known of a node without walking it again."""

    may_be_empty: bool = False
    has_assertion: bool = False  # It holds an anchor or a look-ahead.
    has_start: bool = False  # It holds `^`.


class Anchor(Enum):
    START = auto()
    END = auto()

    @property
    def facts(self) -> Facts:
        return Facts(may_be_empty=True, has_assertion=True, has_start=self is Anchor.START)


@dataclass(frozen=True, eq=False)
class Characters:
    ranges: Ranges
    facts = Facts()


@dataclass(frozen=True, eq=False)
class Choice:
    """A whole pattern, or a group. Each branch is a sequence."""

    branches: tuple[tuple["Node", ...], ...]

    @cached_property
    def facts(self) -> Facts:
        return Facts(
            may_be_empty=any(all(node.facts.may_be_empty for node in branch) for branch in self.branches),
            has_assertion=any(node.facts.has_assertion for branch in self.branches for node in branch),
            has_start=any(node.facts.has_start for branch in self.branches for node in branch),
        )

    @cached_property
    def beginning(self) -> str:
        """Text that every string with a match begins with."""
        first, *other_branches = self.branches
        if other_branches or first[:1] != (Anchor.START,):
            return ""
        letters = []
        for node in first[1:]:
            if not isinstance(node, Characters) or not is_single(node.ranges):
                break
            letters.append(chr(node.ranges[0][0]))
        return "".join(letters)


@dataclass(frozen=True, eq=False)
class Repeat:
    node: "Node"
    least: int
    most: int | None

    @cached_property
    def facts(self) -> Facts:
        return self.node.facts if self.least else replace(self.node.facts, may_be_empty=True)


@dataclass(frozen=True, eq=False)
class Lookahead:
    node: Choice
    is_negative: bool

    @cached_property
    def facts(self) -> Facts:
        return replace(self.node.facts, may_be_empty=True, has_assertion=True)


Node = Anchor | Characters | Choice | Repeat | Lookahead


def search(pattern: Choice, text: str, budget: Budget) -> bool:
    """Whether the pattern matches anywhere in the text."""
    return bool(_ends(pattern, text, set(range(len(text) + 1)), budget))


def _ends(node: Node, text: str, starts: set[int], budget: Budget) -> set[int]:
    """Where a match of the node may end, if it begins at one of `starts`."""
    budget.spend(1 + len(starts) // 4)
    match node:
        case Anchor():
            return starts & {0 if node is Anchor.START else len(text)}
        case Characters(ranges):
            return {start + 1 for start in starts if start < len(text) and _contains(ranges, ord(text[start]))}
        case Lookahead(inner, is_negative):
            return {start for start in starts if bool(_ends(inner, text, {start}, budget)) != is_negative}
        case Choice(branches):
            ends: set[int] = set()
            for branch in branches:
                places = starts
                for item in branch:
                    if not (places := _ends(item, text, places, budget)):
                        break
                ends |= places
            return ends
        case Repeat(inner, least, most):
            for _ in range(min(least, len(text) + 1)):  # After that many, only empty matches remain.
                starts = _ends(inner, text, starts, budget)
            ends, count = set(starts), least
            while starts and count != most:
                starts = _ends(inner, text, starts, budget) - ends
                ends |= starts
                count += 1
            return ends


def _contains(ranges: Ranges, code: int) -> bool:
    place = bisect.bisect_right(ranges, code, key=lambda each: each[0])
    return place > 0 and code <= ranges[place - 1][1]
