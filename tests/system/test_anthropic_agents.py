"""Tool loops of the anthropic client against real workers."""

import secrets

import anthropic
import pytest

from tests.support.agents import CITIES, MODEL, WEATHER_SCHEMA, assert_each_turn_hit, worker_dies

FORCED = {
    "model": MODEL,
    "max_tokens": 200,
    "tools": [{"name": "weather", "input_schema": WEATHER_SCHEMA}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "extra_body": {"temperature": 0},
}


@pytest.fixture(scope="module")
def sdk(agents):
    with anthropic.Anthropic(base_url=agents.door.http_url, api_key="none", max_retries=0) as client:
        yield client
    agents.assert_clean()


def tool_loop(sdk, question, *, streamed):
    """Three turns, each with a new billing header. Returns their inputs, and their prompt tokens and cached tokens."""
    messages, inputs, counts = [{"role": "user", "content": question}], [], []
    for turn in range(3):
        texts = (f"x-anthropic-billing-header: cc_entrypoint=cli; cch={secrets.token_hex(3)};", "You tell the weather.")
        fields = FORCED | {"system": [{"type": "text", "text": text} for text in texts], "messages": messages}
        if streamed:
            with sdk.messages.stream(**fields) as stream:
                message = stream.get_final_message()
        else:
            message = sdk.messages.create(**fields)
        assert message.stop_reason == "tool_use"
        call, usage = message.content[-1], message.usage
        result = {"type": "tool_result", "tool_use_id": call.id, "content": f"{turn}°C"}
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        inputs.append(call.input)
        counts.append((usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens))
    return inputs, counts


@pytest.mark.parametrize("streamed", [False, True])
def test_each_turn_of_a_tool_loop_hits_the_cache_for_the_one_before(sdk, streamed):
    inputs, counts = tool_loop(sdk, f"{streamed}: what is the weather?", streamed=streamed)
    assert all(each["city"] in CITIES for each in inputs)
    assert_each_turn_hit(counts)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_goes_on_unchanged_when_its_worker_dies(agents, sdk, streamed):
    question = f"{streamed}: is it raining?"
    with worker_dies(agents):
        inputs, counts = tool_loop(sdk, question, streamed=streamed)
    assert_each_turn_hit(counts)
    assert inputs == tool_loop(sdk, question, streamed=streamed)[0]
