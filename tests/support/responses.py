"""Stores of responses in the test's own loop, and checks of the Responses API against the openai package's types."""

import contextlib
import json
from types import SimpleNamespace

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from kvrelay.services.cache_store.responses.servicer import ResponseServicer
from kvrelay.services.cache_store.servicer import MAX_REQUEST_BYTES
from kvrelay.services.cache_store.settings import StoreSettings
from kvrelay.shared.rpc.server import Server
from tests.support.agents import THINKING_TEMPLATE, WEATHER_SCHEMA
from tests.support.programs import free_port
from tests.support.scripted_door import scripted_door

WEATHER = {"type": "function", "name": "weather", "parameters": WEATHER_SCHEMA}

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@contextlib.asynccontextmanager
async def response_store(port=None, **flags):
    """A store that has no pages."""
    settings = StoreSettings(port=port or free_port(), http_port=free_port(), **flags)
    server = Server(settings, max_request_bytes=MAX_REQUEST_BYTES)
    ResponseServicer(server, settings)
    async with server.listening():
        yield SimpleNamespace(
            port=settings.port, address=f"127.0.0.1:{settings.port}", metric=server.registry.get_sample_value
        )


def door_to(*stores, **flags):
    return scripted_door(THINKING_TEMPLATE, store=tuple(store.address for store in stores), **flags)


def checked_response(content):
    """The package itself builds its objects without validating them."""
    Response.model_validate(content)
    return content


def checked_events(data, first=0):
    """A stream's events, each of which is valid, is named after its type, and has the next number."""
    events = []
    for block in data.decode().removesuffix("\n\n").split("\n\n"):
        name, content = block.split("\n")
        events.append(json.loads(content.removeprefix("data: ")))
        assert name == f"event: {_EVENT.validate_python(events[-1]).type}"
    assert [event["sequence_number"] for event in events] == list(range(first, first + len(events)))
    return events


def output_from_events(events):
    """The items that the deltas add up to, which every event that ends a text, a part or an item must agree with."""
    items, text = [], None
    for event in events:
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            assert (text, event["output_index"], event["item"]["status"]) == (None, len(items), "in_progress")
            item_id, text = event["item"]["id"], ""
        elif kind == "output_item.done":
            assert (event["item"]["id"], text_of(event["item"])) == (item_id, text)
            items.append(event["item"])
            text = None
        elif "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (item_id, len(items))
            if kind.endswith(".delta"):
                text += event["delta"]
            else:
                assert text_of(event.get("part", event)) == text
    assert text is None
    return items


def text_of(item):
    holder = item["content"][0] if "content" in item else item
    return next(holder[name] for name in ("text", "arguments", "input") if name in holder)


async def create(door, **fields):
    """The response, streamed or not, after all the checks above."""
    async with door.http.post("/v1/responses", json={"input": "Hi"} | fields) as reply:
        assert reply.status == 200, await reply.text()
        if not fields.get("stream"):
            return checked_response(await reply.json())
        events = checked_events(await reply.read())
    response = events[-1]["response"]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{response['status']}")
    if response["status"] != "failed":
        assert output_from_events(events) == response["output"]
    return response


async def refusal(door, **fields):
    """The status and the error."""
    async with door.http.post("/v1/responses", json={"input": "Hi"} | fields) as reply:
        return reply.status, (await reply.json())["error"]
