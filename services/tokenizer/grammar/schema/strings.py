"""Terminals for what stands between a JSON string's quotes.

A free string may escape any character. Constants and patterns share one alphabet, in which `characters.PLAIN` stands
only for itself, so that the lexer's `&` and `~` are exact: a name that is ruled out cannot return in another spelling.
"""

import itertools
import json

from kvrelay.services.tokenizer.grammar.lark import NOTHING, Rules, either, literal, repeat
from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.characters import (
    EVERY_CHARACTER,
    PLAIN,
    Ranges,
    bare_spelling,
    ranges_of,
    spellings,
)
from kvrelay.services.tokenizer.grammar.schema.pattern_parser import UnsupportedPattern
from kvrelay.services.tokenizer.grammar.schema.patterns import Anchor, Characters, Choice, Lookahead, Node, Repeat

NO_MATCH = '("a" & "b")'

_QUOTE = literal('"')
_PLAIN_CHARACTERS = frozenset(chr(code) for low, high in PLAIN for code in range(low, high + 1))
_FREE_CHARACTER = f"/{spellings(EVERY_CHARACTER, never_escaped=())}/"
_MAX_ESCAPABLE = 512
_SPELLING_UNITS = 16  # This is for each range of a class.
_MAX_ASSERTIONS_IN_A_ROW = 64


