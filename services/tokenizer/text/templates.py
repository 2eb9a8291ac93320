"""A conversation as the text of a prompt."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.job import Chat, Message
from kvrelay.services.tokenizer.steps import Interrupted, interruptible
from kvrelay.services.tokenizer.text.content_parts import IMAGE_SLOT, with_parts, with_text_as_part
from kvrelay.services.tokenizer.text.escaping import Escaper
from kvrelay.services.tokenizer.text.formats.base import TemplateTurn
from kvrelay.services.tokenizer.text.formats.reasoning import Thinking
from kvrelay.services.tokenizer.text.formats.turn import Turn
from kvrelay.services.tokenizer.text.template_input import thinking_variables, turns_and_tools
from kvrelay.services.tokenizer.text.template_traits import needs_parts, read_traits, with_image_traits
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
    """Renders conversations with the model's Jinja template, and knows its output format. Any thread may use it."""

    def __init__(
        self,
        source: str | dict[str, str],
        special_tokens: dict[str, Any],
        tool_format: str,
        added_tokens: Collection[str] = (),
    ) -> None:
        """`source` may be a tokenizer's named templates. `added_tokens` may show that the model thinks."""
        from transformers.utils.chat_template_utils import render_jinja_template  # This takes seconds.

        named = source if isinstance(source, dict) else {"default": source}
        self._source = named.get("default") or next(iter(named.values()))
        self._tool_source = named.get("tool_use", self._source)
        self._special_tokens = special_tokens
        self._render_jinja = render_jinja_template
        try:
            self._render_jinja([], chat_template=self._source)  # This compiles it.
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template is invalid at line {error.lineno}: {error.message}") from None
        self._image_marker = ""
        self._needs_parts = False  # `_try_render` reads it, and the probe must reach the template as it is.
        self._needs_parts = needs_parts(self._try_render)
        self.traits = read_traits(self._try_render, self._source, self._tool_source, tool_format)
        self.format = self.traits.format
        self.escaper: Escaper | None = None
        self._may_think = self.traits.mentions_thinking or self.format.thinking.closer in added_tokens

    def escape_for(self, tokenizer: Tokenizer) -> None:
        """From now on only the template's own text becomes special tokens. Call it before any thread uses either."""
        tags = self.format.thinking
        markers = (*self.format.markers, *tags.markers, tags.opener, tags.closer)
        self.escaper = Escaper(tokenizer, markers, self._source + self._tool_source)

    def learn_images(self, marker: str) -> None:
        """Finds out where the template writes `marker` for an image. Call it before any thread uses the template."""
        self._image_marker = marker
        self.traits = with_image_traits(self.traits, functools.partial(self._try_render, has_images=True))

    def prompt(self, chat: Chat) -> tuple[str, Turn]:
        """The text of the prompt, and what it expects of the output. The conversation must have passed `check_chat`.

        The text has an IMAGE_SLOT for each image.
        """
        tags, final = self.format.thinking, chat.messages[-1]
        continues = chat.continue_final_message and final.role == "assistant"
        if continues and self._may_think and len(chat.messages) > 1 and (thought := self._open_thought(final)):
            # Templates close the thinking of a past turn, or drop it. So the turn is opened as a new one.
            changes: dict[str, Any] = {"continue_final_message": False, "add_generation_prompt": True, "thinking": True}
            text = self.render(dataclasses.replace(chat, messages=chat.messages[:-1], **changes))
            if tags.state_after(text) is Thinking.OPEN:
                text = text[: text.rindex(tags.opener)]
            return text + thought, Turn.of(chat, self.format, Thinking.OPEN, thought.removeprefix(tags.opener).strip())
        text = self.render(chat)
        answer = final.content if continues else ""
        if self._may_think and answer.lstrip().startswith(tags.opener):
            answer = answer.partition(tags.closer)[2].lstrip(tags.padding)
        if answer or (continues and self.format.marks_answer):
            # Many templates strip a turn's text.
            written = next((each for each in (answer, answer.lstrip(), answer.strip()) if text.endswith(each)), "")
            return text, Turn.of(chat, self.format, Thinking.OFF, written)
        return text, Turn.of(chat, self.format, tags.state_after(text) if self._may_think else Thinking.OFF)

    def render(self, chat: Chat) -> str:
        turns, tools = turns_and_tools(chat, self.traits, self.escaper)
        if has_images := any(message.parts for message in chat.messages):
            turns = [with_parts(turn) for turn in turns]
        opens_turn = chat.add_generation_prompt
        if opens_turn is None:
            opens_turn = not chat.continue_final_message
        variables = thinking_variables(chat, self.traits) | chat.template_kwargs
        variables["add_generation_prompt"] = opens_turn
        variables["continue_final_message"] = chat.continue_final_message
        seconds = limits.MAX_TEMPLATE_CPU_SECONDS
        num_turns = len(turns) + sum(len(message.tool_calls) for message in chat.messages)
        try:
            with interruptible(seconds) if num_turns > _MAX_UNWATCHED_TURNS else contextlib.nullcontext():
                text = self._render(turns, variables | {"tools": tools or None}, has_images)
        except Interrupted:
            raise invalid(f"the chat template takes more than {seconds} s over these messages", "messages") from None
        except Exception as error:  # A template is a program, and may fail in any way on turns that it does not expect.
            raise invalid(f"the chat template refused these messages: {str(error)[:300]}", "messages") from None
        return self.format.amend(text)

    def render_as_given(self, turns: list[TemplateTurn], variables: dict[str, Any]) -> str:
        """For the few, fixed turns of an input to embed or score, which may have roles that no conversation has."""
        try:
            return self._render(self.escaper.escape(turns) if self.escaper else turns, variables, has_images=False)
        except Exception as error:
            raise invalid(f"the model's template refused this input: {str(error)[:300]}") from None

    def ignored_settings(self, chat: Chat, turn: Turn) -> list[str]:
        """The settings of thinking that the request has, and that this template gives no way to follow."""
        if chat.reasoning_effort and not (self.traits.efforts or self.traits.thinking_switches):
            return ["reasoning_effort"]
        return ["thinking"] if chat.thinking is False and turn.thinking is Thinking.OPEN and not turn.written else []

    def _render(self, turns: list[TemplateTurn], variables: dict[str, Any], has_images: bool) -> str:
        source = self._tool_source if variables.get("tools") else self._source
        special_tokens = self._special_tokens
        if has_images:  # The template's own markers become slots, so that one which a client spells is no image.
            marker = self._image_marker
            source = source.replace(marker, IMAGE_SLOT)
            special_tokens = {name: IMAGE_SLOT if text == marker else text for name, text in special_tokens.items()}
        if self._needs_parts:
            turns = [with_text_as_part(turn) for turn in turns]
        (text,), _ = self._render_jinja([turns], chat_template=source, **special_tokens | variables)
        return text

    def _try_render(self, turns: list[TemplateTurn], has_images: bool = False, **variables: Any) -> str | None:
        try:
            return self._render(turns, variables, has_images)
        except Exception:
            return None

    def _open_thought(self, message: Message) -> str:
        """If the turn ends inside its thinking, all of that from the opener on."""
        tags, text = self.format.thinking, message.content.lstrip()
        if message.tool_calls:
            return ""
        if message.reasoning_content and not message.content:
            return tags.opener + tags.after_opener + message.reasoning_content
        return text if text.startswith(tags.opener) and tags.closer not in text else ""
