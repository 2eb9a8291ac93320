"""Puts one grammar together from a client's constraints and a format's markers, and has it checked."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llguidance import regex_to_lark

from kvrelay.services.tokenizer.bounded_json import check_schema
from kvrelay.services.tokenizer.grammar.check import CheckerBusy, GrammarChecker
from kvrelay.services.tokenizer.grammar.lark import ANY_TEXT, NOTHING, Rules, either, literal, nested
from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.services.tokenizer.job import Constraint, ConstraintKind
from kvrelay.services.tokenizer.steps import Steps
from kvrelay.shared.errors import invalid

# At most one space, after a comma or a colon: a model that may pad freely can do so until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_CHECKING_SIZE = 1 << 16
_MAX_REMEMBERED_CHARS = 1 << 16

_checker = GrammarChecker()
_find_problem_once = functools.lru_cache(maxsize=256)(_checker.find_problem)


@dataclass(frozen=True)
class _Schema:
    name: str
    schema: Any
    root: Any
    strict: bool
    param: str


@dataclass
class Memo:
    """What the grammars of one request share, so that a batch pays once for what its prompts have in common."""

    checked: dict[str, str] = field(default_factory=dict)  # Equal grammars come out as the same object.


class GrammarWriter(Rules):
    """Writes one grammar. Its methods are cheap, and return expressions. `finish` does the work that schemas take."""

    def __init__(self, added_ids: Mapping[str, int], memo: Memo | None = None) -> None:
        super().__init__()
        self.added_ids = added_ids
        self._memo = memo or Memo()
        self._schemas: list[_Schema] = []

    def marker(self, text: str) -> str:
        """The marker's own token, if the model has one, or else its text."""
        if text in self.added_ids:
            return f"<[{self.added_ids[text]}]>"
        return literal(text) if text else ""

    def text_until(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        if marker in self.added_ids:
            return f"{ANY_TEXT} {self.marker(marker)}"
        return self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def json(self, schema: Any, *, strict: bool, param: str, root: Any = None) -> str:
        """A JSON value that follows the schema. If that is a part of a larger one, `root` is where `$ref` looks.

        A keyword that cannot be enforced is refused if `strict`, and otherwise reported, both under the name `param`.
        """
        name = self.new_name()
        self._schemas.append(_Schema(name, schema, schema if root is None else root, strict, param))
        return name

    def constraint(self, constraint: Constraint) -> str:
        value, param = constraint.value, constraint.param
        check_schema(value, param)
        if constraint.kind is ConstraintKind.JSON:
            return self.json(value, strict=constraint.strict, param=param)
        if constraint.kind is ConstraintKind.REGEX:
            return self.rule(f"/{regex_to_lark(value, 'dw')}/" if value else NOTHING)
        if constraint.kind is ConstraintKind.LARK:
            return self.rule(nested(value))
        if not value:
            raise invalid(f"{param} has nothing to choose from", param)
        return self.terminal(either(map(literal, value)))

    def finish(self, start: str, *, param: str, ignored: Ignored, prefix: str = "") -> Steps[str]:
        """The checked grammar for the expression `start`. A refusal names `param`.

        `prefix` is text that the prompt ends with and that the grammar should take as already written.
        """
        lines = [f"start: {start}", *self.lines]
        for each in self._schemas:
            schema = each.schema if isinstance(each.schema, dict) else {"allOf": [each.schema]}
            definitions = {key: each.root[key] for key in ("$defs", "definitions") if key in each.root}
            lines.append(f"{each.name}: %json " + json.dumps(definitions | schema | {"x-guidance": _JSON_STYLE}))
        grammar = "\n".join(lines)
        if grammar not in self._memo.checked:
            yield _CHECKING_SIZE + len(grammar) // 8
            if problem := _find_problem(grammar):
                raise invalid(f"{param} cannot be enforced: {problem}", param)
        return self._memo.checked.setdefault(grammar, grammar)


def _find_problem(grammar: str) -> str:
    """Clients send the same few schemas again and again, so the verdicts on all but long ones are remembered."""
    try:
        return _find_problem_once(grammar) if len(grammar) <= _MAX_REMEMBERED_CHARS else _checker.find_problem(grammar)
    except CheckerBusy:  # The worker that compiles the grammar will refuse it, if it must.
        return ""
