"""Structured output and enforced tool calls, as one grammar in llguidance's Lark dialect. Workers compile it."""

from collections.abc import Mapping

from kvrelay.services.tokenizer.grammar.lark import ANY_TEXT, literal
from kvrelay.services.tokenizer.grammar.writer import GrammarWriter, Memo
from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.services.tokenizer.job import Chat, Constraint
from kvrelay.services.tokenizer.steps import INLINE_SIZE, Steps
from kvrelay.services.tokenizer.text.formats.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from kvrelay.services.tokenizer.text.formats.tool_calls import ToolFormat

ANY_OBJECT = {"type": "object"}

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_WRITING_SIZE = INLINE_SIZE + 1  # This is for each schema.


class GrammarBuilder:
    """Builds the grammars of one request. Equal grammars come out as the same object."""

    def __init__(self, form: ToolFormat, added_ids: Mapping[str, int], ignored: Ignored | None = None) -> None:
        self._form = form
        self._added_ids = added_ids
        self._ignored = ignored or Ignored()
        self._memo = Memo()
        self._without_tools: dict[tuple[int, Thinking], str] = {}  # The keys have the id of a Constraint.

    def build(self, constraint: Constraint | None, chat: Chat | None, thinking: Thinking) -> Steps[str]:
        """A checked grammar, or "" if the output is free. The caller keeps the constraint alive."""
        tools = chat.offered_tools if chat else []
        forced = chat is not None and _forces_call(chat)
        if not (constraint or forced or any(tool.strict for tool in tools)):
            return ""
        if not tools and (known := self._without_tools.get((id(constraint), thinking))):
            return known
        yield _WRITING_SIZE * (1 + len(tools))
        writer = GrammarWriter(self._added_ids, self._memo)
        start = _write(writer, constraint, chat, self._form, thinking)
        param = constraint.param if constraint and not forced else "tools"
        grammar = yield from writer.finish(start, param=param, ignored=self._ignored)
        if not tools:
            self._without_tools[id(constraint), thinking] = grammar
        return grammar


def _forces_call(chat: Chat) -> bool:
    return chat.tool_choice == "required" or chat.required_tool is not None


def _write(
    writer: GrammarWriter, constraint: Constraint | None, chat: Chat | None, form: ToolFormat, thinking: Thinking
) -> str:
    answer = writer.constraint(constraint) if constraint else ""
    if chat and chat.offered_tools:
        calls = _calls(writer, chat, form)
        if _forces_call(chat):
            answer = f"{writer.marker(form.opener)} {calls}"
        elif answer:
            answer = f"{writer.marker(form.opener)} {calls} | {answer}"
        elif form.opener:
            answer = f"{ANY_TEXT} | {writer.text_until(form.opener)} {calls}"
        else:
            answer = f"/[^{{](?s:.*)/ | {calls}"
    if thinking is Thinking.OFF:
        return answer
    thought = rf"{writer.text_until(THINK_CLOSE)} /\n\n?/?"
    if thinking is Thinking.OPEN:
        return f"{thought} ({answer})"
    return f"({writer.marker(THINK_OPEN)} {thought})? ({answer})"


def _calls(writer: GrammarWriter, chat: Chat, form: ToolFormat) -> str:
    """One call or more, from just after the first one's opener."""
    forms = []
    for tool in chat.tools:
        if chat.required_tool in (None, tool.name):
            enforced = tool.strict or _forces_call(chat)
            schema = ANY_OBJECT | (tool.parameters or _NO_ARGUMENTS) if enforced else ANY_OBJECT
            head = literal(f'{{"name": "{tool.name}", "{form.arguments_key}": ')
            forms.append(f"{head} {writer.json(schema, strict=tool.strict, param='tools')}")
    call = writer.rule(f'({" | ".join(forms)}) "}}"')
    if form.opener:
        call = rf'"\n" {call} "\n" {writer.marker(form.closer)}'
    if chat.required_tool or not chat.parallel_tool_calls:
        return call
    return f"{call} ({literal(form.separator)} {writer.marker(form.opener)} {call})*"
