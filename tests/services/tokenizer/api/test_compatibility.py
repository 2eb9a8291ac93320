"""Requests that were written for other servers: what is ignored, what is honoured, and what is still refused."""

import asyncio
import dataclasses
import json
from unittest import mock
from urllib.parse import unquote

import grpc
import openai
import pytest
import yarl
from hypothesis import given
from hypothesis import strategies as st

from kvrelay import Client, RequestError
from kvrelay.services.tokenizer.api.grpc.encoding import as_field
from kvrelay.services.tokenizer.api.http.bodies import ChatBody, CompletionBody
from kvrelay.services.tokenizer.api.messages.bodies import MessagesBody
from kvrelay.services.tokenizer.api.responses.bodies import ResponseBody
from kvrelay.services.tokenizer.ignored import HEADER, MAX_NAMES, Ignored, Reason
from kvrelay.services.tokenizer.job import Constraint, ConstraintKind
from kvrelay.services.tokenizer.requests import run
from kvrelay.services.tokenizer.settings import TokenizerSettings
from kvrelay.shared.request import TokenLogprob
from kvrelay.v1 import inference_pb2 as pb
from tests.support.agents import THINKING_TEMPLATE, last_prompt, written_call
from tests.support.fuzzing import fuzz
from tests.support.scripted_door import scripted_door

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
CACHED = {"cache_control": {"type": "ephemeral"}}
FUNCTION = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[a-z ]+"}}
CUSTOM = {"type": "custom", "custom": {"name": "shell", "description": "Runs it.", "format": GRAMMAR}}


@pytest.fixture
async def door():
    async with scripted_door(THINKING_TEMPLATE) as running:
        running.fleet.say("Hello world")
        yield running


@pytest.fixture
def last_job():
    with mock.patch.object(run, "prepare", wraps=run.prepare) as prepare:
        yield lambda: prepare.call_args.args[1][0]


async def chat(door, **fields):
    return await door.http.post(CHAT, json={"messages": HI, **fields})


async def chunks(response):
    return [json.loads(line[6:]) for line in (await response.text()).split("\n\n") if line.startswith("data: {")]


def ignored_counts(door):
    counts = {reason: door.registry.get_sample_value("kvrelay_ignored_total", {"reason": reason}) for reason in Reason}
    return {reason: count for reason, count in counts.items() if count}


async def from_newer_client(door, prompt):
    """Sends a field that this release does not have, and returns the initial metadata."""
    sampling = as_field(pb.GenerateRequest.SAMPLING_FIELD_NUMBER, as_field(99, [b"new"]))
    async with grpc.aio.insecure_channel(door.address) as channel:
        data = pb.GenerateRequest(prompt=prompt).SerializeToString() + b"".join(sampling)
        call = channel.unary_stream("/kvrelay.v1.InferenceService/Generate")(data)
        assert [reply async for reply in call]
        return await call.initial_metadata()


@pytest.mark.parametrize("stream", [False, True])
async def test_unknown_fields_and_hints_are_ignored_named_and_counted(door, stream):
    plain = await chat(door, tools=[FUNCTION], seed=1, user="u", store=False, novel=None)
    assert HEADER not in plain.headers and not ignored_counts(door)
    hints = {"verbosity": "low", "prompt_cache_retention": "24h", "store": True}
    messages = [HI[0] | {"mood": 1}]
    response = await chat(door, **hints, messages=messages, tools=[FUNCTION | CACHED], seed=1, novel=[], stream=stream)
    names = "novel, messages[].mood, verbosity, prompt_cache_retention, store, tools[].cache_control"
    assert (response.status, response.headers[HEADER]) == (200, names)
    await response.read()
    first, second = door.fleet.requests
    assert (first.prompt, first.sampling) == (second.prompt, second.sampling)
    assert ignored_counts(door) == {"unknown": 1, "hint": 1}


async def test_odd_names_stay_text_in_the_header(door):
    names = ["a\r\nSet-Cookie: b", "é, ü", "skipped_"]
    response = await chat(door, **dict.fromkeys(names, 1), **{f"field{number}": 1 for number in range(10_000)})
    items = response.headers[HEADER].split(", ")
    assert [unquote(item) for item in items[:3]] == names and items[MAX_NAMES:] == ["..."]
    assert response.ok and "Set-Cookie" not in response.headers


