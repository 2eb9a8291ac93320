"""Anthropic's client against scripted workers."""

import contextlib
import json
import re

import anthropic
import pydantic
import pytest

from kvrelay.services.tokenizer import limits
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import TokenSources
from tests.support.agents import THINKING_TEMPLATE, WEATHER_SCHEMA, last_prompt, written_call
from tests.support.fake_workers import until
from tests.support.scripted_door import scripted_door

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": WEATHER_SCHEMA}
ASK = {"model": "tiny", "max_tokens": 500, "messages": HI}
THINK = {"thinking": {"type": "enabled", "budget_tokens": 100}}
OPEN_TURN = "<|im_start|>assistant\n"


@contextlib.asynccontextmanager
async def messages_door(template=THINKING_TEMPLATE, **flags):
    async with scripted_door(template, **flags) as door:
        url = str(door.sdk.base_url).removesuffix("v1/")
        async with anthropic.AsyncAnthropic(base_url=url, api_key="key", max_retries=0, timeout=60) as door.client:
            door.fleet.say("Hello world")
            yield door


@pytest.fixture
async def door():
    async with messages_door() as running:
        yield running


async def ask(door, *, streamed=False, **fields):
    """The message, which is checked against the SDK's own type."""
    if streamed:
        async with door.client.messages.stream(**ASK | fields) as stream:
            message = await stream.get_final_message()
    else:
        message = await door.client.messages.create(**ASK | fields)
    anthropic.types.Message.model_validate(message.to_dict())
    return message


async def post(door, **fields):
    return await door.http.post("/v1/messages?beta=true", json=ASK | fields)


def turns(*pairs):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in pairs)


def text(value):
    return {"type": "text", "text": value}


def summary(message):
    return [block.to_dict().get("input", block.to_dict().get(block.type)) for block in message.content]


