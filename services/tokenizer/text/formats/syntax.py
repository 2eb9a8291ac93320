"""What a format writes its grammar with."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from llguidance import regex_to_lark

from kvrelay.services.tokenizer.grammar.lark import ANY_TEXT, NOTHING, either, literal
from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.strings import BareStringWriter
from kvrelay.services.tokenizer.grammar.writer import GrammarWriter
from kvrelay.services.tokenizer.ignored import Ignored, Reason
from kvrelay.services.tokenizer.job import Constraint, ConstraintKind, Tool
from kvrelay.services.tokenizer.text.formats.schemas import INPUT, Schema, parameters_of
from kvrelay.shared.errors import invalid

PARAM = "tools"
NEWLINES = r"/\n\n?/?"

_MAX_UNITS = 1_000_000
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Function:
    """A tool, as a grammar enforces it."""

    name: str
    schema: Schema
    strict: bool = False
    input_constraint: Constraint | None = None

    @classmethod
    def of(cls, tool: Tool, *, is_forced: bool) -> "Function":
        if tool.is_custom:
            schema = (parameters_of(tool) or {}) | _NO_ARGUMENTS
            return cls(tool.name, schema, tool.strict, tool.input_constraint)
        if tool.strict or is_forced:
            return cls(tool.name, _ANY_OBJECT | (tool.parameters or _NO_ARGUMENTS), tool.strict)
        return cls(tool.name, _ANY_OBJECT)


class Syntax:
    """Spells one format's text for one grammar, with each marker as its own token where the model has one."""

    def __init__(self, writer: GrammarWriter, markers: Iterable[str], ignored: Ignored) -> None:
        self.writer = writer
        self.budget = Budget(_MAX_UNITS)  # This is for the schemas that a format reads itself.
        self.strings = BareStringWriter(writer, self.budget)
        self._ignored = ignored
        self._tokens = sorted((marker for marker in markers if marker in writer.added_ids), key=len, reverse=True)
        # Newlines are terminals of their own, since alternatives often begin with one. See grammar/lark.py.
        seams = "|".join(map(re.escape, [*self._tokens, "\n"]))
        self._seams = re.compile(f"({seams})")

    @property
    def units_left(self) -> int:
        return _MAX_UNITS - self.budget.spent

    def text(self, text: str) -> str:
        """The expression of exactly this text."""
        pieces = filter(None, self._seams.split(text))
        spelled = (self.writer.marker(piece) if piece in self._tokens else literal(piece) for piece in pieces)
        return " ".join(spelled) or NOTHING

    def without(self, *texts: str) -> str:
        """A terminal for any text that contains none of `texts`. An empty one is left out."""
        unwanted = either(literal(text) for text in texts if text)
        return self.writer.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {unwanted} {ANY_TEXT})")

    def until(self, closer: str, *conditions: str) -> str:
        """Text that matches all the terminals in `conditions`, and then `closer`.

        A parser also ends the text at a closer that is spelled out in ordinary tokens, or that lacks its newline. So
        the text may hold neither.
        """
        writer = self.writer
        body = writer.terminal(" & ".join([*conditions, self.without(closer.lstrip())]))
        starts = [closer.index(token) for token in self._tokens if token in closer]
        if not starts:
            return writer.rule(f"{body} {literal(closer)}", "[lazy]")
        # What precedes the closer's first token is part of the text's terminal, because the lexer never backs up.
        if start := min(starts):
            body = writer.terminal(f"{body} {literal(closer[:start])}")
        return f"{body} {self.text(closer[start:])}"

    def json_arguments(self, function: Function) -> str:
        schema, constraint = function.schema, function.input_constraint
        if constraint and constraint.kind is ConstraintKind.REGEX:
            schema = schema | {"properties": {INPUT: {"type": "string", "pattern": f"^(?:{constraint.value})$"}}}
        elif constraint:  # It describes the text itself, and llguidance cannot apply it to a JSON string's escapes.
            self._ignored.add(Reason.UNENFORCED, f"{PARAM}:{constraint.kind}")
        return self.writer.json(schema, strict=function.strict, param=PARAM)

    def cannot_enforce(self, function: Function, keyword: str) -> None:
        if function.strict:
            problem = f"`{keyword}` in the strict tool {function.name!r} cannot be enforced in this model's tool format"
            raise invalid(f"{PARAM} cannot be enforced: {problem}", PARAM)
        self._ignored.add(Reason.UNENFORCED, f"{PARAM}:{keyword}")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else NOTHING