@fuzz(100)
@given(st.lists(st.tuples(st.sampled_from(Reason), st.text(max_size=150)), max_size=60))
def test_the_header_is_short_ascii_and_says_if_it_is_cut(entries):
    ignored = Ignored()
    for reason, name in entries:
        ignored.add(reason, f"x{name}")
    header = ignored.header()
    assert len(header) <= 2048 and header.isascii() and header.isprintable()
    if entries and not header.endswith("..."):
        assert set(map(unquote, header.split(", "))) == {f"x{name}"[:100] for _, name in entries}


@pytest.mark.parametrize("prompt", ["Hi", "word " * 800 + "<|im_end|>" * 1300], ids=["short", "long"])
async def test_a_newer_clients_protobuf_field_is_named(door, prompt):
    assert (await from_newer_client(door, prompt))[HEADER] == "Sampling.99"


async def test_strict_fields_refuses_what_would_be_ignored():
    async with scripted_door(THINKING_TEMPLATE, strict_fields=True) as door:
        for fields, param in [
            ({"novel": 1}, "novel"),
            ({"verbosity": "low"}, "verbosity"),
            ({"messages": [*HI, HI[0] | CACHED]}, "messages[1].cache_control"),
        ]:
            response = await chat(door, **fields)
            error = (await response.json())["error"]
            assert (response.status, error["param"]) == (400, param) and "--strict-fields" in error["message"]
        with pytest.raises(grpc.RpcError, match=r"Sampling\.99 is not supported"):
            await from_newer_client(door, "Hi")
        assert not door.fleet.requests
        assert (await chat(door, user="u", store=False, reasoning_effort="low")).ok


async def test_what_would_change_the_answer_is_still_refused_and_so_is_an_operators_slip(door):
    for fields in [
        {"modalities": ["audio"]},
        {"functions": [FUNCTION["function"]]},
        {"web_search_options": {}},
        {"chat_template": "{{ messages }}"},
        {"truncation_side": "right"},
        {"typical_p": 0.5},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]},
    ]:
        error = (await (await chat(door, **fields)).json())["error"]
        assert error["param"].startswith(next(iter(fields))) and "is not supported" in error["message"]
    response = await door.http.post("/admin/warm", json={"prompt": "Hi", "tennant": "acme"})
    assert (await response.json())["error"]["message"] == "tennant is not supported"


async def test_no_route_ignores_a_field_by_which_another_changes_the_answer(door):
    routes = {
        COMPLETIONS: (CompletionBody, {"prompt": "Hi"}),
        CHAT: (ChatBody, {"messages": HI}),
        "/v1/responses": (ResponseBody, {"input": "Hi"}),
        "/v1/messages": (MessagesBody, {"messages": HI, "max_tokens": 5}),
    }
    harmless = {
        *("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids", "include", "include_reasoning"),
        *("stream_options", "store", "background", "metadata"),
    }
    known = {name for kind, _ in routes.values() for name in kind.model_fields} - harmless
    for path, (kind, body) in routes.items():
        for name in sorted(known - kind.model_fields.keys() - set(kind.hints)):
            error = (await (await door.http.post(path, json=body | {name: 7})).json()).get("error", {})
            assert error.get("message") == f"{name} is not supported", (path, name)
        assert not door.fleet.requests
    asks_for_nothing = {"n": 1, "tools": [], "response_format": {"type": "text"}, "truncation": "disabled"}
    for path, (_, body) in routes.items():
        response = await door.http.post(path, json=body | asks_for_nothing)
        assert response.ok and HEADER not in response.headers


async def test_an_image_or_a_file_that_a_tool_returns_becomes_a_note_in_both_apis(door):
    source = {"type": "base64", "media_type": "image/png", "data": "AA=="}
    blocks = [{"type": "text", "text": "a.png"}, *({"type": kind, "source": source} for kind in ("image", "document"))]
    turn = {"role": "user", "content": [{"type": "tool_result", "content": blocks}]}
    response = await door.http.post("/v1/messages", json={"messages": [turn], "max_tokens": 5})
    assert response.headers[HEADER] == "tool_result:image, tool_result:document"
    prompt = last_prompt(door)
    assert "tool\na.png\n[The tool returned an image" in prompt and "AA==" not in prompt

    image, file = {"type": "input_image", "image_url": "data:,", "detail": "high"}, {"type": "input_file"}
    item = {"type": "function_call_output", "output": [{"text": "a.png"}, image, file]}
    response = await door.http.post("/v1/responses", json={"input": [item]})
    assert response.headers[HEADER] == "tool_result:input_image, tool_result:input_file"
    assert last_prompt(door) == prompt and ignored_counts(door) == {"media": 2}


