"""Stops and thinking through a whole front door."""

import pytest

from tests.support.formats import TEMPLATES
from tests.support.scripted_door import scripted_door

QUESTION = [{"role": "user", "content": "Go."}]
THOUGHT = "<think>\nQuestion one.\n</think>"


@pytest.mark.parametrize("group", [1, 1000])
@pytest.mark.parametrize(("include", "content"), [(False, "Yes. "), (True, "Yes. Question")])
async def test_stops_apply_to_the_answer_and_thinking_is_counted(group, include, content):
    async with scripted_door(TEMPLATES["hermes"]) as door:
        door.fleet.say(f"{THOUGHT}\n\nYes. Question two.", group=group)
        extra = {"include_stop_str_in_output": include}
        reply = await door.sdk.chat.completions.create(
            model="tiny", messages=QUESTION, stop="Question", extra_body=extra
        )
        (thought,) = door.pipeline.model.vocabulary.encode([THOUGHT], add_special_tokens=False)
        (opener,) = door.pipeline.model.vocabulary.encode(["<think>"], add_special_tokens=False)
    (choice,) = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Question one.", content)
    assert choice.finish_reason == "stop"
    # An opener that takes several tokens is known for one only at the last of them.
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(thought) - len(opener) + 1


async def test_a_stop_string_does_not_cut_a_call():
    tools = [{"type": "function", "function": {"name": "f"}}]
    async with scripted_door(TEMPLATES["qwen_xml"]) as door:
        door.fleet.say("So E<tool_call>\n<function=f>\n<parameter=a>\nEND\n</parameter>\n</function>\n</tool_call>")
        reply = await door.sdk.chat.completions.create(model="tiny", messages=QUESTION, tools=tools, stop="END")
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("So E", "tool_calls")
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"a": "END"}']


async def test_a_completion_can_include_its_stop_string():
    async with scripted_door() as door:
        door.fleet.say("one, two, three")
        extra = {"include_stop_str_in_output": True}
        reply = await door.sdk.completions.create(model="tiny", prompt="Count", stop=["wo,"], extra_body=extra)
    assert reply.choices[0].text == "one, two,"


async def test_a_call_that_the_prompt_began_is_given_whole():
    begun = {"role": "assistant", "content": '<tool_call>\n{"name": "f", "arguments": {"a": '}
    tools = [{"type": "function", "function": {"name": "f"}}]
    async with scripted_door(TEMPLATES["hermes"]) as door:
        door.fleet.say("1}}\n</tool_call>")
        extra = {"continue_final_message": True}
        reply = await door.sdk.chat.completions.create(
            model="tiny", messages=[*QUESTION, begun], tools=tools, n=2, extra_body=extra
        )
    assert [choice.message.tool_calls[0].function.arguments for choice in reply.choices] == ['{"a": 1}'] * 2


async def test_an_effort_that_the_template_cannot_follow_is_reported():
    for name, reported in [("hermes", "reasoning_effort"), ("harmony", None)]:
        async with scripted_door(TEMPLATES[name]) as door:
            create = door.sdk.chat.completions.with_raw_response.create
            reply = await create(model="tiny", messages=QUESTION, reasoning_effort="low")
        assert reply.headers.get("x-kvrelay-ignored") == reported