@pytest.mark.parametrize(("streamed", "group"), [(False, 1), (True, 1), (True, 7), (True, 1000)])
async def test_thinking_text_and_calls_are_blocks_and_go_back_as_they_were_written(door, streamed, group):
    written = (
        f"<think>Hm é</think>Let me look.{written_call('weather', city='東京')}{written_call('weather', city=' a ')}"
    )
    door.fleet.say(written, group=group)
    message = await ask(door, streamed=streamed, tools=[WEATHER], **THINK)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert summary(message) == ["Hm é", "Let me look.", {"city": "東京"}, {"city": " a "}]
    assert message.content[0].signature and message.stop_reason == "tool_use"
    assert message.usage.output_tokens == len(door.fleet.script) + 1
    before = last_prompt(door)
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "4°C"} for block in message.content[2:]]
    history = [*HI, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    await ask(door, messages=history, tools=[WEATHER], **THINK)
    assert last_prompt(door) == f"{before}{written}<|im_end|>\n{turns(('tool', '4°C')) * 2}{OPEN_TURN}"


async def test_events_come_in_anthropics_order(door):
    door.fleet.say(f"<think>Hm</think>Well{written_call('weather', city='Oslo')}")
    response = await post(door, stream=True, tools=[WEATHER], **THINK)
    events = []
    for name, data in re.findall(r"event: (\w+)\ndata: (.*)\n\n", await response.text()):
        event = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_json(data)
        assert event.type == name
        events.append(f"{event.delta.type if name == 'content_block_delta' else name}{getattr(event, 'index', '')}")
    assert events.count("input_json_delta2") > 1
    assert list(dict.fromkeys(events)) == [
        "message_start",
        *("content_block_start0", "thinking_delta0", "signature_delta0", "content_block_stop0"),
        *("content_block_start1", "text_delta1", "content_block_stop1"),
        *("content_block_start2", "input_json_delta2", "content_block_stop2"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize("streamed", [False, True])
async def test_stop_reasons_and_usage(door, streamed):
    door.fleet.first = lambda request: {"sources": TokenSources(device=2, memory=1, computed=99)}
    whole = await ask(door, streamed=streamed)
    assert (summary(whole), whole.stop_reason, whole.stop_sequence) == (["Hello world"], "end_turn", None)
    count = await door.client.messages.count_tokens(model="tiny", messages=HI)
    assert count.input_tokens == len(door.fleet.requests[-1].prompt.token_ids)
    assert (whole.usage.cache_read_input_tokens, whole.usage.input_tokens) == (3, count.input_tokens - 3)
    stopped = await ask(door, streamed=streamed, stop_sequences=["never", " wor"])
    assert (summary(stopped), stopped.stop_reason, stopped.stop_sequence) == (["Hello"], "stop_sequence", " wor")
    for max_tokens in (0, 1):
        cut = await ask(door, streamed=streamed, max_tokens=max_tokens)
        assert (cut.stop_reason, cut.usage.output_tokens, len(cut.content)) == ("max_tokens", max_tokens, max_tokens)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_call_that_is_cut_short_keeps_its_whole_values(door, streamed):
    door.fleet.say(f'<tool_call>\n{{"name": "weather", "arguments": {{"days": {10**30}, "city": "Os')
    message = await ask(door, streamed=streamed, tools=[WEATHER], max_tokens=len(door.fleet.script))
    assert (summary(message), message.stop_reason) == ([{"days": 10**30}], "max_tokens")


async def test_arguments_that_are_no_json_reach_the_tool_as_such(door):
    door.fleet.say('<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>')
    assert summary(await ask(door, tools=[WEATHER])) == [{"INVALID_JSON": '{"city": Oslo}'}]


@pytest.mark.parametrize(
    "fields",
    [
        {"system": [text("x-anthropic-billing-header: cc_version=2.1; cch=1f0;"), text("Be brief.")]},
        {"system": "x-anthropic-billing-header: cch=77a;\n\nBe brief."},
        {"messages": [{"role": "system", "content": [text("x-anthropic-billing-header: 1"), text("Be brief.")]}, *HI]},
    ],
)
async def test_the_billing_header_is_dropped(door, fields):
    await ask(door, **fields)
    assert last_prompt(door) == turns(("system", "Be brief."), ("user", "Hi")) + OPEN_TURN


async def test_blocks_become_turns(door):
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    found = {"type": "search_result", "title": "S", "source": "wiki", "content": [text("F")]}
    said = [
        {"type": "redacted_thinking", "data": "?"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "unavailable"}},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
    ]
    failed = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [text("no"), found]}
    messages = [
        {"role": "user", "content": [document]},
        {"role": "user", "content": "x-anthropic-billing-header: is a user's own text"},
        {"role": "assistant", "content": said},
        {"role": "user", "content": [text("Go on"), failed]},
        {"role": "assistant", "content": "It is"},
    ]
    response = await post(door, messages=messages)
    assert response.headers["x-kvrelay-ignored"] == "messages:server_tool_use, messages:web_search_tool_result"
    expected = turns(
        ("user", "T\nD\nx-anthropic-billing-header: is a user's own text"),
        ("assistant", written_call("weather", city="Oslo")),
        ("tool", "Error: no\nS\nwiki\nF"),
        ("user", "Go on"),
    )
    assert last_prompt(door) == f"{expected}{OPEN_TURN}It is"


async def test_options_reach_the_workers_as_a_chats_do(door):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "max_tokens": 9, "cache_salt": "s"}
    function = {"name": "weather", "description": "Looks outside.", "parameters": WEATHER_SCHEMA}
    ours, theirs = {"tools": [WEATHER]}, {"tools": [{"function": function}]}
    named = {"tool_choice": {"function": {"name": "weather"}}}
    once = {"tool_choice": "required", "parallel_tool_calls": False}
    for given, same in [
        (ours | {"tool_choice": {"type": "any"}}, theirs | {"tool_choice": "required"}),
        (ours | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}, theirs | once),
        (ours | {"tool_choice": {"type": "tool", "name": "weather"}}, theirs | named),
        (ours | {"tool_choice": {"type": "none"}}, theirs | {"tool_choice": "none"}),
        ({"tools": [WEATHER | {"strict": True}]}, {"tools": [{"function": function | {"strict": True}}]}),
        ({"output_config": {"format": {"schema": WEATHER_SCHEMA}}}, {"guided_json": WEATHER_SCHEMA}),
        ({"output_format": {"type": "json_schema", "schema": WEATHER_SCHEMA}}, {"guided_json": WEATHER_SCHEMA}),
        (THINK, {"enable_thinking": True, "thinking_budget": 100}),
        ({"min_p": 0.1, "repetition_penalty": 1.5, "logit_bias": {"5": 1}},) * 2,
    ]:
        assert (await post(door, **sampling, **given)).ok
        chat = {"messages": HI, "enable_thinking": False} | sampling | same
        assert (await door.http.post("/v1/chat/completions", json=chat)).ok
        first, second = door.fleet.requests[-2:]
        # Token filters compare by identity, so the parameters are compared as text.
        assert (first.prompt, repr(first.sampling)) == (second.prompt, repr(second.sampling)), given


async def test_hosted_tools_are_left_out_unless_forced(door):
    search = {"type": "web_search_20250305", "name": "web_search"}
    response = await post(door, tools=[search, WEATHER | {"input_examples": [{"city": "Oslo"}]}])
    assert response.headers["x-kvrelay-ignored"] == "tools:web_search_20250305"
    assert "web_search" not in last_prompt(door) and "Examples of its input" in last_prompt(door)
    for choice in ({"type": "any"}, {"type": "tool", "name": "web_search"}):
        with pytest.raises(anthropic.BadRequestError, match="forces a 'web_search_20250305' tool"):
            await ask(door, tools=[search], tool_choice=choice)


def from_user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