async def test_every_spelling_of_thinking_reaches_the_job(door, last_job):
    for fields, expected in [
        ({}, (None, None, None)),
        ({"reasoning_effort": "high"}, (True, "high", None)),
        ({"reasoning_effort": "none"}, (False, None, None)),
        ({"reasoning_effort": "low", "enable_thinking": False}, (False, None, None)),
        ({"enable_thinking": True, "thinking_budget": 5}, (True, None, 5)),
        ({"thinking_token_budget": 0}, (None, None, 0)),
        ({"thinking_budget_tokens": -1}, (None, None, None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, (True, None, 7)),
        ({"thinking": {"type": "disabled"}}, (False, None, None)),
        ({"thinking": False}, (False, None, None)),
        ({"reasoning": {"effort": "low", "max_tokens": 9}}, (True, "low", 9)),
        ({"reasoning": {"enabled": False}}, (False, None, None)),
        ({"think": "medium"}, (True, "medium", None)),
        ({"think": False}, (False, None, None)),
    ]:
        assert (await chat(door, **fields)).ok
        job = last_job()
        assert (job.source.thinking, job.source.reasoning_effort, job.options.thinking_budget) == expected, fields
    assert (await (await chat(door, reasoning_effort="huge")).json())["error"]["param"] == "reasoning_effort"
    with pytest.raises(RequestError, match="reasoning_effort must be one of"):
        await door.grpc.generate(HI, reasoning_effort="huge")


async def test_past_thinking_has_several_names_and_thinking_can_be_left_out_of_a_reply(door):
    door.fleet.say("<think>Hm</think>Hello")
    answer = await door.grpc.generate(HI)
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Hello"}]
    renamed = {"role": "assistant", "content": "Hello", "reasoning": "Hm"}
    for turn in (answer.as_message(), renamed, {"role": "assistant", "content": parts}):
        assert (await chat(door, messages=[*HI, turn, *HI])).ok
        assert "assistant\n<think>Hm</think>Hello<|im_end|>" in last_prompt(door)
    await door.grpc.generate([*HI, renamed, *HI])
    assert "<think>Hm</think>" in last_prompt(door)
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        reply = await (await chat(door, **fields)).json()
        assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Hello"}
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == answer.usage.reasoning_tokens > 0


async def test_both_protocols_make_the_same_job(door, last_job):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CUSTOM]}}
    call = {"id": "a", "type": "custom", "custom": {"name": "shell", "input": "ls -l"}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "."}]
    same = {"tools": [FUNCTION, CUSTOM], "tool_choice": allowed, "reasoning_effort": "low", "thinking_budget": 8}
    same |= {"allowed_token_ids": [5, 6], "bad_words": ["no"], "include_stop_str_in_output": True, "model": "tiny"}
    assert (await chat(door, messages=messages, truncate_prompt_tokens=9, **same)).ok
    job = last_job()
    await door.grpc.generate(messages, truncate_prompt_tokens=9, **same)
    assert last_job() == job
    assert (job.source.tool_choice, job.source.allowed_tools) == ("required", {"shell"})
    assert job.source.tools[1].input_constraint == Constraint(ConstraintKind.REGEX, "[a-z ]+", "tools")
    assert job.source.messages[1].tool_calls[0].is_custom
    assert (job.options.allowed_token_ids, job.options.bad_words) == ([5, 6], ["no"])


async def test_a_custom_tools_call_has_its_free_text(door):
    door.fleet.say(written_call("shell", input="ls all"))
    expected = {"name": "shell", "input": "ls all"}
    reply = await door.sdk.chat.completions.create(model="tiny", messages=HI, tools=[CUSTOM])
    assert reply.choices[0].message.tool_calls[0].custom.to_dict() == expected
    assert (await door.grpc.generate(HI, tools=[CUSTOM])).as_message()["tool_calls"][0]["custom"] == expected


