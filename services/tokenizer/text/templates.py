"""A conversation as the text of a prompt."""

import contextlib
import itertools
import json
import re
from collections import deque
from pathlib import Path
from typing import Any

import jinja2
import orjson

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.bounded_json import is_too_deep
from kvrelay.services.tokenizer.job import Chat, Message, Tool
from kvrelay.services.tokenizer.steps import Interrupted, interruptible
from kvrelay.services.tokenizer.text.formats.reasoning import THINK_CLOSE, THINK_OPEN
from kvrelay.services.tokenizer.text.formats.tool_calls import HERMES, LLAMA3, TOOL_FORMATS
from kvrelay.shared.errors import StartupError, invalid
from kvrelay.shared.runtime.text import decode_text

_MAX_UNWATCHED_TURNS = 64  # No template takes long over so few, so it is spared the cost of being interruptible.
# What editors leave after a block tag, at the end of a line or of the file. It would become part of every prompt.
_STRAY_SPACE = re.compile(r"(?<=%\})(?:\s+\Z|[ \t]+(?=\n))")


def read_template(given: str) -> str | dict[str, str]:
    """--chat-template's text, or the named templates of a JSON file."""
    try:
        text = given if "{{" in given or "{%" in given else decode_text(Path(given).expanduser().read_bytes())
        source = _from_config(text) if re.match(r'\s*\{\s*"', text) else _STRAY_SPACE.sub("", text)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise StartupError(f"--chat-template: cannot read {given[:200]!r}: {reason}") from None
    if not re.search(r"\{[{%].*\bmessages\b", str(source), re.DOTALL):
        raise StartupError(f"--chat-template: {given[:200]!r} is not a Jinja template that uses `messages`")
    return source


def _from_config(text: str) -> str | dict[str, str]:
    """From tokenizer_config.json or chat_template.json, which would pass for templates that write JSON."""
    source = json.loads(text).get("chat_template")
    if isinstance(source, str):
        return source
    try:
        return {named["name"]: named["template"] for named in source}
    except (TypeError, KeyError):
        raise ValueError("it is JSON, and has no chat_template") from None


class ChatTemplate:
    """Renders conversations with the model's Jinja template. Any thread may use it.

    A template that knows nothing of tools, or writes calls in a format that we do not parse, is given them as
    ordinary turns: the first turn describes the tools, and calls and results are spelled out.
    """

    def __init__(self, source: str | dict[str, str], special_tokens: dict[str, Any], tool_format: str) -> None:
        """`source` may be a tokenizer's named templates."""
        from transformers.utils.chat_template_utils import render_jinja_template

        named = source if isinstance(source, dict) else {"default": source}
        self._source = named.get("default") or next(iter(named.values()))
        self._tool_source = named.get("tool_use", self._source)
        self._special_tokens = special_tokens
        self._render = render_jinja_template
        self._knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self._tool_source))
        self._knows_tools &= "[TOOL_CALLS]" not in self._tool_source
        looks_like_llama = HERMES.opener not in self._tool_source and "ipython" in self._tool_source
        self.tool_format = TOOL_FORMATS.get(tool_format, LLAMA3 if looks_like_llama else HERMES)
        self.mentions_thinking = THINK_OPEN in self._source or THINK_CLOSE in self._source
        try:
            self._render([], chat_template=self._source)  # This compiles it.
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template is invalid at line {error.lineno}: {error.message}") from None
        self._takes_system = self._writes_system_turn()

    def render(self, chat: Chat) -> str:
        """The conversation must have passed `check_chat`."""
        tools = [_describe(tool) for tool in chat.offered_tools]
        turns = [self._turn(message) for message in chat.messages]
        if not self._knows_tools:
            turns, tools = self._spell_out(turns, tools), []
        elif self.tool_format is LLAMA3:
            turns = _one_call_a_turn(turns)
        opens_turn = chat.add_generation_prompt
        seconds = limits.MAX_TEMPLATE_CPU_SECONDS
        num_turns = len(turns) + sum(len(message.tool_calls) for message in chat.messages)
        try:
            with interruptible(seconds) if num_turns > _MAX_UNWATCHED_TURNS else contextlib.nullcontext():
                (text,), _ = self._render(
                    [turns],
                    tools=tools or None,
                    chat_template=self._tool_source if tools else self._source,
                    add_generation_prompt=not chat.continue_final_message if opens_turn is None else opens_turn,
                    continue_final_message=chat.continue_final_message,
                    **self._special_tokens | chat.template_kwargs,
                )
        except Interrupted:
            raise invalid(f"the chat template takes more than {seconds} s over these messages", "messages") from None
        except Exception as error:  # A template is a program, and may fail in any way on turns that it does not expect.
            raise invalid(f"the chat template refused these messages: {str(error)[:300]}", "messages") from None
        return text

    def _writes_system_turn(self) -> bool:
        turns = [{"role": "system", "content": "<probe>"}, {"role": "user", "content": "Hi"}]
        try:
            (text,), _ = self._render([turns], chat_template=self._source, **self._special_tokens)
        except Exception:
            return False
        return "<probe>" in text

    def _turn(self, message: Message) -> dict[str, Any]:
        is_system = message.role == "developer" and "developer" not in self._source
        turn: dict[str, Any] = {"role": "system" if is_system else message.role, "content": message.content}
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call.arguments)},
            }
            for call in message.tool_calls
        ]
        extras = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
        extras["reasoning_content"] = message.reasoning_content
        return turn | {name: value for name, value in extras.items() if value}

    def _spell_out(self, turns: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        plain: list[dict[str, Any]] = []
        for is_result, run in itertools.groupby(turns, key=lambda turn: turn["role"] == "tool"):
            if is_result:  # Results in a row become one turn, since many templates insist that roles alternate.
                results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
                plain.append({"role": "user", "content": "\n".join(results)})
                continue
            for turn in run:
                if calls := turn.pop("tool_calls", None):
                    written = self.tool_format.separator.join(self._write_call(**call["function"]) for call in calls)
                    turn["content"] = f"{turn['content']}\n{written}".lstrip()
                plain.append(turn)
        if tools:
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            example = self._write_call("function_name", {"argument_name": "value"})
            guide = f"These functions are available:\n{listing}\n\nTo call one, answer in this form:\n{example}"
            if plain[0]["role"] == "system":
                plain[0]["content"] += "\n\n" + guide
            elif self._takes_system:
                plain.insert(0, {"role": "system", "content": guide})
            else:
                plain[0]["content"] = guide + "\n\n" + plain[0]["content"]
        return plain

    def _write_call(self, name: str, arguments: Any) -> str:
        form = self.tool_format
        call = json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)
        return f"{form.opener}\n{call}\n{form.closer}".strip()


def _one_call_a_turn(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Llama 3's templates refuse a turn with several calls, so each becomes a turn, followed by its result."""
    split: list[dict[str, Any]] = []
    rest = deque(turns)
    while rest:
        turn = rest.popleft()
        calls, results = turn.get("tool_calls", ()), []
        if len(calls) < 2:
            split.append(turn)
            continue
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        places = {call["id"]: place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            rest_of_turn = {"role": turn["role"], "content": ""} if place else turn
            split.append(rest_of_turn | {"tool_calls": [call]})
            split += results[place : place + 1]
        split += results[len(calls) :]
    return split


def _describe(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}


def _arguments(text: str) -> Any:
    """Templates expect an object. Arguments that were cut short, or nest too deeply, go back as the text they are."""
    try:
        value = orjson.loads(text or "{}")
    except orjson.JSONDecodeError:
        return text
    return text if is_too_deep(value) else value
