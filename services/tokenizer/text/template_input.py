"""A conversation as one template needs it: its turns, its tools and its variables.

Each change depends only on the turn that it is made to and on that turn's neighbours. So a conversation's text stays
the start of the next request's, and hits the cache.
"""

import itertools
from typing import Any

import orjson

from kvrelay.services.tokenizer.bounded_json import is_too_deep
from kvrelay.services.tokenizer.job import Chat, ConstraintKind, Message, Tool, ToolCall
from kvrelay.services.tokenizer.text.chat_checks import SYSTEM_ROLES
from kvrelay.services.tokenizer.text.content_parts import marked_text, with_images_after_results
from kvrelay.services.tokenizer.text.escaping import Escaper
from kvrelay.services.tokenizer.text.formats.base import TemplateTurn
from kvrelay.services.tokenizer.text.formats.json_text import dumps
from kvrelay.services.tokenizer.text.formats.schemas import INPUT, list_of, parameters_of
from kvrelay.services.tokenizer.text.template_traits import EFFORTS, EMPTY_THINKING, NO_EFFORT, TemplateTraits

_FILLER = "Done."  # The assistant says this where a template allows no user's turn after a tool's result.


def turns_and_tools(
    chat: Chat, traits: TemplateTraits, escaper: Escaper | None
) -> tuple[list[TemplateTurn], list[dict[str, Any]]]:
    """What the template cannot write itself is spelled out in ordinary turns."""
    tools = [_template_tool(tool, traits) for tool in chat.offered_tools]
    turns = [_turn(message, traits) for message in chat.messages]
    if escaper:  # A turn that the model is to continue may need markers, as to open a call.
        num_escaped = len(turns) - 1 if chat.continue_final_message and turns[-1]["role"] == "assistant" else len(turns)
        turns, tools = escaper.escape(turns[:num_escaped]) + turns[num_escaped:], escaper.escape(tools)
    if traits.needs_empty_thinking and _wants_thinking(chat) is False:
        turns = [_with_empty_thinking(turn, traits) for turn in turns]
    if not traits.takes_later_system:
        turns = _with_one_system_turn(turns)
    if traits.lost_opening and not _wants_thinking(chat):
        turns = _with_lost_opening(turns, traits.lost_opening)
    if not traits.writes_calls:
        turns = _with_calls_as_text(turns, traits)
    if not traits.writes_result_images and any(message.parts for message in chat.messages):
        turns = with_images_after_results(turns)
    if tools and not traits.lists_tools:
        turns, tools = _with_tools_as_text(turns, tools, traits), []
    if not traits.takes_system and turns[0]["role"] == "system" and len(turns) > 1:
        turns = _merged([turns[0] | {"role": "user"}, turns[1]]) + turns[2:]
    if traits.drops_system_after_result and turns[0]["role"] == "system" and turns[-1]["role"] == "tool":
        turns = _with_system_in_last_question(turns)
    if not traits.takes_user_after_result:
        turns = _with_fillers(turns)
    if traits.alternates:
        turns = _merged([turn for turn in turns if not _is_empty_reply(turn) or turn is turns[-1]])
    if traits.writes_calls:
        turns = traits.format.adapt(turns)
    return turns, tools


def thinking_variables(chat: Chat, traits: TemplateTraits) -> dict[str, Any]:
    """The request's own `chat_template_kwargs` override these, and a switch among them sets its other spellings."""
    thinks = _wants_thinking(chat)
    if thinks is None:
        return {}
    variables: dict[str, Any] = dict.fromkeys(("enable_thinking", *traits.thinking_switches), thinks)
    efforts = [effort for effort in traits.efforts if effort != NO_EFFORT]
    if not efforts:
        return variables
    if thinks and (chat.reasoning_effort or NO_EFFORT in traits.efforts):
        # The nearest effort that the template knows is taken, or the higher of two that are as near.
        wanted = EFFORTS.index(chat.reasoning_effort or "medium")
        variables["reasoning_effort"] = min(reversed(efforts), key=lambda each: abs(EFFORTS.index(each) - wanted))
    elif not thinks and (NO_EFFORT in traits.efforts or not traits.thinking_switches):
        variables["reasoning_effort"] = traits.efforts[0]
    return variables


def _wants_thinking(chat: Chat) -> bool | None:
    given = (chat.template_kwargs.get(name) for name in ("enable_thinking", "thinking"))
    return next((value for value in given if isinstance(value, bool)), chat.thinking)


def _template_tool(tool: Tool, traits: TemplateTraits) -> dict[str, Any]:
    description, parameters = tool.description, parameters_of(tool)
    if constraint := tool.input_constraint:
        kind = "regular expression" if constraint.kind is ConstraintKind.REGEX else "Lark grammar"
        description = f"{description or ''}\n\n`{INPUT}` must match this {kind}:\n{constraint.value}".lstrip()
    if traits.needs_whole_tools:
        description, parameters = description or "", {"type": "object", "properties": {}} | (parameters or {})
    if traits.fails_on_null_type or traits.fails_on_choice_default:
        parameters = _respelled(parameters, traits)
    fields = {"name": tool.name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}


