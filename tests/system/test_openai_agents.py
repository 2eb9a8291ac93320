"""Tool loops of the openai client against real workers."""

import json

import openai
import pytest

from tests.support.agents import CITIES, MODEL, WEATHER_SCHEMA, assert_each_turn_hit, worker_dies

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


LOOPS = [chat_loop]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_turn_of_a_tool_loop_hits_the_cache_for_the_one_before(sdk, loop, streamed):
    arguments, counts = loop(sdk, f"{loop.__name__} {streamed}: what is the weather?", streamed=streamed)
    assert all(each["city"] in CITIES for each in arguments)
    assert_each_turn_hit(counts)


@pytest.mark.parametrize(("loop", "streamed"), [(chat_loop, True)])
def test_a_tool_loop_goes_on_unchanged_when_its_worker_dies(agents, sdk, loop, streamed):
    question = f"{loop.__name__} {streamed}: is it raining?"
    with worker_dies(agents):
        arguments, counts = loop(sdk, question, streamed=streamed)
    assert_each_turn_hit(counts)
    assert arguments == loop(sdk, question, streamed=streamed)[0]