async def test_a_system_turn_is_cleared_by_the_next_user_turn_and_can_change_the_effort():
    async with messages_door("{{ reasoning_effort or 'medium' }}" + THINKING_TEMPLATE) as door:
        note = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
        effort = {"role": "system", "output_config": {"effort": "low"}}
        response = await post(door, messages=[*HI, note], output_config={"effort": "high"})
        assert "x-kvrelay-ignored" not in response.headers
        assert last_prompt(door) == "high" + turns(("user", "Hi"), ("system", "Hurry.")) + OPEN_TURN
        later = [*HI, note, {"role": "assistant", "content": "Yes"}, *HI, effort]
        await post(door, messages=later, output_config={"effort": "high"})
        assert last_prompt(door) == "low" + turns(("user", "Hi"), ("assistant", "Yes"), ("user", "Hi")) + OPEN_TURN


async def test_anthropics_header_changes_the_errors_only_of_routes_that_its_clients_call(door):
    headers = {"anthropic-version": "2023-06-01"}
    for method, path, fields in [
        ("POST", "/v1/chat/completions", {"message", "type", "param", "code"}),
        ("POST", "/tokenize", {"message", "type", "param", "code"}),
        ("GET", "/v1/models/other", {"message", "type"}),
        ("GET", "/v1/files", {"message", "type"}),
    ]:
        response = await door.http.request(method, path, headers=headers)
        assert (await response.json())["error"].keys() == fields


async def test_bad_requests_are_refused_by_name_in_anthropics_shape(door):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    many = {"type": "tool_result", "content": [{"type": "text"}] * limits.MAX_CONTENT_BLOCKS}
    for fields, words in [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages is invalid"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role is invalid"),
        (from_user(image), "messages[0].content[0]: Could not process image"),
        (from_user({"type": "tool_result", "content": [{"type": "x"}]}), "messages[0].content[0].content[0]: a block"),
        (from_user(image | {"type": "document"}), "messages[0].content[0].source: a document is read only"),
        (from_user({"type": "tool_use", "name": "f"}), "'tool_use' is not supported here"),
        (from_user(many), "more than 65536 content blocks"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens must be"),
        ({"tool_choice": {"type": "tool", "name": "g"}}, "tool_choice names 'g'"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
    ]:
        response = await post(door, stream=True, **fields)
        body = await response.json()
        assert (response.status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
        assert words in body["error"]["message"]
        assert body["request_id"] == response.headers["request-id"]
    assert not door.fleet.requests
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await ask(door, model="claude")


async def test_a_request_that_does_not_fit_is_refused_in_the_words_that_clients_match(door):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 5\d+ tokens > 4095 maximum"):
        await ask(door, messages=[{"role": "user", "content": "7" * 5000}])
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await ask(door, messages=[{"role": "user", "content": "7" * 200_000}])
    with pytest.raises(anthropic.BadRequestError, match=r"`max_tokens` exceed context limit: \d+ \+ 5000 > 4096"):
        await ask(door, max_tokens=5000)


async def test_a_clamped_answer_says_that_the_context_ended_it():
    async with messages_door(clamp_max_tokens=True) as door:
        door.fleet.say("7" * 200)
        message = await ask(door, messages=[{"role": "user", "content": "7" * 4000}], max_tokens=32000)
        assert message.stop_reason == "model_context_window_exceeded"
        assert message.usage.input_tokens + message.usage.output_tokens == 4096


async def test_a_failure_is_a_status_before_the_first_token_and_an_event_after(door):
    door.fleet.say("", error=RequestError(Code.UNAVAILABLE, "no worker"))
    response = await post(door, stream=True)
    assert (response.status, (await response.json())["error"]["type"]) == (503, "overloaded_error")
    door.fleet.say("Hello")
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error") as failure:
        await ask(door, streamed=True)
    assert failure.value.status_code == 200


async def test_a_client_that_leaves_stops_its_request(door):
    door.fleet.say("Hello", hang=True)
    response = await post(door, stream=True)
    assert json.loads((await response.content.readuntil(b"\n\n")).partition(b"data: ")[2])["type"] == "message_start"
    response.close()
    await until(lambda: not door.fleet.running)


async def test_the_key_may_be_in_either_header():
    async with messages_door(tenant_key=("a=key", "b=other"), model_alias=("claude-*", "sonnet")) as door:
        await ask(door, model="claude-opus-4")
        for headers in ({"Authorization": "Bearer key"}, {"Authorization": "Bearer none", "x-api-key": "key"}):
            assert (await door.http.post("/v1/messages", json=ASK, headers=headers)).ok
        assert (await door.http.post("/v1/messages", json=ASK, headers={"x-api-key": "other"})).ok
        *same, other = (request.prompt.salt for request in door.fleet.requests)
        assert len(set(same)) == 1 and other not in same
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await door.client.with_options(api_key="wrong").messages.create(**ASK)
        assert (await door.http.get("/admin/status", headers={"x-api-key": "key"})).status == 403
        cards = [anthropic.types.ModelInfo.model_validate(card.to_dict()) async for card in door.client.models.list()]
        assert [(card.id, card.max_input_tokens) for card in cards] == [("tiny", 4096), ("sonnet", 4096)]