def _respelled(schema: Any, traits: TemplateTraits) -> Any:
    """Some templates write schemas in a notation of their own, and fail on valid ones. Grammars use the original."""
    if isinstance(schema, list):
        return [_respelled(each, traits) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {keyword: _respelled(value, traits) for keyword, value in schema.items()}
    if traits.fails_on_null_type and "null" in list_of(schema, "type"):
        schema["anyOf"] = [{"type": name} for name in schema.pop("type")]
    is_choice = list_of(schema, "enum") or list_of(schema, "oneOf")
    if traits.fails_on_choice_default and is_choice and not isinstance(schema.get("default", ""), str):
        schema["default"] = dumps(schema["default"])
    return schema


def _turn(message: Message, traits: TemplateTraits) -> TemplateTurn:
    role = "system" if message.role == "developer" and not traits.takes_developer else message.role
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call, traits)}}
        for call in message.tool_calls
    ]
    extras = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    if traits.mentions_thinking or traits.reads_reasoning:
        extras |= dict.fromkeys(("reasoning_content", "reasoning"), message.reasoning_content)
    return {"role": role, "content": marked_text(message)} | {name: value for name, value in extras.items() if value}


def _arguments(call: ToolCall, traits: TemplateTraits) -> Any:
    """Templates expect an object. Arguments that were cut short, or nest too deeply, go back as the text they are."""
    value: Any = {INPUT: call.arguments}
    if not call.is_custom:
        try:
            value = orjson.loads(call.arguments or "{}")
        except orjson.JSONDecodeError:
            value = call.arguments
        if is_too_deep(value):
            value = call.arguments
    if traits.takes_arguments_as_text and traits.writes_calls:
        return value if isinstance(value, str) else dumps(value)
    return value if isinstance(value, dict) or traits.format.writes_json else {"arguments": call.arguments}


def _with_empty_thinking(turn: TemplateTurn, traits: TemplateTraits) -> TemplateTurn:
    """A turn's text may hold its thinking, and then the template finds it there."""
    if turn["role"] != "assistant" or traits.format.thinking.closer in turn["content"]:
        return turn
    return {"reasoning_content": EMPTY_THINKING} | turn


def _with_lost_opening(turns: list[TemplateTurn], opening: str) -> list[TemplateTurn]:
    """The reply to the last question begins as its prompt did. Earlier replies lose that, as they lose thinking."""
    for place in reversed(range(len(turns))):
        if turns[place]["role"] == "user":
            reply = turns[place + 1] if place + 1 < len(turns) else {}
            if reply.get("tool_calls") and not reply.get("reasoning_content"):
                return [*turns[: place + 1], reply | {"content": opening + reply["content"]}, *turns[place + 2 :]]
            break
    return turns


def _with_one_system_turn(turns: list[TemplateTurn]) -> list[TemplateTurn]:
    """The first system messages become one. A later one becomes the user's, after any results that it interrupts."""
    leading = list(itertools.takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, turns))
    placed = _merged([turn | {"role": "system"} for turn in leading])
    waiting: list[TemplateTurn] = []
    for turn in turns[len(leading) :]:
        if turn["role"] in SYSTEM_ROLES:
            waiting.append({"role": "user", "content": turn["content"]})
        elif turn["role"] == "tool" or not waiting:
            placed.append(turn)
        else:
            placed += _merged([*waiting, turn])
            waiting = []
    return placed + _merged(waiting)


def _with_calls_as_text(turns: list[TemplateTurn], traits: TemplateTraits) -> list[TemplateTurn]:
    """For a template that writes no calls. A call joins its turn's text, and results become a user's turn."""
    rewritten: list[TemplateTurn] = []
    for is_result, run in itertools.groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
            continue
        for turn in run:
            if calls := turn.pop("tool_calls", None):
                functions = [call["function"] for call in calls]
                written = traits.format.write([(each["name"], each["arguments"]) for each in functions])
                gap = "" if traits.format.keeps_space else "\n"
                turn["content"] = f"{turn['content']}{gap}{written}".lstrip()
            rewritten.append(turn)
    return rewritten


def _with_tools_as_text(
    turns: list[TemplateTurn], tools: list[dict[str, Any]], traits: TemplateTraits
) -> list[TemplateTurn]:
    """For a template that lists no tools. The system message lists them, and shows how to call one."""
    listing = "\n".join(dumps(tool["function"]) for tool in tools)
    example = traits.format.write([("function_name", {"argument_name": "value"})])
    guide = f"These functions are available:\n{listing}\n\nTo call one, answer in this form:\n{example}"
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{guide}"}, *turns[1:]]
    return [{"role": "system", "content": guide}, *turns]


def _with_system_in_last_question(turns: list[TemplateTurn]) -> list[TemplateTurn]:
    """The system message stays where such a template wrote it when that question was the last turn."""
    system, *rest = turns
    for place in reversed(range(len(rest))):
        if rest[place]["role"] == "user":
            return rest[:place] + _merged([system | {"role": "user"}, rest[place]]) + rest[place + 1 :]
    return turns


def _with_fillers(turns: list[TemplateTurn]) -> list[TemplateTurn]:
    filled = turns[:1]
    for before, turn in itertools.pairwise(turns):
        if before["role"] == "tool" and turn["role"] == "user":
            filled.append({"role": "assistant", "content": _FILLER})
        filled.append(turn)
    return filled


def _is_empty_reply(turn: TemplateTurn) -> bool:
    return turn["role"] == "assistant" and not (turn["content"] or turn.get("tool_calls"))


def _merged(turns: list[TemplateTurn]) -> list[TemplateTurn]:
    """Turns of one role in a row become one, with a blank line between their texts. Results stay apart."""
    merged: list[TemplateTurn] = []
    for role, group in itertools.groupby(turns, key=lambda turn: turn["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1:
            merged += run
            continue
        one = {key: value for turn in reversed(run) for key, value in turn.items()}  # The earliest value counts.
        one["content"] = "\n\n".join(turn["content"] for turn in run if turn["content"])
        if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
            one["tool_calls"] = calls
        merged.append(one)
    return merged
