"""What a chat template can do, learned at start-up by rendering a few small conversations."""

import dataclasses
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.text.content_parts import IMAGE_SLOT
from kvrelay.services.tokenizer.text.formats.base import OutputFormat, TemplateTurn
from kvrelay.services.tokenizer.text.formats.mistral import MISTRAL_THINKING
from kvrelay.services.tokenizer.text.formats.registry import choose_format

TryRender = Callable[..., str | None]
"""It takes turns, and then the template's variables by keyword. It returns None if the template refuses them."""

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
NO_EFFORT = "none"
EMPTY_THINKING = "\n"

_PROBE = "probe1234"  # This is a valid name, and an id that Mistral's templates take.
_SYSTEM = {"role": "system", "content": "Be a probe."}
_USER = {"role": "user", "content": "Hi"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}
_RESULT = {"role": "tool", "content": "Done", "tool_call_id": _PROBE}


def _function_of(schema: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": schema | {"description": "A value."}}}
    return {"name": "f", "description": "A tool.", "parameters": parameters}


_TOOLS = [{"type": "function", "function": _function_of({"type": "string"})}]


@dataclass(frozen=True)
class TemplateTraits:
    """What one chat template does with a conversation. In the comments below, "it" is the template."""

    format: OutputFormat
    lists_tools: bool
    writes_calls: bool
    takes_arguments_as_text: bool  # It fails on a call whose arguments are an object.
    needs_whole_tools: bool  # It fails on a tool that lacks a description or parameters.
    fails_on_null_type: bool  # It fails on a list of types that has "null".
    fails_on_choice_default: bool  # It fails on a default that is no string, beside `enum` or `oneOf`.
    takes_system: bool
    drops_system_after_result: bool  # It writes the system message only if the last turn is the user's.
    takes_later_system: bool  # It writes a system message in the middle of a conversation, and in its place.
    takes_developer: bool
    alternates: bool  # It refuses two turns of one role in a row.
    takes_user_after_result: bool
    mentions_thinking: bool
    reads_reasoning: bool  # It has a place for past thinking, whether or not it writes tags that we know.
    needs_empty_thinking: bool  # See `_needs_empty_thinking`.
    lost_opening: str  # See `_lost_opening`.
    thinking_switches: tuple[str, ...]  # These variables turn thinking on and off.
    efforts: tuple[str, ...]  # It takes these values of `reasoning_effort`, in rising order.
    # `with_image_traits` sets these two.
    writes_images: bool = False
    writes_result_images: bool = False


def needs_parts(render: TryRender) -> bool:
    """Whether the template writes a turn's text only if that comes as a list of parts."""
    as_text, as_parts = (render([_USER | {"content": each}]) for each in (_PROBE, [{"type": "text", "text": _PROBE}]))
    return _PROBE not in (as_text or "") and _PROBE in (as_parts or "")


def with_image_traits(traits: TemplateTraits, render: TryRender) -> TemplateTraits:
    """`render` writes IMAGE_SLOT where the template writes the model's marker of an image."""
    text = "Look at this."
    content = {"content": [{"type": "text", "text": text}, {"type": "image"}]}
    call = _call_turn("{}" if traits.takes_arguments_as_text else {"x": _PROBE})

    def shows_both(written: str | None) -> bool:
        return written is not None and text in written and written.count(IMAGE_SLOT) == 1

    return dataclasses.replace(
        traits,
        writes_images=shows_both(render([_USER | content])),
        writes_result_images=shows_both(render([_USER, call, _RESULT | content], tools=_TOOLS)),
    )


def read_traits(render: TryRender, source: str, tool_source: str, tool_format: str) -> TemplateTraits:
    """`tool_source` is the template for requests with tools, which may be `source`. `tool_format` is --tool-format."""
    if render([_USER]) is None:  # A template that is meant only for tools may fail without any.
        render = functools.partial(render, tools=_TOOLS)

    def with_call(arguments: Any, *after: TemplateTurn) -> str | None:
        return render([_USER, _call_turn(arguments), _RESULT, *after], tools=_TOOLS)

    def fails_on(function: dict[str, Any]) -> bool:
        tools = [{"type": "function", "function": function}]
        return render([_USER], tools=tools) is None and render([_USER], tools=_TOOLS) is not None

    def is_switch(name: str) -> bool:
        on, off = (render([_USER], add_generation_prompt=True, **{name: value}) for value in (True, False))
        return on != off

    def writes_in_place(role: str) -> bool:
        text = render([_USER, _ASSISTANT, {"role": role, "content": _PROBE}, _USER]) or ""
        return _PROBE in text.partition(_ASSISTANT["content"])[2]

    arguments: Any = {"x": _PROBE}
    takes_text = with_call(arguments) is None and with_call("{}") is not None
    arguments = "{}" if takes_text else arguments
    sample = with_call(arguments)
    lists_tools = _reads(tool_source, "tools")
    form = choose_format(tool_format, tool_source if sample is None else sample)
    if MISTRAL_THINKING.closer in source:  # Its first reasoning models have templates that write no calls.
        form = dataclasses.replace(form, thinking=MISTRAL_THINKING)
    writes_calls = lists_tools  # If the template has refused the probe's call, only its source can tell.
    if sample is not None:
        writes_calls = _PROBE in sample and (lists_tools or form.signature in sample)
    after_result = render([_SYSTEM, _USER, _call_turn(arguments), _RESULT], tools=_TOOLS)
    return TemplateTraits(
        format=form,
        lists_tools=lists_tools,
        writes_calls=writes_calls,
        takes_arguments_as_text=takes_text,
        needs_whole_tools=fails_on({"name": "f"}),
        fails_on_null_type=fails_on(_function_of({"type": ["string", "null"]})),
        fails_on_choice_default=fails_on(_function_of({"type": "integer", "enum": [1], "default": 1})),
        takes_system=_SYSTEM["content"] in (render([_SYSTEM, _USER]) or ""),
        drops_system_after_result=after_result is not None and _SYSTEM["content"] not in after_result,
        takes_later_system=writes_in_place("system"),
        takes_developer="developer" in source and writes_in_place("developer"),
        alternates=render([_USER]) is not None and render([_USER, _USER]) is None,
        takes_user_after_result=sample is None or with_call(arguments, _USER) is not None,
        mentions_thinking=form.thinking.opener in source or form.thinking.closer in source,
        reads_reasoning=bool(re.search(r"""[.'"]reasoning(_content)?\b""", source)),
        needs_empty_thinking=_needs_empty_thinking(render, _call_turn(arguments)),
        lost_opening=_lost_opening(render, form, _call_turn(arguments)),
        thinking_switches=tuple(name for name in ("enable_thinking", "thinking") if is_switch(name)),
        efforts=_efforts(render, source, form),
    )


def _call_turn(arguments: Any) -> TemplateTurn:
    call = {"id": _PROBE, "type": "function", "function": {"name": _PROBE, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _needs_empty_thinking(render: TryRender, call: TemplateTurn) -> bool:
    """Whether a past turn keeps the empty tags that switched its thinking off only if it is given EMPTY_THINKING."""
    variables = {"tools": _TOOLS, "enable_thinking": False}
    prompt = render([_USER], add_generation_prompt=True, **variables) or ""

    def begins_with_prompt(turn: TemplateTurn) -> bool:
        return (render([_USER, turn, _RESULT], **variables) or "").startswith(prompt)

    return begins_with_prompt(call | {"reasoning_content": EMPTY_THINKING}) and not begins_with_prompt(call)


def _lost_opening(render: TryRender, form: OutputFormat, call: TemplateTurn) -> str:
    """The empty thinking that opens a turn unless thinking is on, if a past turn keeps it only as part of its text."""
    opening = form.thinking.opener + form.thinking.after_opener + form.thinking.closer
    prompt = render([_USER], add_generation_prompt=True, tools=_TOOLS) or ""

    def begins_with_prompt(turn: TemplateTurn) -> bool:
        return form.amend(render(form.adapt([_USER, turn, _RESULT]), tools=_TOOLS) or "").startswith(prompt)

    is_kept_only_as_text = begins_with_prompt(call | {"content": opening}) and not begins_with_prompt(call)
    return opening if prompt.endswith(opening) and is_kept_only_as_text else ""


def _reads(source: str, variable: str) -> bool:
    """Whether one of the template's expressions or statements names the variable."""
    return bool(re.search(rf"\{{[{{%][^}}]*\b{variable}\b", source))


def _efforts(render: TryRender, source: str, form: OutputFormat) -> tuple[str, ...]:
    """A template that names several efforts is taken to know no others, even if it does not refuse them."""
    if not _reads(source, "reasoning_effort"):
        return ()
    named = [effort for effort in (NO_EFFORT, *EFFORTS) if re.search(f"""['"]{effort}['"]""", source)]
    known = form.efforts or (named if len(named) > 1 else EFFORTS)
    return tuple(effort for effort in known if render([_USER], reasoning_effort=effort, enable_thinking=True))
