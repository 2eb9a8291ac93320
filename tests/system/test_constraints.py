"""Schemas, token filters and thinking budgets through real processes, with drafts, preemption and a worker's death."""

import json

import jsonschema
import openai
import pytest

from kvrelay import Client
from tests.support.formats import TEMPLATES
from tests.support.models import tiny_model
from tests.support.stack import Stack

SCHEMA = {
    "type": "object",
    "properties": {"body": {"enum": ["Zürich", "b"]}, "title": {"type": "string", "pattern": "^[a-z]{2}$"}},
    "required": ["title"],
    "additionalProperties": False,
}
HI = [{"role": "user", "content": "Hi"}]
THINKING = {
    "prompt": [*HI, {"role": "assistant", "content": "<think>\nWell"}],
    "continue_final_message": True,
    "temperature": 1,
    "seed": 1,
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    arguments = {
        "worker_args": ["--kv-cache-tokens", 1024, "--speculative", "ngram"],
        "door_args": ["--chat-template", TEMPLATES["hermes"] + "{# <think> #}"],
    }
    with Stack(tiny_model(), tmp_path_factory.mktemp("constraints"), prefill=0, decode=2, **arguments) as stack:
        yield stack


def test_a_schema_goes_on_from_a_continued_turn_and_reports_what_it_leaves_out(stack):
    schema = SCHEMA | {"$dynamicRef": "#other"}
    prefix = '{\n  "title": "a'
    with openai.OpenAI(base_url=stack.door.http_url + "/v1", api_key="none", max_retries=0) as sdk:

        def ask(prefix, strict=False):
            return sdk.chat.completions.with_raw_response.create(
                model=sdk.models.list().data[0].id,
                messages=[*HI, {"role": "assistant", "content": prefix}],
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "s", "schema": schema, "strict": strict},
                },
                extra_body={"continue_final_message": True},
            )

        reply = ask(prefix)
        assert reply.headers["x-kvrelay-ignored"] == "response_format:$dynamicRef"
        jsonschema.validate(json.loads(prefix + reply.parse().choices[0].message.content), SCHEMA)
        with pytest.raises(openai.BadRequestError, match="dynamicRef"):
            ask(prefix, strict=True)
        with pytest.raises(openai.BadRequestError, match="continued turn"):
            ask('{"title": 1')


def test_a_budget_ends_the_thinking_and_a_grammar_takes_over(stack):
    with Client(stack.door.address) as client:
        for answer in client.sample(n=4, json_schema=SCHEMA, thinking_budget=5, max_tokens=200, **THINKING):
            assert answer.reasoning_content and answer.finish_reason == "stop"
            jsonschema.validate(json.loads(answer.text), SCHEMA)
        lark = 'start: DIGIT "+" DIGIT\nDIGIT: /[0-9]/'
        assert client.generate(lark=lark, thinking_budget=0, **THINKING).text[1] == "+"


def test_filters_give_the_same_tokens_through_preemption_and_a_workers_death(stack):
    with Client(stack.door.address) as client:
        letters = [client.tokenize(letter, add_special_tokens=False)[0] for letter in "xqz"]
        options = {"allowed_token_ids": letters, "bad_words": ["xq"], "thinking_budget": 150}
        options |= THINKING | {"max_tokens": 200}
        for answer in client.sample(n=32, **options):
            assert len(answer.reasoning_content) == 150 and answer.text and set(answer.text) <= set("xqz")
            assert "xq" not in answer.reasoning_content and "xq" not in answer.text
        assert sum(worker.metric("kvrelay_retractions_total") for worker in stack.decodes) > 0
        assert sum(worker.metric("kvrelay_draft_tokens_total", result="accepted") for worker in stack.decodes) > 0

        options |= {"thinking_budget": 800, "max_tokens": 850}
        undisturbed = client.generate(**options)
        before = [worker.metric("kvrelay_generation_tokens_total") for worker in stack.decodes]
        stream = client.stream(**options)
        token_ids = list(next(stream).token_ids)
        for worker, count in zip(stack.decodes, before, strict=True):
            if worker.metric("kvrelay_generation_tokens_total") > count:
                worker.kill()
                break
        token_ids += [token_id for part in stream for token_id in part.token_ids]
        assert token_ids == undisturbed.token_ids
        assert stack.door.metric("kvrelay_failovers_total") > 0
