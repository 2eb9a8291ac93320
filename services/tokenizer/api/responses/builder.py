"""A response that is being generated: deltas in, events and snapshots out."""

import time

import orjson

from kvrelay.services.tokenizer.api.http.event_stream import named_event
from kvrelay.services.tokenizer.api.http.fields import JsonObject
from kvrelay.services.tokenizer.api.http.json_io import error_body
from kvrelay.services.tokenizer.api.responses.bodies import ResponseBody
from kvrelay.services.tokenizer.api.responses.ids import new_response_id
from kvrelay.services.tokenizer.api.responses.items import Item, dump_item
from kvrelay.services.tokenizer.api.responses.logprobs import TextLogprobs
from kvrelay.services.tokenizer.api.responses.output import (
    CustomCallItem,
    Event,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from kvrelay.services.tokenizer.api.responses.snapshot import Snapshot, Status
from kvrelay.services.tokenizer.api.responses.tools import Toolbox
from kvrelay.services.tokenizer.job import SCORE_SIZE, Delta, Finish, ToolCall
from kvrelay.services.tokenizer.requests.model import ServedModel
from kvrelay.services.tokenizer.requests.run import Run
from kvrelay.services.tokenizer.steps import run_step
from kvrelay.shared.errors import Code, RequestError

BYTES_PER_SIZE = 64  # Writing or copying this many bytes of JSON is a step of size 1.

_ERROR_CODES = {Code.INVALID_ARGUMENT: "invalid_prompt", Code.RESOURCE_EXHAUSTED: "rate_limit_exceeded"}


class ResponseBuilder:
    """Owns one response's output, and numbers its events. One thread at a time may use it.

    Its last event is made from its last snapshot, by whoever sends that, with `num_events` as its number.
    """

    def __init__(
        self, run: Run, model: ServedModel, body: ResponseBody, toolbox: Toolbox, conversation: list[Item] | None
    ) -> None:
        """The run must have started. `conversation` is the input to store, or None if the response is not stored."""
        self.id = new_response_id()
        self.run = run
        self.status = Status.QUEUED if body.background else Status.IN_PROGRESS
        self.is_stored = conversation is not None
        self.is_streamed = body.stream
        self.num_events = 0
        self.input = [dump_item(item) for item in conversation or ()]
        self._settings = orjson.dumps(body.settings(model.name))
        self._fields: JsonObject = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "previous_response_id": body.previous_response_id or None,
            "metadata": orjson.Fragment(orjson.dumps(body.metadata)),
            "incomplete_details": None,
            "usage": None,
        }
        self._toolbox = toolbox
        self._packs_thinking = "reasoning.encrypted_content" in body.include
        self._logprobs = TextLogprobs(run.choices[0], model.vocabulary) if body.wants_logprobs else None
        self._items: list[OutputItem] = []
        self._last_call: FunctionCallItem | None = None
        self._unsent: list[bytes] = []
        self._announce("created")
        self._announce()

    @property
    def size(self) -> int:
        """The size of a step that writes the whole response."""
        num_tokens = self.run.usage.completion_tokens
        return len(self._settings) // BYTES_PER_SIZE + num_tokens * (SCORE_SIZE if self._logprobs else 1)

    async def read(self) -> None:
        """Waits for the run's next delta, and adds it."""
        _, delta = await self.run.next()
        await run_step(self.size if self._may_close_item(delta) else delta.size, lambda: self._add(delta))

    def take_events(self) -> list[bytes]:
        """The events since the last call, ready to send. There are none unless the response is streamed."""
        events, self._unsent = self._unsent, []
        return events

    def add_idle_event(self) -> None:
        """An event that changes nothing. The API has no ping, and Codex counts a comment as silence."""
        if self._items:
            self._emit([self._items[-1].empty_delta()])
        else:
            self._announce()

    def fail(self, error: RequestError) -> None:
        self.status = Status.CANCELLED if error.code is Code.CANCELLED else Status.FAILED
        if self.status is Status.FAILED:
            code = _ERROR_CODES.get(error.code, "server_error")
            self._fields["error"] = {"code": code, "message": error_body(error)["error"]["message"]}
        if self._items and self._items[-1].status is Status.IN_PROGRESS:
            self._items[-1].status = Status.INCOMPLETE

    def discard_output(self) -> None:
        self._items = []

    def snapshot(self) -> Snapshot:
        """A response shows its output once it has ended."""
        output = [] if self.status.is_running else [item.to_json() for item in self._items]
        return Snapshot(self.status, self._settings, orjson.dumps(self._fields | {"output": output}), self.is_stored)

    def output(self) -> list[bytes]:
        """The items for a later turn."""
        return [] if self.status.is_running else [dump_item(item.tidy()) for item in self._items]

    def _add(self, delta: Delta) -> None:
        if self.status is Status.QUEUED:
            self.status = Status.IN_PROGRESS
            self._announce()
        parts = list(delta.tool_calls or ())
        while parts and not parts[0].id:  # The call that is open ends before any text that the delta has.
            self._add_to_call(parts.pop(0))
        if delta.reasoning:
            if not self._is_open(ReasoningItem):
                self._open(ReasoningItem(self.id, len(self._items), packs_thinking=self._packs_thinking))
            self._emit(self._items[-1].add(delta.reasoning))
        logprobs = self._logprobs.take(delta) if self._logprobs else []
        if delta.text:
            self._emit(self._message().add_scored(delta.text, logprobs))
        for part in parts:
            self._add_to_call(part)
        if delta.finish:
            self._finish(delta.finish)

    def _message(self) -> MessageItem:
        """The open message, which may be a new one."""
        message = self._items[-1] if self._items else None
        if not isinstance(message, MessageItem):
            message = MessageItem(self.id, len(self._items))
            self._open(message)
        return message

    def _add_to_call(self, part: ToolCall) -> None:
        if part.id or self._last_call is None:
            kind = CustomCallItem if part.is_custom else FunctionCallItem
            self._last_call = kind(self.id, len(self._items), part, self._toolbox.name_fields(part.name))
            self._open(self._last_call)
        self._emit(self._last_call.add(part.arguments))

    def _finish(self, finish: Finish) -> None:
        status = Status.INCOMPLETE if finish is Finish.LENGTH else Status.COMPLETED
        if status is Status.COMPLETED and all(isinstance(item, ReasoningItem) for item in self._items):
            self._message()  # Clients take a response without a message or a call for a fault.
        if self._items:
            self._emit(self._items[-1].close(status))
        if status is Status.COMPLETED:
            self._fields["completed_at"] = int(time.time())
        else:
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        self._fields["system_fingerprint"] = self.run.choices[0].generation.fingerprint
        usage = self.run.usage
        self._fields["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.sources.cached,
                "cache_write_tokens": 0,  # OpenAI counts these because it charges for them.
                "sources": usage.sources,
                "miss_reason": usage.miss_reason,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self.status = status

    def _is_open(self, kind: type[OutputItem]) -> bool:
        return bool(self._items) and isinstance(self._items[-1], kind)

    def _may_close_item(self, delta: Delta) -> bool:
        """The events that close an item repeat all its text."""
        opens_call = any(part.id for part in delta.tool_calls or ())
        opens_message = delta.text and not self._is_open(MessageItem)
        return bool(delta.is_first or delta.finish or opens_call or opens_message)

    def _open(self, item: OutputItem) -> None:
        if self._items:
            self._emit(self._items[-1].close(Status.COMPLETED))
        self._items.append(item)
        self._emit(item.open())

    def _emit(self, events: list[Event]) -> None:
        if not self.is_streamed:
            return
        for event in events:
            self._unsent.append(named_event(event | {"sequence_number": self.num_events}))
            self.num_events += 1

    def _announce(self, name: str = "") -> None:
        """Emits an event that holds the whole response. By default it is named after the status."""
        if self.is_streamed:
            self._unsent.append(self.snapshot().to_event(self.num_events, name))
            self.num_events += 1
