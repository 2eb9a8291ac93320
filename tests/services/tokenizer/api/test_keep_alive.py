"""Streams of Messages and Responses whose workers keep them waiting."""

import asyncio
import contextlib
import json

import anthropic
import pytest

from kvrelay.services.tokenizer.api.http import keep_alive
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import FinishReason, Output, TokenSources
from tests.support.agents import written_call
from tests.support.fake_workers import until
from tests.support.responses import WEATHER, checked_events, door_to, output_from_events, response_store, text_of

MESSAGE = {"model": "tiny", "max_tokens": 500, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
async def door(monkeypatch):
    """Its workers say nothing until the test speaks for them."""
    monkeypatch.setattr(keep_alive, "SILENCE_SECONDS", 0.05)
    async with response_store() as store, door_to(store) as door:
        door.fleet.hang = True
        yield door


def generation(door):
    (run,) = door.pipeline._runs.values()
    return run.choices[0].generation


def speak(door, text, **fields):
    (token_ids,) = door.pipeline.model.vocabulary.encode([text], add_special_tokens=False)
    generation(door).add(Output(token_ids, **fields))


async def read_through(reply, marker):
    """The stream up to the end of the next event that has the marker."""
    async with asyncio.timeout(30):
        return await reply.content.readuntil(marker) + await reply.content.readuntil(b"\n\n")


async def test_a_message_is_pinged_before_its_first_token_and_after_and_keeps_its_usage(door):
    url = str(door.sdk.base_url).removesuffix("v1/")
    async with anthropic.AsyncAnthropic(base_url=url, api_key="key", timeout=30) as client:
        async with client.messages.stream(**MESSAGE) as stream:  # This waits for the status.
            speak(door, "Hello", sources=TokenSources(memory=3), finish_reason=FinishReason.LENGTH)
            events = [event async for event in stream]
        assert (events[0].message.usage.cache_read_input_tokens, events[-1].message.content[0].text) == (3, "Hello")

    async with door.http.post("/v1/messages", json=MESSAGE | {"stream": True}) as reply:
        speak(door, "Hello")
        await read_through(reply, b"text_delta")
        assert await read_through(reply, b"ping") == b'event: ping\ndata: {"type":"ping"}\n\n'


async def test_a_response_gets_valid_events_that_change_nothing_in_every_kind_of_item(door):
    call = written_call("weather", city="Oslo")
    opening, rest = call.split("Oslo")
    async with door.http.post("/v1/responses", json={"input": "Hi", "tools": [WEATHER], "stream": True}) as reply:
        data = b"".join([await read_through(reply, b"event: response.in_progress") for _ in range(3)])
        for text, name in {"<think>Hm": "reasoning_text", "</think>So": "output_text", opening: "arguments"}.items():
            speak(door, text)
            data += await read_through(reply, f"{name}.delta".encode()) + await read_through(reply, b'"delta":""')
        speak(door, f"Oslo{rest}", finish_reason=FinishReason.LENGTH)
        events = checked_events(data + await reply.read())
    assert output_from_events(events) == events[-1]["response"]["output"]
    thinking, text, arguments = map(text_of, events[-1]["response"]["output"])
    assert (thinking, text, json.loads(arguments)) == ("Hm", "So", {"city": "Oslo"})


async def test_tokens_that_make_no_event_count_as_silence(door):
    async def pad_forever():
        while True:
            speak(door, "<|im_start|>")
            await asyncio.sleep(0)

    async with door.http.post("/v1/messages", json=MESSAGE | {"stream": True}) as reply:
        padding = asyncio.create_task(pad_forever())
        await read_through(reply, b"message_start")
        assert (await read_through(reply, b"ping")).startswith(b"event: ping")
        padding.cancel()


@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [("/v1/messages", MESSAGE, b'"overloaded_error"'), ("/v1/responses", {"input": "Hi"}, b"event: response.failed")],
)
async def test_a_failure_after_a_ping_is_an_event_and_a_client_that_leaves_stops_its_request(door, path, body, ending):
    async with door.http.post(path, json=body | {"stream": True}) as reply:
        generation(door).fail(RequestError(Code.UNAVAILABLE, "no worker"))
        assert ending in await reply.read()
    with contextlib.closing(await door.http.post(path, json=body | {"stream": True})):
        assert door.fleet.running
    await until(lambda: not door.fleet.running)


async def test_a_follower_gets_comments(door):
    async with door.http.post("/v1/responses", json={"input": "Hi", "stream": True, "background": True}) as reply:
        data = await read_through(reply, b": ping")
        speak(door, "Hello", finish_reason=FinishReason.LENGTH)
        events = checked_events((data + await reply.read()).replace(b": ping\n\n", b""))
    assert text_of(events[-1]["response"]["output"][0]) == "Hello"
