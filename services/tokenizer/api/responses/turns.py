"""Items as the messages of a chat."""

import itertools
from collections.abc import Iterable

from kvrelay.services.tokenizer import job
from kvrelay.services.tokenizer.api.responses.items import CALL_TYPES, IMAGE_TYPE, RESULT_TYPES, Item
from kvrelay.services.tokenizer.api.responses.tools import full_name
from kvrelay.services.tokenizer.text.chat_checks import SYSTEM_ROLES


def to_messages(instructions: str, items: Iterable[Item], paths: Iterable[str]) -> list[job.Message]:
    """The instructions and the system messages that follow them become one, since many templates take no more.

    `paths` has each item's place in the request.
    """
    messages = [job.Message("system", instructions)] if instructions else []
    spoken = ((path, item) for path, item in zip(paths, items, strict=True) if _role(item))
    for role, run in itertools.groupby(spoken, key=lambda pair: _role(pair[1])):
        if role == "assistant":
            messages += map(_assistant_message, _split_turns(item for _, item in run))
            continue
        for path, item in run:
            parts = _parts(item, "output" if role == "tool" else "content", path)
            messages.append(job.Message.of_parts(role, parts, tool_call_id=item.get("call_id", "")))
    opening = list(itertools.takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
    if len(opening) > 1:
        messages[: len(opening)] = [job.Message(opening[0].role, "\n\n".join(each.content for each in opening))]
    return messages


def _role(item: Item) -> str:
    """The role of the item's message, or "" for an item that only configures the request."""
    if item["type"] == "message":
        return item["role"]
    if item["type"] in RESULT_TYPES:
        return "tool"
    return "assistant" if item["type"] in (*CALL_TYPES, "reasoning") else ""


def _split_turns(items: Iterable[Item]) -> list[list[Item]]:
    """The model's items in a row are one turn. A message right after another begins a new turn."""
    turns: list[list[Item]] = []
    for item in items:
        if not turns or item["type"] == turns[-1][-1]["type"] == "message":
            turns.append([])
        turns[-1].append(item)
    return turns


def _assistant_message(items: list[Item]) -> job.Message:
    """Nothing goes between the items, since they are pieces of one output, whose pages the next turn should hit."""
    texts, thoughts = [], []
    calls: list[job.ToolCall] = []
    for item in items:
        if item["type"] == "message":
            texts += _texts(item)
        elif item["type"] == "reasoning":
            thoughts += _texts(item)
        else:
            is_custom = item["type"] == "custom_tool_call"
            name = full_name(item.get("namespace", ""), item["name"])
            arguments = item["input" if is_custom else "arguments"]
            calls.append(job.ToolCall(len(calls), item["call_id"], name, arguments, is_custom))
    return job.Message("assistant", "".join(texts), calls, reasoning_content="".join(thoughts))


def _parts(item: Item, field: str, path: str) -> list[job.Part]:
    if isinstance(item[field], str):
        return [item[field]]
    return [
        job.Image(part["image_url"], f"{path}.{field}[{place}]") if part["type"] == IMAGE_TYPE else part["text"]
        for place, part in enumerate(item[field])
    ]


def _texts(item: Item) -> list[str]:
    return [part["text"] for part in item["content"]]
