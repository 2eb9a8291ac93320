"""The official openai client against the four services."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from tokenizers import Tokenizer

from tests.support.models import EOS_TOKEN_ID, VOCAB_SIZE, reference_greedy, reference_logprobs, reference_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the openai package says of completions

HI = [{"role": "user", "content": "What is the weather?"}]
IDS = {"ignore_eos": True, "return_token_ids": True}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "東京"]
    days: int = pydantic.Field(ge=1, le=7)


@pytest.fixture(scope="module")
def sdk(stack):
    with openai.OpenAI(base_url=f"{stack.door.http_url}/v1", api_key="none", max_retries=0) as client:
        yield client
    stack.assert_clean()


@pytest.fixture(scope="module")
def tokenizer(stack):
    return Tokenizer.from_file(str(stack.model / "tokenizer.json"))


@pytest.fixture(scope="module")
def complete(sdk, stack):
    return lambda prompt, extra=None, **options: sdk.completions.create(
        model=str(stack.model), prompt=prompt, extra_body=extra, **options
    )


@pytest.fixture(scope="module")
def chat(sdk, stack):
    return lambda messages, extra=None, **options: sdk.chat.completions.create(
        model=str(stack.model), messages=messages, extra_body=extra, **options
    )


def test_completions_match_transformers_streamed_or_not(stack, complete, tokenizer):
    prompts = ["Once upon a time", "The quick brown fox"]
    encoded = [tokenizer.encode(prompt).ids for prompt in prompts]
    expected = [reference_greedy(stack.model, ids, 16) for ids in encoded]
    whole = complete(prompts, IDS, temperature=0)
    assert [choice.token_ids for choice in whole.choices] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, encoded)), 32)
    texts = ["", ""]
    for chunk in complete(encoded, IDS, temperature=0, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]


def test_chat_matches_transformers_streamed_or_not(stack, chat, tokenizer):
    prompt = tokenizer.encode("<|im_start|>user\nWhat is the weather?<|im_end|>\n<|im_start|>assistant\n").ids
    whole = chat(HI, IDS, temperature=0, max_completion_tokens=12, logprobs=True, top_logprobs=3).choices[0]
    assert (whole.token_ids, whole.finish_reason) == (reference_greedy(stack.model, prompt, 12), "length")
    best = reference_logprobs(stack.model, prompt + whole.token_ids)[len(prompt) - 1 : -1].topk(3).values
    got = [[top.logprob for top in entry.top_logprobs] for entry in whole.logprobs.content]
    torch.testing.assert_close(torch.tensor(got), best, atol=1e-3, rtol=0)
    parts = [{"role": "user", "content": [{"type": "text", "text": HI[0]["content"]}]}]
    chunks = chat(parts, IDS, temperature=0, max_tokens=12, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content


def test_a_two_turn_tool_loop(chat):
    tools = [openai.pydantic_function_tool(Weather)]
    named = {"type": "function", "function": {"name": "Weather"}}
    first = chat(HI, tools=tools, tool_choice=named, seed=1)
    (call,) = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, first.choices[0].message.content) == ("tool_calls", None)
    Weather.model_validate_json(call.function.arguments)

    chunks = chat(HI, tools=tools, tool_choice="required", parallel_tool_calls=False, seed=1, stream=True)
    parts = [part.function for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert (parts[0].name, "".join(part.arguments for part in parts)) == ("Weather", call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "rain " * 50}
    second = chat([*HI, first.choices[0].message, result], tools=tools, max_tokens=8, seed=1)
    assert second.choices[0].message.content and not second.choices[0].message.tool_calls
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + 50
    assert second.usage.prompt_tokens_details.cached_tokens > 0


def test_parsed_json(sdk, stack):
    reply = sdk.chat.completions.parse(model=str(stack.model), messages=HI, response_format=Weather, n=4)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Weather] * 4


def test_json_mode_regex_and_choice(chat, complete, tokenizer):
    brief = {tokenizer.token_to_id(brace): 100 for brace in "{}"}
    reply = chat(HI, response_format={"type": "json_object"}, logit_bias=brief, temperature=0, max_tokens=200)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    digits = complete("a", {"structured_outputs": {"regex": r"\d{3}-\d{2}"}}).choices[0]
    assert digits.text.replace("-", "").isdecimal() and (len(digits.text), digits.finish_reason) == (6, "stop")
    assert complete("a", {"guided_choice": ["yes", "no"]}).choices[0].text in ("yes", "no")


def test_bad_requests_leave_their_neighbour_unharmed(stack, complete):
    neighbour = complete([5, 6, 7], IDS, temperature=0, max_tokens=60, stream=True, extra_headers={"X-Request-Id": "a"})
    for prompt, options in [
        ([-1], {}),
        ([VOCAB_SIZE], {}),
        ([5] * 5000, {"stream": True}),
        ("a", {"logit_bias": {VOCAB_SIZE: 1}}),
        ("a", {"logprobs": 50_000}),
        ("a", {"extra": {"guided_regex": "("}}),
        ("a", {"extra": {"guided_regex": "a", "stop_token_ids": list(range(VOCAB_SIZE))}, "stream": True}),
    ]:
        with pytest.raises(openai.BadRequestError):
            complete(prompt, **options)
    token_ids = [token_id for chunk in neighbour for token_id in chunk.choices[0].token_ids]
    assert token_ids == reference_greedy(stack.model, [5, 6, 7], 60)


def test_the_first_token(complete):
    def outcome(extra=None, **options):
        reply = complete("Hello", extra, **options)
        return reply.usage.completion_tokens, reply.choices[0].finish_reason

    eos = {"logit_bias": {EOS_TOKEN_ID: 100}}
    assert outcome(**eos) == outcome(**eos, max_tokens=1) == (1, "stop")
    assert complete("Hello", {"skip_special_tokens": False}, **eos).choices[0].text == ""
    assert outcome({"min_tokens": 3}, **eos) == (4, "stop")
    assert outcome({"stop_token_ids": [70]}, logit_bias={70: 100}) == (1, "stop")
    for count in (0, 1, 2):
        assert outcome(IDS, **eos, max_tokens=count) == (count, "length")
    assert outcome({"guided_json": Weather.model_json_schema()}, max_tokens=1) == (1, "length")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(None, "é🌍 世界 END."), ("界 EN", "é🌍 世"), ("END!", "é🌍 世界 END."), (".!", "é🌍 世界 END.")],
)
def test_streamed_text_is_whole_characters_and_no_part_of_a_stop(complete, stop, expected):
    options = {"extra": {"guided_choice": ["é🌍 世界 END."]}, "stop": stop, "max_tokens": 50}
    assert complete("a", **options).choices[0].text == expected
    assert "".join(chunk.choices[0].text for chunk in complete("a", **options, stream=True)) == expected


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_whole_prompt_cold_and_cached(stack, complete, tokenizer, max_tokens):
    text = f"{max_tokens} The quick brown fox jumps over the lazy dog, 世界. " * 8
    prompt = tokenizer.encode(text).ids
    expected = reference_logprobs(stack.model, prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
    for _ in ("cold", "cached"):
        choice = complete(text, echo=True, logprobs=2, max_tokens=max_tokens).choices[0]
        scores = choice.logprobs
        assert choice.text.startswith(text) and len(scores.tokens) == len(prompt) + max_tokens
        assert scores.token_logprobs[0] is None and all(len(top) in (2, 3) for top in scores.top_logprobs[1:])
        assert scores.token_logprobs[1 : len(prompt)] == pytest.approx(expected, abs=1e-3)
        for token, offset in list(zip(scores.tokens, scores.text_offset, strict=True))[: len(prompt)]:
            assert token.startswith("bytes:") or text.startswith(token, offset)
        complete(text, max_tokens=1)
    assert complete(text, max_tokens=1).usage.prompt_tokens_details.cached_tokens > len(prompt) // 2


def test_a_seed_repeats_alone_and_under_load_and_choices_differ(complete):
    def draw(seed, n=4):
        return [tuple(choice.token_ids) for choice in complete("Hello", IDS, seed=seed, n=n).choices]

    alone = draw(7)
    with ThreadPoolExecutor(6) as pool:
        loaded = list(pool.map(draw, [7, 8, None, 7, None, -1]))
    assert loaded[0] == loaded[3] == alone and draw(7, n=1) == alone[:1]
    assert len({choice for choices in loaded for choice in choices}) == 20


def test_a_salt_keeps_caches_apart_and_usage_names_the_tiers(complete):
    def cached(salt):
        details = complete(list(range(100, 200)), {"cache_salt": salt}).usage.prompt_tokens_details
        return details.cached_tokens, {tier: count for tier, count in details.sources.items() if count}

    cold, warm = (0, {"computed": 100}), (96, {"device": 96, "computed": 4})
    assert [cached("one"), cached("two"), cached("one")] == [cold, cold, warm]


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings_match_transformers(sdk, stack, tokenizer, encoding):
    texts = ["a", "Once upon a time there was a small server. " * 9]
    reply = sdk.embeddings.create(model=str(stack.model), input=texts, encoding_format=encoding)
    encoded = [tokenizer.encode(text).ids for text in texts]
    for item, ids in zip(reply.data, encoded, strict=True):
        with torch.no_grad():
            state = reference_model(stack.model).model(torch.tensor([ids])).last_hidden_state[0, -1]
        torch.testing.assert_close(torch.tensor(item.embedding), state / state.norm(), atol=1e-4, rtol=0)
    assert reply.usage.prompt_tokens == sum(map(len, encoded))
