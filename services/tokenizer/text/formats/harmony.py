"""gpt-oss's Harmony. A turn is a row of messages, each with a header that names its channel and its recipient.

    <|channel|>analysis<|message|>thinking<|end|><|start|>assistant
    <|channel|>final<|message|>the answer<|return|>
    <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}<|call|>

The prompt ends with `<|start|>assistant`. A call ends the turn, so a turn has one at most.
"""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import either, literal
from kvrelay.services.tokenizer.text.formats.base import (
    Expected,
    OutputFormat,
    TemplateTurn,
    one_call_a_turn,
    stream_json_arguments,
)
from kvrelay.services.tokenizer.text.formats.json_text import dumps
from kvrelay.services.tokenizer.text.formats.output import Output
from kvrelay.services.tokenizer.text.formats.reader import Reader, Reading
from kvrelay.services.tokenizer.text.formats.reasoning import Thinking, ThinkingTags
from kvrelay.services.tokenizer.text.formats.syntax import Function, Syntax

_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = _MARKERS
_CALL, _RETURN = "<|call|>", "<|return|>"
_BODY_ENDS = (_END, _CALL, _RETURN, _START, _CHANNEL)
_NEXT_MESSAGE = f"{_START}assistant"
_TO_FUNCTION = " to=functions."
_COMMENTARY = f"{_CHANNEL}commentary"
_AS_JSON = f" {_CONSTRAIN}json"
_HEADER_STARTS = (_START, _CHANNEL, " to=", f"assistant{_CHANNEL}", f"assistant{_TO_FUNCTION}")
_MARK = secrets.token_hex(16)  # It shows `amend` what the template wrote. No client can know it.

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.:/-]+)")
_FINAL_HEADER = re.compile(rf"{re.escape(_CHANNEL)}final\s*(?:{re.escape(_CONSTRAIN)}\w*\s*)?")
# The template names the recipient before the channel, and the model after it.
_CALL_BY_TEMPLATE = re.compile(
    rf"{re.escape(_TO_FUNCTION)}{_MARK}([^\s<]{{1,128}}){re.escape(f'{_COMMENTARY} json{_MESSAGE}')}"
    r'((?:[^"<]++|"(?:[^"\\]++|\\.)*+")*+)'
)
# The template also puts a space after commas and colons, and the model does not.
_STRING_OR_SEPARATOR = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|([,:]) ', re.DOTALL)


class HarmonyFormat(OutputFormat):
    """A CALL is a whole message, so the usual layout of sections and separators does not apply."""

    def read(self, text: Reader, out: Output) -> Reading[None]:
        """Text that has no header is the answer, as it is where the prompt ends inside a message."""
        while (yield from text.peek()):
            if (yield from text.sees(*_HEADER_STARTS)):
                yield from self.read_call(text, out)
            else:
                yield from text.until(_BODY_ENDS, out.text)
            yield from text.take(_END, _CALL, _RETURN)

    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        """Reads one message, and says whether it was a call. The model sometimes leaves out `<|message|>`."""
        header = yield from text.text_until(_MESSAGE, _END, "{")
        is_header_closed = bool((yield from text.take(_MESSAGE)))
        recipient = _RECIPIENT.search(header)
        if not is_header_closed and (final := _FINAL_HEADER.search(header)) and not recipient:
            if (yield from text.peek()) or text.is_finished:
                out.text(header[final.end() :])
        elif not (is_header_closed or (yield from text.peek()) == "{"):
            return False
        if recipient and out.may_call(name := recipient[1]) and (is_header_closed or out.may_mend(name)):
            out.begin_call(name)
            if (yield from text.peek()) in ("{", ""):
                yield from stream_json_arguments(text, out, _BODY_ENDS)
            else:  # The tools that the model was trained with take free text.
                yield from text.until(_BODY_ENDS, out.arguments)
                out.end_call()
            return True
        yield from text.until(_BODY_ENDS, out.thinking if f"{_CHANNEL}analysis" in header else out.text)
        return False

    def write_call(self, name: str, arguments: Any) -> str:
        return _call(name, dumps(arguments))

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return _NEXT_MESSAGE.join(self.write_call(*call) + _CALL for call in calls)

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        """From the recipient's name on. `<|call|>` is a stop token, and so follows the grammar's end."""
        rest_of_header = f"{syntax.text(_AS_JSON)} {syntax.text(_MESSAGE)}"
        return f"{literal(function.name)} {rest_of_header} {syntax.json_arguments(function)}"

    def grammar(self, syntax: Syntax, expected: Expected) -> str:
        text = syntax.text
        is_in_message = expected.thinking is Thinking.OFF  # The prompt has written the answer's header.
        channel, message = text(_CHANNEL), text(_MESSAGE)
        free_text = syntax.without(_MESSAGE)  # Otherwise it could spell out a call that follows no schema.
        options = []
        if not expected.is_forced:
            header = "" if is_in_message else f'{channel} "final" ({text(_AS_JSON)})? {message}'
            options.append(f"{header} {expected.answer or free_text}")
        if expected.calls:
            call = syntax.writer.rule(f'{channel} "commentary" {literal(_TO_FUNCTION)} {either(expected.calls)}')
            call_after_text = f"{syntax.until(_END, free_text)} {text(_NEXT_MESSAGE)} {call}"
            is_bound = expected.is_forced or expected.answer  # Then no free text may precede a call.
            if is_in_message:
                options.append(f"({text(_END + _NEXT_MESSAGE)})? {call}" if is_bound else call_after_text)
            else:
                options += [call] if is_bound else [call, f'{channel} "commentary" {message} {call_after_text}']
        return either(options)

    def calls_in(self, answer: str) -> str:
        """The text of a turn is a message of its own, and holds no call."""
        return ""

    def adapt(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        return [_adapt(turn) for turn in one_call_a_turn(turns)]

    def amend(self, prompt: str) -> str:
        prompt = prompt.replace(f"{_CHANNEL}analysis{_MESSAGE}{_MARK}{_END}{_NEXT_MESSAGE}", "")
        return _CALL_BY_TEMPLATE.sub(lambda call: _call(call[1], call[2]), prompt).replace(_MARK, "")


def _call(name: str, arguments: str) -> str:
    compact = _STRING_OR_SEPARATOR.sub(lambda piece: piece[1] or piece[2], arguments)
    return f"{_COMMENTARY}{_TO_FUNCTION}{name}{_AS_JSON}{_MESSAGE}{compact}"


def _adapt(turn: TemplateTurn) -> TemplateTurn:
    """The template refuses a call that has both thinking and text. So the text follows the thinking as a message."""
    thinking = turn.get("reasoning_content", "")
    turn = {key: value for key, value in turn.items() if key not in ("reasoning", "reasoning_content")}
    if calls := turn.get("tool_calls"):
        functions = (call["function"] | {"name": _MARK + call["function"]["name"]} for call in calls)
        turn["tool_calls"] = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
    if calls and turn["content"]:
        thinking += f"{_MARK}{_END}{_NEXT_MESSAGE}{_COMMENTARY}{_MESSAGE}{turn['content']}"
        turn["content"] = ""
    return turn | {"thinking": thinking} if thinking else turn


HARMONY = HarmonyFormat(
    name="harmony",
    signature=f"{_COMMENTARY} ",
    markers=_MARKERS,
    end_tokens=(_CALL, _RETURN),
    thinking=ThinkingTags(f"{_CHANNEL}analysis{_MESSAGE}", _END, gap=_NEXT_MESSAGE, markers=_MARKERS),
    efforts=("low", "medium", "high"),
    keeps_space=True,
    marks_answer=True,
)