async def test_every_spelling_of_a_lark_grammar_is_one_grammar(door):
    lark = 'start: "Hello" " world"?'
    await door.grpc.generate(HI, lark=lark)
    await chat(door, guided_grammar=lark)
    await chat(door, structured_outputs={"grammar": lark})
    await chat(door, response_format={"type": "grammar", "grammar": lark})
    first, *others = (request.sampling.grammar for request in door.fleet.requests)
    assert "Hello" in first and others == [first] * 3


async def test_a_keyword_that_is_not_enforced_is_reported_unless_the_schema_is_strict(door):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    response = await chat(door, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert response.headers[HEADER] == "response_format:uniqueItems"
    *_, last = [delta async for delta in door.grpc.stream(HI, json_schema=schema)]
    assert (await door.grpc.generate(HI, json_schema=schema)).ignored == last.ignored == ("json_schema:uniqueItems",)
    strict = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    assert "uniqueItems" in (await (await chat(door, response_format=strict)).json())["error"]["message"]
    with pytest.raises(RequestError, match="uniqueItems"):
        await door.grpc.generate(HI, json_schema=schema, strict_schema=True)


async def test_the_stop_string_is_named_and_may_be_kept(door):
    stops = {"stop": ["x", " wor"], "include_stop_str_in_output": True}
    (choice,) = (await (await chat(door, **stops)).json())["choices"]
    answer = await door.grpc.generate(HI, **stops)
    assert (choice["message"]["content"], choice["stop_reason"]) == (answer.text, answer.stop_string)
    assert (answer.text, answer.stop_string) == ("Hello wor", " wor")


async def test_truncation_keeps_the_last_tokens(door):
    long_text = "Hello world 7. " * 10_000  # This is tokenized in windows.
    for prompt in ("Hello world, again", long_text, [5, 6, 7] * 2000, HI):
        whole = prompt if isinstance(prompt[0], int) else await door.grpc.tokenize(prompt)
        for most, num_kept in [(3, 3), (-1, 4096 - 10)]:
            await door.grpc.generate(prompt, truncate_prompt_tokens=most, max_tokens=10)
            assert door.fleet.requests[-1].prompt.token_ids == whole[-num_kept:]
    body = {"prompt": "1234567", "truncate_prompt_tokens": 2, "echo": True}
    reply = await (await door.http.post(COMPLETIONS, json=body)).json()
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == ("67Hello world", 2)
    assert (await door.http.post("/v1/embeddings", json={"input": long_text, "truncate_prompt_tokens": -1})).ok
    await door.grpc.embed([[5, 6, 7]], truncate_prompt_tokens=2)
    assert [len(prompts[0].token_ids) for prompts, _ in door.fleet.embedded] == [4096, 2]


async def test_max_tokens_is_clamped_for_each_prompt_but_a_full_context_is_still_refused():
    async with scripted_door(clamp_max_tokens=True) as door:
        response = await door.http.post(COMPLETIONS, json={"prompt": [[5] * 4000, [5]], "max_tokens": 1000})
        assert [request.sampling.max_tokens for request in door.fleet.requests] == [96, 1000]
        assert (response.headers[HEADER], ignored_counts(door)) == ("max_tokens", {"clamped": 1})
        assert (await door.grpc.generate([5], max_tokens=5000)).ignored == ("max_tokens",)
        await door.grpc.generate([5] * 100, max_tokens=5000, truncate_prompt_tokens=-1)
        assert door.fleet.requests[-1].sampling.max_tokens == 4096 - 100
        with Client(door.address) as blocking:
            whole = await asyncio.to_thread(blocking.generate, [5], max_tokens=5000)
            *_, last = await asyncio.to_thread(list, blocking.stream([5], max_tokens=5000))
        assert whole.ignored == last.ignored == ("max_tokens",)
        with pytest.raises(RequestError, match="this model's maximum context length is 4096"):
            await door.grpc.generate([5] * 4096, max_tokens=10)


async def test_aliases_name_the_base_model_and_share_its_cache():
    async with scripted_door(model_alias=("gpt-4o", "claude-*", "opus[1m]")) as door:
        for name in ("tiny", "gpt-4o", "claude-haiku", "opus[1m]"):
            assert (await (await chat(door, model=name)).json())["model"] == name
        assert all(request.prompt == door.fleet.requests[0].prompt for request in door.fleet.requests)
        assert [(await chat(door, model=name)).status for name in ("gpt-4", "opus1", "a-claude-b")] == [404] * 3
        assert [card.id async for card in door.sdk.models.list()] == ["tiny", "gpt-4o", "opus[1m]"]
        info = await door.grpc.model_info()
        assert (info.adapters, info.aliases) == ([], ("gpt-4o", "claude-*", "opus[1m]"))


async def test_only_the_named_origins_may_call_from_a_browser(door):
    page = {"Origin": "https://chat.example"}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    assert "Access-Control-Allow-Origin" not in (await door.http.options(CHAT, headers=page | asks)).headers
    async with scripted_door(cors_origin=("https://chat.example",), api_key=("key",)) as door:
        preflight = await door.http.options(CHAT, headers=page | asks)
        assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, page["Origin"])
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
        for key, status in [("key", 200), ("wrong", 401)]:
            headers = page | {"Authorization": f"Bearer {key}"}
            response = await door.http.post(CHAT, json={"messages": HI, "stream": True}, headers=headers)
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, page["Origin"])
            assert HEADER in response.headers["Access-Control-Expose-Headers"]
        other = await door.http.options(CHAT, headers=asks | {"Origin": "https://chat.example.org"})
        assert other.status == 401 and "Access-Control-Allow-Origin" not in other.headers
        assert (await door.http.get("/admin/status", headers=page | {"Authorization": "Bearer key"})).status == 403
        for path in ("/metrics", "/%6detrics"):
            metrics = await door.http.get(yarl.URL(path, encoded=True), headers=page)
            assert metrics.ok and "Access-Control-Allow-Origin" not in metrics.headers


