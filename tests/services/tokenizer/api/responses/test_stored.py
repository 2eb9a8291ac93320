"""Stored and background responses, through two front doors."""

import asyncio
import contextlib
import itertools
import threading
from types import SimpleNamespace
from unittest import mock

import openai
import pytest
from openai.types.responses import ResponseItemList

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.api.responses import background, history, store_calls
from kvrelay.shared.errors import Code, RequestError
from tests.support.agents import last_prompt, written_call
from tests.support.programs import free_port
from tests.support.responses import (
    WEATHER,
    checked_events,
    checked_response,
    create,
    door_to,
    output_from_events,
    refusal,
    response_store,
    text_of,
)


@pytest.fixture
async def site():
    async with response_store() as store, door_to(store) as one, door_to(store) as other:
        one.fleet.say("Hello")
        other.fleet.say("Again")
        yield SimpleNamespace(store=store, one=one, other=other)


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := await condition()):
            await asyncio.sleep(0.02)
    return value


async def retrieve(door, response):
    return checked_response(await (await door.http.get(f"/v1/responses/{response['id']}")).json())


async def polled(door, response, *, past=("queued", "in_progress")):
    async def moved_on():
        latest = await retrieve(door, response)
        return latest["status"] not in past and latest

    return await until(moved_on)


async def idle(door):
    async def is_idle():
        return not door.fleet.running

    await until(is_idle)


@pytest.mark.parametrize("stream", [False, True])
async def test_any_front_door_retrieves_continues_and_deletes(site, stream):
    written = f"<think>Hm.</think>{written_call('weather', city='Oslo')}"
    site.one.fleet.say(written)
    first = await create(site.one, instructions="Be brief.", tools=[WEATHER], metadata={"a": "é"}, stream=stream)
    assert first["store"] and await retrieve(site.other, first) == first

    result = {"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": "5°C"}
    second = await create(site.other, previous_response_id=first["id"], input=[result], tools=[WEATHER])
    expected = last_prompt(site.one).replace("<|im_start|>system\nBe brief.<|im_end|>\n", "") + written
    assert last_prompt(site.other).startswith(expected + "<|im_end|>\n<|im_start|>tool\n5°C")

    listed = await (await site.one.http.get(f"/v1/responses/{second['id']}/input_items?order=asc")).json()
    kinds = [item.type for item in ResponseItemList.model_validate(listed).data]
    assert kinds == ["message", "reasoning", "function_call", "function_call_output"]

    await site.other.sdk.responses.delete(first["id"])
    for call in (site.one.sdk.responses.retrieve, site.one.sdk.responses.delete, site.one.sdk.responses.cancel):
        with pytest.raises(openai.NotFoundError):
            await call(first["id"])
    status, error = await refusal(site.one, previous_response_id=first["id"])
    assert (status, error["code"]) == (404, "previous_response_not_found")
    await create(site.one, previous_response_id=second["id"], tools=[WEATHER], store=False)
    assert last_prompt(site.one).startswith(last_prompt(site.other) + "Again")

    await site.one.sdk.responses.delete(second["id"])
    assert site.store.metric("kvrelay_store_response_bytes") == 0


async def test_another_tenant_sees_nothing():
    async with response_store() as store, door_to(store, tenant_key=("acme=a", "zeta=z")) as door:
        acme, zeta = (door.sdk.with_options(api_key=key).responses for key in "az")
        secret = await acme.create(input="Hi")
        attempts = [
            *(call(secret.id) for call in (zeta.retrieve, zeta.cancel, zeta.delete, zeta.input_items.list)),
            zeta.create(input="Hi", previous_response_id=secret.id),
            zeta.create(input=[{"type": "item_reference", "id": secret.output[0].id}]),
            zeta.input_tokens.count(previous_response_id=secret.id),
        ]
        for attempt in attempts:
            with pytest.raises(openai.NotFoundError):
                await attempt
        assert await acme.retrieve(secret.id) == secret


async def test_a_tenant_at_its_limit_is_refused_before_its_history_is_read():
    async with response_store() as store, door_to(store, tenant_max_sequences=("1",)) as door:
        door.fleet.say("Hello")
        first = await create(door)
        door.fleet.hang = True
        await create(door, background=True)
        with mock.patch.object(store_calls.StoreLinks, "find") as find:
            for background_too in (False, True):
                assert (await refusal(door, previous_response_id=first["id"], background=background_too))[0] == 429
        assert not find.called


async def test_many_references_are_resolved_off_the_event_loop(site):
    reference = {"id": (await create(site.one))["output"][0]["id"]}
    threads, parse_items = [], history.parse_items

    def spy(*arguments):
        threads.append(threading.current_thread())
        return parse_items(*arguments)

    with mock.patch.object(history, "parse_items", spy):
        await site.one.sdk.responses.input_tokens.count(input=[reference] * 500)
    assert len(threads) == 500 and threads.count(threading.main_thread()) < 100