class StringWriter:
    """The `quoted` methods return terminals. The others return a string's inside, which only a terminal may hold."""

    def __init__(self, rules: Rules, budget: Budget) -> None:
        self._rules = rules
        self._budget = budget
        self._classes: dict[Ranges, str] = {}
        self._patterns: dict[Choice, str] = {}

    def quoted(self, inside: str) -> str:
        return self._rules.terminal(f"{_QUOTE} {inside} {_QUOTE}")

    def quoted_all_of(self, required: list[str], forbidden: list[str]) -> str:
        """Like `quoted(all_of(...))`, with the intersection outermost.

        Only then does llguidance see that whole classes of tokens fit, and skip them when it computes a mask.
        """
        unwanted = [self.quoted(either(forbidden))] if forbidden else []
        return self.all_of([self.quoted(each) for each in required or [self.any()]], unwanted)

    def free(self, least: int = 0, most: int | None = None) -> str:
        return repeat(self._rules.terminal(_FREE_CHARACTER), least, most)

    def any(self, least: int = 0, most: int | None = None) -> str:
        """Like `free`, in the alphabet of constants and patterns."""
        return repeat(self._class(EVERY_CHARACTER), least, most)

    def constant(self, text: str) -> str:
        self._budget.spend(1 + len(text) // (8 if text.isascii() else 1))
        parts: list[str] = []
        for is_plain, run in itertools.groupby(text, _PLAIN_CHARACTERS.__contains__):
            piece = "".join(run)
            parts += [literal(piece)] if is_plain else [self._class(ranges_of(char)) for char in piece]
        return " ".join(parts) or NOTHING

    def quoted_constants(self, texts: list[str]) -> str:
        """One of the texts. The lexer is quick on any number of literals, but not on thousands of escapable characters.

        So a long list has each text in just two spellings: with the fewest escapes, and with all but ASCII escaped.
        """
        if sum(len(text) - sum(map(_PLAIN_CHARACTERS.__contains__, text)) for text in texts) <= _MAX_ESCAPABLE:
            return self.quoted(either(map(self.constant, texts)))
        self._budget.spend(sum(2 + len(text) // 8 for text in texts))
        spelled = (json.dumps(text, ensure_ascii=is_ascii) for text in texts for is_ascii in (False, True))
        return self._rules.terminal(either(map(literal, dict.fromkeys(spelled))))

    def all_of(self, required: list[str], forbidden: list[str]) -> str:
        parts = [f"({each})" for each in required or [self.any()]]
        if forbidden:
            parts.append(f"~{either(forbidden)}")
        self._budget.spend(len(required) + len(forbidden))
        return self._rules.terminal(" & ".join(parts))

    def matching(self, pattern: Choice) -> str:
        """The strings that hold a match anywhere. Raises UnsupportedPattern."""
        if pattern not in self._patterns:
            if pattern.facts.has_assertion:
                forms = [self._to_the_end((pattern,), is_at_start=True)]
                if later := self._to_the_end((pattern,), is_at_start=False):
                    forms.append(f"{self.any(least=1)} {later}")
                self._patterns[pattern] = self._one_of(forms) or NO_MATCH
            else:
                self._patterns[pattern] = self._rules.terminal(f"{self.any()} {self._plain(pattern)} {self.any()}")
        return self._patterns[pattern]

    def _to_the_end(self, nodes: tuple[Node, ...], *, is_at_start: bool, depth: int = 0) -> str | None:
        """The rest of a string, if `nodes` match at its beginning; None if they cannot.

        An assertion is about all that follows it, and so becomes an intersection with all that follows it.
        """
        if depth > _MAX_ASSERTIONS_IN_A_ROW:
            raise UnsupportedPattern
        self._budget.spend(1 + len(nodes))
        before = list(itertools.takewhile(lambda node: not node.facts.has_assertion, nodes))
        if len(before) == len(nodes):
            return " ".join([*map(self._plain, nodes), self.any()])
        node, after = nodes[len(before)], nodes[len(before) + 1 :]
        may_be_at_start = is_at_start and all(each.facts.may_be_empty for each in before)
        if before and may_be_at_start and any(each.facts.has_start for each in (node, *after)):
            raise UnsupportedPattern
        is_at_start = is_at_start and not before

        def then(*first: Node) -> str | None:
            return self._to_the_end((*first, *after), is_at_start=is_at_start, depth=depth + 1)

        match node:
            case Anchor.START:
                rest = then() if is_at_start else None
            case Anchor.END:
                rest = then()
                if rest is not None:
                    rest = self.all_of([NOTHING, rest], []) if after else NOTHING
            case Choice(branches):
                rest = self._one_of([then(*branch) for branch in branches])
            case Repeat(inner, least=0, most=1):
                rest = self._one_of([then(inner), then()])
            case Lookahead(inner, is_negative):
                rest, ahead = then(), self._to_the_end((inner,), is_at_start=is_at_start, depth=depth + 1)
                if rest and ahead:
                    rest = self.all_of([rest], [ahead]) if is_negative else self.all_of([rest, ahead], [])
                elif not is_negative:
                    rest = None
            case _:
                raise UnsupportedPattern
        return rest and " ".join([*map(self._plain, before), rest])

    def _plain(self, node: Node) -> str:
        """The node has no assertion."""
        self._budget.spend()
        match node:
            case Characters(ranges):
                return self._class(ranges)
            case Repeat(inner, least, most):
                return self._rules.terminal(repeat(self._plain(inner), least, most))
            case Choice(branches):
                return self._rules.terminal(
                    " | ".join(" ".join(map(self._plain, each)) or NOTHING for each in branches)
                )
        raise AssertionError(node)

    def _one_of(self, forms: list[str | None]) -> str | None:
        possible = [form for form in forms if form]
        return self._rules.terminal(" | ".join(possible)) if possible else None

    def _class(self, ranges: Ranges) -> str:
        if ranges not in self._classes:
            self._budget.spend(_SPELLING_UNITS * len(ranges))
            regex = self._spell(ranges)
            self._classes[ranges] = self._rules.terminal(f"/{regex}/" if regex else NO_MATCH)
        return self._classes[ranges]

    def _spell(self, ranges: Ranges) -> str:
        return spellings(ranges)


class BareStringWriter(StringWriter):
    """Writes `any` and `matching` for a string that has no escapes, as tool formats with tags have."""

    def _spell(self, ranges: Ranges) -> str:
        return bare_spelling(ranges)
