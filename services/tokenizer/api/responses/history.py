"""A request's whole conversation: its own items, those of the responses before it, and those that it refers to."""

from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.api.responses.ids import input_id, locate_output
from kvrelay.services.tokenizer.api.responses.items import Item
from kvrelay.services.tokenizer.api.responses.stored import Handle, StoredResponses
from kvrelay.services.tokenizer.bounded_json import ValueBudget
from kvrelay.services.tokenizer.steps import Steps, run_steps
from kvrelay.shared.errors import Code, RequestError, invalid

_ITEM_SIZE = 16  # This is the size of a step that handles one item. See steps.py.
_BYTES_PER_SIZE = 16  # Counting and parsing this many bytes of an item is a step of size 1.
_ITEMS_AT_ONCE = 256
# An item has more values in its tidy form than it may have had in its request.
_MAX_VALUES = 4 * limits.MAX_JSON_VALUES


@dataclass(frozen=True)
class History:
    items: list[Item]
    size: int  # This is the size of a step that copies the items that came from the store.
    previous: Handle | None


class HistoryReader:
    """Reads one request's history from the store, up to about what the request could have carried itself."""

    def __init__(self, stored: StoredResponses, tenant: str) -> None:
        self._stored = stored
        self._tenant = tenant
        self._budget = ValueBudget(_MAX_VALUES)
        self._num_bytes = 0
        self._outputs: dict[str, Sequence[bytes]] = {}  # The keys are the ids of responses.

    async def read(self, previous_id: str, items: list[Item]) -> History:
        previous, earlier = await self._previous(previous_id) if previous_id else (None, [])
        limits.check_count(range(len(earlier) + len(items)), limits.MAX_CONTENT_BLOCKS, "input")
        for response_id in await run_steps(self._referred_responses(items)):
            found = await self._stored.find(self._tenant, response_id, "input", with_output=True)
            self._count_bytes(found.num_bytes)
            self._outputs[response_id] = found.output
        own = await run_steps(self._resolved(items))
        return History(earlier + own, self._num_bytes // _BYTES_PER_SIZE + len(earlier) * _ITEM_SIZE, previous)

    async def _previous(self, response_id: str) -> tuple[Handle, list[Item]]:
        param = "previous_response_id"
        self._stored.require(param)
        found = await self._stored.find(self._tenant, response_id, param, with_input=True, with_output=True)
        if found.snapshot.status.is_running:
            raise RequestError(Code.FAILED_PRECONDITION, f"{param} names a response that is still running", param)
        self._count_bytes(found.num_bytes)
        items = await run_steps(parse_items(found.input, self._budget))
        return found.handle, items + await run_steps(parse_items(found.output, self._budget))

    def _referred_responses(self, items: list[Item]) -> Steps[list[str]]:
        yield len(items) * _ITEM_SIZE
        item_ids = [item["id"] for item in items if item["type"] == "item_reference"]
        if item_ids:
            self._stored.require("item_reference")
        response_ids = dict.fromkeys(response_id for response_id, _ in filter(None, map(locate_output, item_ids)))
        limits.check_count(response_ids, limits.MAX_REFERRED_RESPONSES, "input", "responses")
        return list(response_ids)

    def _resolved(self, items: list[Item]) -> Steps[list[Item]]:
        """The items, with each reference replaced by what it names."""
        resolved = []
        for item in items:
            yield _ITEM_SIZE
            if item["type"] == "item_reference":
                item = yield from self._referred(item["id"])
            resolved.append(item)
        return resolved

    def _referred(self, item_id: str) -> Steps[Item]:
        if location := locate_output(item_id):
            response_id, place = location
            if place < len(output := self._outputs[response_id]):
                data = output[place]
                self._count_bytes(len(data))  # An item that is named again and again is a copy each time.
                (item,) = yield from parse_items([data], self._budget)
                if item["id"] == item_id:
                    return item
        raise RequestError(Code.NOT_FOUND, f"no stored response has the output item {item_id[:64]!r}", "input")

    def _count_bytes(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > (limit := limits.MAX_BODY_BYTES):
            raise invalid(f"input refers to more than the limit of {limit >> 20} MiB of stored items", "input")


def parse_items(stored: Sequence[bytes], budget: ValueBudget) -> Steps[list[Item]]:
    items: list[Item] = []
    for start in range(0, len(stored), _ITEMS_AT_ONCE):
        some = stored[start : start + _ITEMS_AT_ONCE]
        yield len(some) * _ITEM_SIZE + sum(map(len, some)) // _BYTES_PER_SIZE
        budget.spend(data := b"[" + b",".join(some) + b"]", "input")
        items += orjson.loads(data)
    return items


def listed_items(response_id: str, stored: Sequence[bytes]) -> Steps[list[Item]]:
    """A response's input items, each with an id of its own, by which a client can ask for the next page."""
    items = yield from parse_items(stored, ValueBudget(_MAX_VALUES))
    yield len(items) * _ITEM_SIZE
    seen = set()
    for place, item in enumerate(items):
        if "id" not in item or item["id"] in seen:
            item["id"] = input_id(response_id, item["type"], place)
        seen.add(item["id"])
    return items
