"""Structured output and enforced tool calls, as one grammar in llguidance's Lark dialect. Workers compile it."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from kvrelay.services.tokenizer.bounded_json import check_schema
from kvrelay.services.tokenizer.job import Chat, Constraint, ConstraintKind
from kvrelay.services.tokenizer.requests.grammar_check import CheckerBusy, GrammarChecker
from kvrelay.services.tokenizer.steps import INLINE_SIZE, Steps
from kvrelay.services.tokenizer.text.formats.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from kvrelay.services.tokenizer.text.formats.tool_calls import ToolFormat
from kvrelay.shared.errors import invalid

ANY_OBJECT = {"type": "object"}

# At most one space, after a comma or a colon: a model that may pad freely can do so until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"
_WRITING_SIZE = INLINE_SIZE + 1  # This is for each schema.
_CHECKING_SIZE = 1 << 16
_MAX_REMEMBERED_CHARS = 1 << 16

_checker = GrammarChecker()
_find_problem_once = functools.lru_cache(maxsize=256)(_checker.find_problem)


class GrammarBuilder:
    """Builds the grammars of one request. Equal grammars are checked once, and come out as the same object."""

    def __init__(self, form: ToolFormat, added_ids: Mapping[str, int]) -> None:
        self._form = form
        self._added_ids = added_ids
        self._checked: dict[str, str] = {}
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
        grammar = _write(constraint, chat, self._form, thinking, self._added_ids)
        if grammar not in self._checked:
            yield _CHECKING_SIZE + len(grammar) // 8
            if problem := _find_problem(grammar):
                param = constraint.param if constraint and not forced else "tools"
                raise invalid(f"{param} cannot be enforced: {problem}", param)
        grammar = self._checked.setdefault(grammar, grammar)
        if not tools:
            self._without_tools[id(constraint), thinking] = grammar
        return grammar


def _find_problem(grammar: str) -> str:
    """Clients send the same few schemas again and again, so the verdicts on all but long ones are remembered."""
    try:
        return _find_problem_once(grammar) if len(grammar) <= _MAX_REMEMBERED_CHARS else _checker.find_problem(grammar)
    except CheckerBusy:  # The worker that compiles the grammar will refuse it, if it must.
        return ""


def _forces_call(chat: Chat) -> bool:
    return chat.tool_choice == "required" or chat.required_tool is not None


def _write(
    constraint: Constraint | None,
    chat: Chat | None,
    form: ToolFormat,
    thinking: Thinking,
    added_ids: Mapping[str, int],
) -> str:
    writer = _Writer(added_ids)
    answer = writer.answer(constraint) if constraint else ""
    if chat and chat.offered_tools:
        calls = writer.calls(chat, form)
        if _forces_call(chat):
            answer = f"{writer.marker(form.opener)} {calls}"
        elif answer:
            answer = f"{writer.marker(form.opener)} {calls} | {answer}"
        elif form.opener:
            answer = f"{_ANY_TEXT} | {writer.text_until(form.opener)} {calls}"
        else:
            answer = f"/[^{{](?s:.*)/ | {calls}"
    start = f"({answer})"
    if thinking is not Thinking.OFF:
        thought = rf"{writer.text_until(THINK_CLOSE)} /\n\n?/?"
        start = (
            f"{thought} {start}" if thinking is Thinking.OPEN else f"({writer.marker(THINK_OPEN)} {thought})? {start}"
        )
    return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *writer.rules]))


class _Writer:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._added_ids = added_ids

    def answer(self, constraint: Constraint) -> str:
        check_schema(constraint.value, constraint.param)
        if constraint.kind is ConstraintKind.JSON:
            return self._json(constraint.value)
        if constraint.kind is ConstraintKind.REGEX:
            return self._rule(f"/{regex_to_lark(constraint.value, 'dw')}/" if constraint.value else '""')
        if not constraint.value:
            raise invalid(f"{constraint.param} has nothing to choose from", constraint.param)
        self.rules.append("CHOICE: " + " | ".join(map(_literal, constraint.value)))
        return "CHOICE"

    def calls(self, chat: Chat, form: ToolFormat) -> str:
        """One call or more, from just after the first one's opener."""
        forms = []
        for tool in chat.tools:
            if chat.required_tool in (None, tool.name):
                enforced = tool.strict or chat.tool_choice == "required" or chat.required_tool
                schema = ANY_OBJECT | (tool.parameters or _NO_ARGUMENTS) if enforced else ANY_OBJECT
                head = _literal(f'{{"name": "{tool.name}", "{form.arguments_key}": ')
                forms.append(f"{head} {self._json(schema)}")
        call = self._rule(f'({" | ".join(forms)}) "}}"')
        if form.opener:
            call = rf'"\n" {call} "\n" {self.marker(form.closer)}'
        if chat.required_tool or not chat.parallel_tool_calls:
            return call
        return f"{call} ({_literal(form.separator)} {self.marker(form.opener)} {call})*"

    def marker(self, text: str) -> str:
        """The marker's own token, if the model has one."""
        if text in self._added_ids:
            return f"<[{self._added_ids[text]}]>"
        return _literal(text) if text else ""

    def text_until(self, marker: str) -> str:
        if marker in self._added_ids:
            return f"{_ANY_TEXT} {self.marker(marker)}"
        return self._rule(f"{_ANY_TEXT} {_literal(marker)}", "[lazy]")

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rule("%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE}))

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
