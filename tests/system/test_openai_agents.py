"""Tool loops of the openai client against real workers."""

import json

import openai
import pytest

from tests.support.agents import CITIES, MODEL, WEATHER_SCHEMA, assert_each_turn_hit, worker_dies
from tests.support.programs import wait_until
from tests.support.stack import PAGE_SIZE

WEATHER = {"name": "weather", "parameters": WEATHER_SCHEMA}
FORCED = {"model": MODEL, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}


@pytest.fixture(scope="module")
def sdk(agents):
    with openai.OpenAI(base_url=f"{agents.door.http_url}/v1", api_key="none", max_retries=0) as client:
        yield client
    agents.assert_clean()


def chat_loop(sdk, question, *, streamed):
    """Three turns. Returns each one's arguments, and each one's prompt tokens and cached tokens."""
    messages, arguments, counts = [{"role": "user", "content": question}], [], []
    for turn in range(3):
        fields = FORCED | {"messages": messages, "tools": [{"type": "function", "function": WEATHER}]}
        if streamed:
            with sdk.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                completion = stream.get_final_completion()
        else:
            completion = sdk.chat.completions.create(**fields)
        (call,) = completion.choices[0].message.tool_calls
        messages += [completion.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": f"{turn}°C"}]
        arguments.append(json.loads(call.function.arguments))
        counts.append((completion.usage.prompt_tokens, completion.usage.prompt_tokens_details.cached_tokens))
    return arguments, counts


def responses_loop(sdk, question, *, streamed, chained=False):
    """As `chat_loop`. If `chained`, each turn names the response before, rather than send the conversation again."""
    items, previous_id, arguments, counts = [{"role": "user", "content": question}], None, [], []
    for turn in range(3):
        fields = FORCED | {"input": items, "tools": [{"type": "function", **WEATHER}], "store": chained}
        if streamed:
            with sdk.responses.stream(**fields, previous_response_id=previous_id) as stream:
                response = stream.get_final_response()
        else:
            response = sdk.responses.create(**fields, previous_response_id=previous_id)
        (call,) = response.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": f"{turn}°C"}
        items, previous_id = ([result], response.id) if chained else ([*items, call, result], None)
        arguments.append(json.loads(call.arguments))
        counts.append((response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens))
    return arguments, counts


def chained_loop(sdk, question, *, streamed):
    return responses_loop(sdk, question, streamed=streamed, chained=True)


LOOPS = [chat_loop, responses_loop, chained_loop]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_turn_of_a_tool_loop_hits_the_cache_for_the_one_before(sdk, loop, streamed):
    arguments, counts = loop(sdk, f"{loop.__name__} {streamed}: what is the weather?", streamed=streamed)
    assert all(each["city"] in CITIES for each in arguments)
    assert_each_turn_hit(counts)


@pytest.mark.parametrize(("loop", "streamed"), [(chat_loop, False), (chained_loop, True)])
def test_a_tool_loop_goes_on_unchanged_when_its_worker_dies(agents, sdk, loop, streamed):
    question = f"{loop.__name__} {streamed}: is it raining?"
    with worker_dies(agents):
        arguments, counts = loop(sdk, question, streamed=streamed)
    assert_each_turn_hit(counts)
    assert arguments == loop(sdk, question, streamed=streamed)[0]


def test_chat_and_responses_share_their_pages_and_a_flush_spares_a_stored_response(agents, sdk):
    question = "Is it snowing in Oslo?"
    _, chat_counts = chat_loop(sdk, question, streamed=False)
    _, counts = responses_loop(sdk, question, streamed=False)
    assert counts == [(prompt, (prompt - 1) // PAGE_SIZE * PAGE_SIZE) for prompt, _ in chat_counts]

    response = sdk.responses.create(model=MODEL, input=question, max_output_tokens=4, background=True)
    wait_until(lambda: sdk.responses.retrieve(response.id).usage, "the response to end")
    sdk.post(f"{agents.door.http_url}/admin/flush", body={"tier": "all"}, cast_to=object)
    assert sdk.responses.retrieve(response.id).usage.output_tokens == 4