async def test_nothing_is_stored_when_the_request_or_the_operator_says_so(site):
    assert not (await create(site.one, store=False))["store"]
    assert (await refusal(site.one, store=False, background=True))[1]["param"] == "store"
    async with door_to(site.store, store_responses=False) as door:
        response = await create(door, store=True)
        assert not response["store"]
        for fields in ({"previous_response_id": response["id"]}, {"background": True}):
            assert "--no-store-responses" in (await refusal(door, **fields))[1]["message"]
    assert site.store.metric("kvrelay_store_responses") == 0


async def test_a_long_chain_takes_room_for_each_item_once_and_lists_them_in_pages(site):
    previous = None
    for turn in range(29):
        items = [{"role": "user", "content": str(turn).ljust(1000, "x"), "id": "same"}]
        previous = (await create(site.one, input=items, previous_response_id=previous, truncation="auto"))["id"]
    assert (
        site.store.metric("kvrelay_store_response_bytes") < 29 * 4000
    )  # With copies, the mean turn would take 15,000.

    ResponseItemList.model_validate(await (await site.other.http.get(f"/v1/responses/{previous}/input_items")).json())
    listed = [item async for item in site.other.sdk.responses.input_items.list(previous, order="asc", limit=7)]
    assert [item.content[0].text.rstrip("x") for item in listed[::2]] == [str(turn) for turn in range(29)]
    assert {item.content[0].text for item in listed[1::2]} == {"Hello"}
    assert [item async for item in site.other.sdk.responses.input_items.list(previous)] == listed[::-1]
    for query in ({"after": "nothing"}, {"limit": 101}, {"order": "up"}):
        reply = await site.other.http.get(f"/v1/responses/{previous}/input_items", params=query)
        assert (reply.status, [(await reply.json())["error"]["param"]]) == (400, list(query))


async def test_a_reference_stands_for_a_stored_output_item(site, monkeypatch):
    site.one.fleet.say("<think>Hm.</think>Yes")
    thinking, answer = (await create(site.one))["output"]
    references = [{"type": "item_reference", "id": thinking["id"]}, {"id": answer["id"]}]
    await create(site.other, input=references)
    assert "assistant\n<think>Hm.</think>Yes<|im_end|>" in last_prompt(site.other)
    for item_id in ("msg_1", answer["id"][:-1] + "7", "fc" + answer["id"][3:]):
        assert (await refusal(site.other, input=[{"id": item_id}]))[0] == 404
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 2000)
    assert "refers to more than" in (await refusal(site.other, input=references * 10))[1]["message"]


async def test_responses_spread_over_stores_and_one_that_is_down_is_not_taken_for_an_absent_response():
    async with response_store() as kept, contextlib.AsyncExitStack() as lost_store:
        lost = await lost_store.enter_async_context(response_store())
        async with door_to(kept, lost) as door, door_to(kept) as narrow:
            made = [await create(door) for _ in range(24)]
            num_kept = kept.metric("kvrelay_store_responses")
            assert 0 < num_kept == 24 - lost.metric("kvrelay_store_responses") < 24
            for _ in range(8):
                response = await create(narrow)
                assert await retrieve(door, response) == response

            await lost_store.aclose()
            statuses = [(await door.http.get(f"/v1/responses/{each['id']}")).status for each in made]
            assert sorted(statuses) == [200] * int(num_kept) + [503] * int(24 - num_kept)
            assert all([(await create(door))["store"] for _ in range(8)])


async def test_without_its_store_a_front_door_answers_and_says_so_and_uses_it_again_when_it_is_back():
    port = free_port()
    async with door_to(SimpleNamespace(address=f"127.0.0.1:{port}")) as door:
        door.fleet.say("Hello")
        for stream in (False, True):
            response = await create(door, stream=stream)
            assert (response["status"], response["store"]) == ("completed", False)
        assert door.registry.get_sample_value("kvrelay_unstored_responses_total") == 2
        door.fleet.hang = True
        assert (await refusal(door, background=True))[0] == 503
        await idle(door)
        door.fleet.hang = False

        async def is_stored():
            return (await create(door))["store"]

        async with response_store(port, response_bytes=8000):
            await until(is_stored)
            assert not (await create(door, metadata={"a": "x" * 8000}))["store"]


async def test_a_store_that_hangs_delays_one_answer_and_not_the_next(monkeypatch):
    monkeypatch.setattr(store_calls, "_CALL_SECONDS", 2.0)
    connections = []
    async with await asyncio.start_server(
        lambda _, writer: connections.append(writer), "127.0.0.1", free_port()
    ) as mute:
        async with door_to(SimpleNamespace(address=f"127.0.0.1:{mute.sockets[0].getsockname()[1]}")) as door:
            assert not (await create(door))["store"] and connections
            with mock.patch.object(store_calls.StoreLink, "call") as call:
                assert not (await create(door))["store"]
            call.assert_not_called()
        for writer in connections:
            writer.close()


