"""Finds patterns and lengths that no string satisfies together, such as a `uuid` with `maxLength: 32`.

A grammar that offered such a string would fail in the middle of the output. The search follows one automaton for each
pattern, all in step. An automaton may admit more than its pattern, so a conflict may be missed but is never imagined.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.services.tokenizer.grammar.schema.budget import Budget, BudgetSpent
from kvrelay.services.tokenizer.grammar.schema.characters import EVERY_CHARACTER, Ranges, intersection
from kvrelay.services.tokenizer.grammar.schema.patterns import Anchor, Characters, Choice, Lookahead, Node, Repeat
from kvrelay.services.tokenizer.grammar.schema.shapes import Count, Shape

_UNITS_PER_DOCUMENT = 20_000
_UNITS_PER_SEARCH = 4000
_MAX_COUNTED = 128  # A greater limit on a length or a repetition is taken as none.
_ANY_TEXT = Repeat(Characters(EVERY_CHARACTER), least=0, most=None)


class ConflictFinder:
    """Owns one document's verdicts. Once its own allowance of work is spent, it finds no more conflicts."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._units_left = _UNITS_PER_DOCUMENT
        self._verdicts: dict[tuple[tuple[Choice, ...], Count], bool] = {}

    def has_no_string(self, shape: Shape) -> bool:
        if not shape.length.is_possible:
            return True
        patterns = tuple(each.tree for each in shape.patterns if each.must_match)
        least, most = shape.length
        length = Count(min(least, _MAX_COUNTED), None if most is None or most > _MAX_COUNTED else most)
        has_length = length.least > 1 or length.most is not None
        if len(patterns) < (1 if has_length else 2):
            return False
        if (patterns, length) not in self._verdicts:
            self._verdicts[patterns, length] = self._conflict(patterns, length)
        return self._verdicts[patterns, length]

    def _conflict(self, patterns: Sequence[Choice], length: Count) -> bool:
        allowance = Budget(min(_UNITS_PER_SEARCH, self._units_left))
        try:
            conflict = not _share_a_string([_Automaton(each, allowance) for each in patterns], length, allowance)
        except BudgetSpent:
            conflict = False
        self._units_left -= allowance.spent
        self._budget.spend(allowance.spent)
        return conflict


class _Options(NamedTuple):
    """What may come next in one state: some characters, each with the state after it, or the end of the string."""

    moves: list[tuple[Ranges, int]]
    may_end: bool


class _Automaton:
    """An NFA for the strings that hold a match, without the look-aheads. It starts in state 0."""

    def __init__(self, pattern: Choice, budget: Budget) -> None:
        self._budget = budget
        self._edges: list[list[tuple[Characters | Anchor | None, int]]] = [[]]  # An edge with None reads nothing.
        self._options: dict[tuple[int, bool], _Options] = {}
        self._final = self._add(Choice(((_ANY_TEXT, pattern, _ANY_TEXT),)), 0)

    def options(self, state: int, *, is_at_start: bool) -> _Options:
        if (state, is_at_start) not in self._options:
            self._options[state, is_at_start] = self._find_options(state, is_at_start)
        return self._options[state, is_at_start]

    def _find_options(self, first: int, is_at_start: bool) -> _Options:
        moves, pending, seen = [], [(first, False)], set()
        while pending:
            self._budget.spend()
            if (place := pending.pop()) in seen:
                continue
            seen.add(place)
            state, has_ended = place
            for label, target in self._edges[state]:
                if isinstance(label, Characters):
                    if not has_ended:
                        moves.append((label.ranges, target))
                elif label is not Anchor.START or is_at_start:
                    pending.append((target, has_ended or label is Anchor.END))
        return _Options(moves, may_end=any(state == self._final for state, _ in seen))

    def _add(self, node: Node, state: int) -> int:
        """Adds the node after a state, and returns the state after the node."""
        self._budget.spend()
        match node:
            case Lookahead():
                return state
            case Choice(branches):
                ends = []
                for branch in branches:
                    ends.append(state)
                    for item in branch:
                        ends[-1] = self._add(item, ends[-1])
                return self._state_after(ends)
            case Repeat():
                return self._add_repeat(node, state)
            case _:
                return self._state_after([state], node)

    def _add_repeat(self, repeat: Repeat, state: int) -> int:
        for _ in range(min(repeat.least, _MAX_COUNTED)):
            state = self._add(repeat.node, state)
        if repeat.most is None or repeat.most > _MAX_COUNTED:
            loop = self._state_after([state])
            self._edges[self._add(repeat.node, loop)].append((None, loop))
            return self._state_after([loop])
        ends = [state]
        for _ in range(repeat.most - repeat.least):
            ends.append(self._add(repeat.node, ends[-1]))
        return self._state_after(ends)

    def _state_after(self, states: list[int], label: Characters | Anchor | None = None) -> int:
        self._budget.spend(len(states) // 4)
        for state in states:
            self._edges[state].append((label, len(self._edges)))
        self._edges.append([])
        return len(self._edges) - 1


def _share_a_string(automata: list[_Automaton], length: Count, budget: Budget) -> bool:
    """A depth-first search over the automata's states and the number of characters so far."""
    pending, seen = [((0,) * len(automata), 0)], set()
    while pending:
        if (place := pending.pop()) in seen:
            continue
        seen.add(place)
        states, count = place
        options = [each.options(state, is_at_start=not count) for each, state in zip(automata, states, strict=True)]
        if length.allows(count) and all(each.may_end for each in options):
            return True
        if count == length.most:
            continue
        # Without an upper limit, all the counts that are enough are alike.
        next_count = count + 1 if length.most is not None else min(count + 1, max(length.least, 1))
        for moves in itertools.product(*(each.moves for each in options)):
            shared = EVERY_CHARACTER
            for ranges, _ in moves:
                budget.spend(1 + (len(shared) + len(ranges)) // 4)
                shared = intersection(shared, ranges)
            if shared:
                pending.append((tuple(target for _, target in moves), next_count))
    return False