def test_an_origin_is_taken_as_people_copy_it():
    (field,) = (field for field in dataclasses.fields(TokenizerSettings) if field.name == "cors_origin")
    parse = field.metadata["parse"]
    given = ("HTTPS://Chat.Example:443/", "http://[::1]:3000", "*")
    assert [parse(text) for text in given] == ["https://chat.example", "http://[::1]:3000", "*"]
    for text in ("chat.example", "https://chat.example/app", "https://*.example"):
        with pytest.raises(ValueError, match="expected"):
            parse(text)


async def test_the_prompts_ids_and_logprobs_come_as_vllm_gives_them(door):
    def scored(request):
        return {"prompt_logprobs": [TokenLogprob(each, -2.0, [(9, -0.5)]) for each in request.prompt.token_ids[1:]]}

    door.fleet.first = scored
    asked = {"return_token_ids": True, "prompt_logprobs": 1}
    (choice,) = (await (await door.http.post(COMPLETIONS, json={"prompt": [5, 6, 9], **asked})).json())["choices"]
    assert door.fleet.requests[-1].sampling.prompt_logprobs == 1
    first, *others = choice["prompt_logprobs"]
    ranks = [{key: (score["logprob"], score["rank"]) for key, score in scores.items()} for scores in others]
    assert (choice["prompt_token_ids"], first) == ([5, 6, 9], None)
    assert ranks == [{"6": (-2.0, None), "9": (-0.5, 1)}, {"9": (-0.5, 1)}]
    messages = [{"role": "user", "content": "7" * 600}]
    whole = await (await chat(door, messages=messages, **asked)).json()
    head, *rest = await chunks(await chat(door, messages=messages, stream=True, **asked))
    assert whole["prompt_token_ids"] == head["prompt_token_ids"] == door.fleet.requests[-1].prompt.token_ids
    assert whole["prompt_logprobs"] == head["prompt_logprobs"]
    assert len(head["prompt_logprobs"]) == len(head["prompt_token_ids"])
    assert rest and not any("prompt_token_ids" in chunk for chunk in rest)


async def test_usage_needs_include_usage_and_a_null_prompt_is_a_missing_one(door):
    wanted = {"include_usage": False, "continuous_usage_stats": True}
    received = await chunks(await chat(door, stream=True, stream_options=wanted))
    assert received and not any("usage" in chunk for chunk in received)
    error = (await (await door.http.post(COMPLETIONS, json={"prompt": None})).json())["error"]
    assert (error["message"], error["param"]) == ("prompt is required", "prompt")


async def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_clients_match(door):
    with pytest.raises(openai.BadRequestError) as refusal:
        await door.sdk.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "7" * 5000}])
    assert "this model's maximum context length is 4096 tokens" in refusal.value.body["message"]  # LiteLLM, opencode
    assert "context_length_exceeded" in refusal.value.body["message"]  # LangChain
