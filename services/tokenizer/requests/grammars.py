"""Structured output and enforced tool calls, as one grammar in llguidance's Lark dialect. Workers compile it."""

from collections.abc import Mapping

from kvrelay.services.tokenizer.grammar.schema.budget import SIZE_PER_UNIT, SchemaError, TooComplex
from kvrelay.services.tokenizer.grammar.writer import GrammarWriter, Memo
from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.services.tokenizer.job import Constraint
from kvrelay.services.tokenizer.steps import INLINE_SIZE, Steps
from kvrelay.services.tokenizer.text.formats.base import Expected
from kvrelay.services.tokenizer.text.formats.reasoning import Thinking, ThinkingTags
from kvrelay.services.tokenizer.text.formats.syntax import NEWLINES, PARAM, Function, Syntax
from kvrelay.services.tokenizer.text.formats.turn import Turn
from kvrelay.shared.errors import invalid

_WRITING_SIZE = INLINE_SIZE + 1  # This is for each schema.


class GrammarBuilder:
    """Builds the grammars of one request. Equal grammars come out as the same object."""

    def __init__(self, added_ids: Mapping[str, int], ignored: Ignored | None = None) -> None:
        self._added_ids = added_ids
        self._ignored = ignored or Ignored()
        self._memo = Memo()
        # The keys have the id of a Constraint, and the id of a format.
        self._without_tools: dict[tuple[int, int, Thinking, str], str] = {}

    def build(self, constraint: Constraint | None, turn: Turn) -> Steps[str]:
        """A checked grammar, or "" if the output is free. The caller keeps the constraint alive."""
        if not (constraint or _enforces_calls(turn)):
            return ""
        form, prefix = turn.format, turn.written_answer
        key = (id(constraint), id(form), turn.thinking, prefix)
        if not turn.tools and (known := self._without_tools.get(key)):
            return known
        yield _WRITING_SIZE
        writer = GrammarWriter(self._added_ids, self._memo)
        tags = form.thinking
        syntax = Syntax(writer, (*form.markers, *(tags.markers or (tags.opener, tags.closer))), self._ignored)
        calls = []
        for tool in turn.callable_tools:
            spent = syntax.budget.spent
            try:
                calls.append(form.call_grammar(syntax, Function.of(tool, is_forced=turn.is_forced)))
            except TooComplex:
                raise invalid(f"{PARAM} cannot be enforced: their schemas are too complex", PARAM) from None
            except SchemaError as error:
                raise invalid(f"{PARAM} cannot be enforced: {error}", PARAM) from None
            yield _WRITING_SIZE + (syntax.budget.spent - spent) * SIZE_PER_UNIT
        answer = writer.constraint(constraint) if constraint else ""
        expected = Expected(calls, answer, is_forced=turn.is_forced, is_single=turn.is_single, thinking=turn.thinking)
        start = f"{_thinking(syntax, tags, turn.thinking)} ({form.grammar(syntax, expected)})"
        if turn.is_forced:  # Whatever text the turn has so far, the grammar begins at the call.
            prefix = form.calls_in(prefix)
        param = constraint.param if constraint and not turn.is_forced else PARAM
        grammar = yield from writer.finish(start, param=param, ignored=self._ignored, prefix=prefix)
        if not turn.tools:
            self._without_tools[key] = grammar
        return grammar


def _enforces_calls(turn: Turn) -> bool:
    tools = turn.callable_tools
    return turn.is_forced or len(tools) < len(turn.tools) or any(tool.strict or tool.input_constraint for tool in tools)


def _thinking(syntax: Syntax, tags: ThinkingTags, state: Thinking) -> str:
    """The expression of what may come before the answer."""
    if state is Thinking.OFF:
        return ""
    gap = NEWLINES if tags.padding else syntax.text(tags.gap)
    if state is Thinking.CLOSED:
        return gap if tags.gap else ""
    thought = f"{syntax.until(tags.closer)} {gap}"
    if state is Thinking.OPEN:
        return thought
    lead = f"({syntax.text(tags.lead)})?" if tags.lead else ""
    return f"({lead} {syntax.text(tags.opener)} {thought})?"
