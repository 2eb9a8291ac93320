"""Deltas as one of Anthropic's messages, whole or as its events."""

import contextlib
import itertools
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import orjson
import pydantic_core

from kvrelay.services.tokenizer.api.http.fields import JsonObject
from kvrelay.services.tokenizer.job import Delta, Finish, ToolCall
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.requests.run import Run

# Clients drop thinking that has no signature, and the next turn would then miss the cache. It is never checked.
_SIGNATURE = "a3ZyZWxheQ=="


class _Block(StrEnum):
    THINKING = "thinking"
    TEXT = "text"
    TOOL_USE = "tool_use"


def whole_message(run: Run, model: str, choice: Choice, answer: Delta) -> JsonObject:
    content: list[JsonObject] = []
    if answer.reasoning:
        content.append({"type": _Block.THINKING, "thinking": answer.reasoning, "signature": _SIGNATURE})
    if answer.text:
        content.append({"type": _Block.TEXT, "text": answer.text})
    for call in answer.tool_calls or ():
        content.append({"type": _Block.TOOL_USE, "id": call.id, "name": call.name, "input": _input(call.arguments)})
    return _message(run, model, content) | _ending(choice, answer)


class MessageEvents:
    """Turns one request's deltas into events. It knows which block is open, since only one may be."""

    def __init__(self, run: Run, model: str) -> None:
        self._run = run
        self._model = model
        self._open: _Block | None = None
        self._index = -1  # This is the index of the last block that was started.

    def of(self, choice: Choice, delta: Delta) -> Iterator[JsonObject]:
        if delta.is_first:
            yield {"type": "message_start", "message": _message(self._run, self._model, [])}
        # A delta may end one call, go on with text, and begin another.
        parts = delta.tool_calls or []
        continued = list(itertools.takewhile(lambda part: not part.id, parts))
        yield from self._calls(continued)
        if delta.reasoning:
            if self._open is not _Block.THINKING:
                yield from self._start(_Block.THINKING, thinking="", signature="")
            yield self._delta("thinking_delta", thinking=delta.reasoning)
        if delta.text:
            if self._open is not _Block.TEXT:
                yield from self._start(_Block.TEXT, text="")
            yield self._delta("text_delta", text=delta.text)
        yield from self._calls(parts[len(continued) :])
        if delta.finish:
            yield from self._stop()
            yield {"type": "message_delta", "delta": _ending(choice, delta), "usage": _usage(self._run)}
            yield {"type": "message_stop"}

    def _calls(self, parts: list[ToolCall]) -> Iterator[JsonObject]:
        for part in parts:
            if part.id:
                yield from self._start(_Block.TOOL_USE, id=part.id, name=part.name, input={})
            if part.arguments:
                yield self._delta("input_json_delta", partial_json=part.arguments)

    def _start(self, kind: _Block, **fields: Any) -> Iterator[JsonObject]:
        yield from self._stop()
        self._open = kind
        self._index += 1
        yield {"type": "content_block_start", "index": self._index, "content_block": {"type": kind, **fields}}

    def _delta(self, kind: str, **fields: str) -> JsonObject:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _stop(self) -> Iterator[JsonObject]:
        if self._open is _Block.THINKING:
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}


def _message(run: Run, model: str, content: list[JsonObject]) -> JsonObject:
    return {
        "id": f"msg_{run.caller.request_id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(run),
        "system_fingerprint": run.choices[0].generation.fingerprint,
    }


def _usage(run: Run) -> JsonObject:
    """The three counts of input tokens add up to the prompt. Writing to the cache costs nothing extra here."""
    usage = run.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.sources.cached,
        "cache_read_input_tokens": usage.sources.cached,
        "cache_creation_input_tokens": 0,
        "input_tokens_details": {"miss_reason": usage.miss_reason},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _ending(choice: Choice, last: Delta) -> JsonObject:
    if last.finish is Finish.TOOL_CALLS:
        reason = "tool_use"
    elif last.finish is Finish.LENGTH:
        was_clamped = choice.num_tokens < (choice.item.job.options.max_tokens or 0)
        reason = "model_context_window_exceeded" if was_clamped else "max_tokens"
    else:
        reason = "stop_sequence" if last.stop_string else "end_turn"
    return {"stop_reason": reason, "stop_sequence": last.stop_string if reason == "stop_sequence" else None}


def _input(arguments: str) -> orjson.Fragment | JsonObject:
    """An object, whatever the model wrote. Arguments that were cut short keep their whole values, as in a stream."""
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(arguments or "{}", allow_partial=True, allow_inf_nan=False)
        if isinstance(value, dict):
            return orjson.Fragment(pydantic_core.to_json(value, inf_nan_mode="null"))  # orjson has no long integers.
    return {"INVALID_JSON": arguments}  # The tool's own check of its input then tells the model what was wrong.
