"""Output items as they grow, and the events that tell of it."""

from abc import ABC, abstractmethod

import orjson

from kvrelay.services.tokenizer.api.http.fields import JsonObject
from kvrelay.services.tokenizer.api.responses.ids import output_id
from kvrelay.services.tokenizer.api.responses.items import Item, message_fields, pack_thinking, reasoning_fields
from kvrelay.services.tokenizer.api.responses.snapshot import Status
from kvrelay.services.tokenizer.job import ToolCall

Event = JsonObject
"""An event that has no sequence number yet. Nothing in it changes later."""


class OutputItem(ABC):
    """One item. It is opened, gets its text in pieces, and is closed. Each of these steps returns its events."""

    type: str
    text_event: str  # Events about its text are named after this.
    text_field = "text"

    def __init__(self, response_id: str, place: int) -> None:
        self.status = Status.IN_PROGRESS
        self._id = output_id(response_id, self.type, place)
        self._place = place
        self._pieces: list[str] = []

    def open(self) -> list[Event]:
        return [self._item_event("added")]

    def add(self, piece: str) -> list[Event]:
        self._pieces.append(piece)
        return [self._event(f"{self.text_event}.delta", delta=piece)] if piece else []

    def empty_delta(self) -> Event:
        return self._event(f"{self.text_event}.delta", delta="")

    def close(self, status: Status) -> list[Event]:
        self.status = status
        return [*self._closing_events(), self._item_event("done")]

    def to_json(self) -> Item:
        return self.tidy()

    def tidy(self) -> Item:
        """The item without what `include` has added, which a later turn has no use for."""
        return {"id": self._id, "type": self.type, **self._fields(), "status": self.status}

    @abstractmethod
    def _fields(self) -> JsonObject:
        """The fields that go with the item's type."""

    def _text(self) -> str:
        return "".join(self._pieces)

    def _closing_events(self) -> list[Event]:
        return [self._event(f"{self.text_event}.done", **{self.text_field: self._text()})]

    def _event(self, name: str, /, **fields: object) -> Event:
        return {"type": f"response.{name}", "item_id": self._id, "output_index": self._place, **fields}

    def _item_event(self, name: str) -> Event:
        return {"type": f"response.output_item.{name}", "output_index": self._place, "item": self.to_json()}


class _ItemWithPart(OutputItem):
    """Its text is in its one content part."""

    def open(self) -> list[Event]:
        added = self._item_event("added")
        (part,) = added["item"]["content"]
        added["item"]["content"] = []
        return [added, self._event("content_part.added", part=part)]

    def _closing_events(self) -> list[Event]:
        (part,) = self.to_json()["content"]
        return [*super()._closing_events(), self._event("content_part.done", part=part)]

    def _event(self, name: str, /, **fields: object) -> Event:
        return super()._event(name, content_index=0, **fields)


class ReasoningItem(_ItemWithPart):
    type, text_event = "reasoning", "reasoning_text"

    def __init__(self, response_id: str, place: int, *, packs_thinking: bool) -> None:
        """With `packs_thinking`, the item repeats its text as `encrypted_content`."""
        super().__init__(response_id, place)
        self._packs_thinking = packs_thinking

    def to_json(self) -> Item:
        if self._packs_thinking and self._pieces:
            return self.tidy() | {"encrypted_content": pack_thinking(self._text())}
        return self.tidy()

    def _fields(self) -> JsonObject:
        return reasoning_fields(self._text())


class MessageItem(_ItemWithPart):
    type, text_event = "message", "output_text"

    def __init__(self, response_id: str, place: int) -> None:
        super().__init__(response_id, place)
        self._logprobs: list[orjson.Fragment] = []

    def add_scored(self, piece: str, logprobs: list[orjson.Fragment]) -> list[Event]:
        self._logprobs += logprobs
        return [event | {"logprobs": logprobs} for event in self.add(piece)]

    def empty_delta(self) -> Event:
        return super().empty_delta() | {"logprobs": []}

    def to_json(self) -> Item:
        item = self.tidy()
        item["content"][0]["logprobs"] = self._logprobs.copy()
        return item

    def _fields(self) -> JsonObject:
        return message_fields("assistant", [self._text()])

    def _closing_events(self) -> list[Event]:
        text_done, part_done = super()._closing_events()
        return [text_done | {"logprobs": self._logprobs}, part_done]


class FunctionCallItem(OutputItem):
    type, text_event, text_field = "function_call", "function_call_arguments", "arguments"

    def __init__(self, response_id: str, place: int, call: ToolCall, name_fields: JsonObject) -> None:
        super().__init__(response_id, place)
        self._names = {"call_id": call.id, **name_fields}

    def _fields(self) -> JsonObject:
        return self._names | {self.text_field: self._text()}


class CustomCallItem(FunctionCallItem):
    type, text_event, text_field = "custom_tool_call", "custom_tool_call_input", "input"