async def test_a_background_stream_loses_no_event_while_its_store_is_cut_off(site, monkeypatch):
    call, num_updates = store_calls.StoreLink.call, itertools.count()

    async def lossy_call(link, method, request):
        """Of every three updates, one is lost and one arrives without its reply coming back."""
        fate = next(num_updates) % 3 if method == "UpdateResponse" else 2
        reply = await call(link, method, request) if fate else None
        if fate < 2:
            raise RequestError(Code.UNAVAILABLE, "cut off")
        return reply

    monkeypatch.setattr(store_calls.StoreLink, "call", lossy_call)
    site.one.fleet.say("One, two. " * 100)
    response = await create(site.one, background=True, stream=True)
    assert (response["status"], text_of(response["output"][0]).split()) == ("completed", ["One,", "two."] * 100)
    assert next(num_updates) >= 3


async def test_a_background_response_is_polled_through_another_door(site):
    started = await create(site.one, background=True)
    assert (started["status"], started["output"]) == ("queued", [])
    ended = await polled(site.other, started)
    assert (ended["status"], text_of(ended["output"][0]), ended["background"]) == ("completed", "Hello", True)
    assert (await site.other.sdk.responses.cancel(ended["id"])).status == "completed"
    foreground = await create(site.other, previous_response_id=ended["id"])
    assert "assistant\nHello" in last_prompt(site.other)
    with pytest.raises(openai.BadRequestError, match="background"):
        await site.one.sdk.responses.cancel(foreground["id"])
    with pytest.raises(openai.BadRequestError, match="stream"):
        await site.one.sdk.responses.retrieve(ended["id"], stream=True)
    assert (await refusal(site.one, background=True, temperature=-1))[1]["param"] == "temperature"


@pytest.mark.parametrize("ending", ["cancel", "delete"])
async def test_ending_a_background_response_through_another_door_stops_its_work(site, ending):
    site.one.fleet.hang = True
    response = await polled(site.other, await create(site.one, background=True), past=["queued"])
    assert (response["status"], len(site.one.fleet.running)) == ("in_progress", 1)
    assert "still running" in (await refusal(site.other, previous_response_id=response["id"]))[1]["message"]
    await getattr(site.other.sdk.responses, ending)(response["id"])
    await idle(site.one)
    if ending == "cancel":
        assert (await retrieve(site.one, response))["status"] == "cancelled"
    else:
        assert site.store.metric("kvrelay_store_responses") == 0


async def test_a_background_stream_outlives_its_connection_and_resumes_at_any_event(site):
    text = "The quick brown fox. " * 60
    site.one.fleet.say(f"<think>Hm.</think>{text}.")
    async with await site.one.sdk.responses.create(input="Hi", background=True, stream=True) as stream:
        response_id = (await anext(stream)).response.id
    url = f"/v1/responses/{response_id}?stream=true"
    events = checked_events(await (await site.other.http.get(url)).read())
    lifecycle = [event["type"].removeprefix("response.") for event in events if "response" in event]
    assert lifecycle == ["created", "queued", "in_progress", "completed"]
    assert output_from_events(events) == events[-1]["response"]["output"]
    assert text_of(events[-1]["response"]["output"][1]) == text + "."
    for last in (0, 5, len(events) - 2):
        resumed = await (await site.other.http.get(f"{url}&starting_after={last}")).read()
        assert checked_events(resumed, first=last + 1) == events[last + 1 :]
    assert await (await site.other.http.get(f"{url}&starting_after={len(events) - 1}")).read() == b""


async def test_a_background_response_fails_with_its_cause(site, monkeypatch):
    site.one.fleet.error = RequestError(Code.UNAVAILABLE, "no worker is left")
    assert (await create(site.one, background=True, stream=True))["error"]["message"] == "no worker is left"

    site.other.fleet.say("x" * 1500, group=2000)
    monkeypatch.setattr(limits, "MAX_STORED_RESPONSE_BYTES", 2500)
    too_large = await create(site.other, background=True, stream=True)
    assert (too_large["status"], too_large["output"]) == ("failed", [])
    assert "can be stored" in too_large["error"]["message"]


async def test_a_background_response_fails_when_its_door_stops(site):
    async with door_to(site.store) as door:
        door.fleet.hang = True
        response = await create(door, background=True)
        await door.pipeline.drain(0)
    assert "shut down" in (await retrieve(site.other, response))["error"]["message"]


async def test_a_background_response_lasts_while_its_door_reports_and_fails_when_that_falls_silent(site, monkeypatch):
    monkeypatch.setattr(background, "LEASE_SECONDS", 2.0)
    site.one.fleet.say("", hang=True)
    response = await create(site.one, background=True)
    await asyncio.sleep(2.5)
    assert (await retrieve(site.other, response))["status"] == "queued"
    (runner,) = (task for task in asyncio.all_tasks() if task.get_name() == "a background response")
    runner.cancel()
    ended = await polled(site.other, response)
    assert (ended["status"], "died" in ended["error"]["message"]) == ("failed", True)
