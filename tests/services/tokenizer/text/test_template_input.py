"""Conversations that agents send, on templates that are as particular as real ones."""

import json

import pytest

from kvrelay.services.tokenizer.job import Chat, Message, Tool, ToolCall
from kvrelay.services.tokenizer.text.chat_checks import check_chat
from kvrelay.services.tokenizer.text.formats.reasoning import Thinking
from kvrelay.services.tokenizer.text.templates import ChatTemplate
from kvrelay.shared.errors import RequestError
from tests.support.formats import TEMPLATES, template

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
ALTERNATING = (
    "{% for m in messages if m.role not in ('system', 'tool') and not m.tool_calls %}"
    "{{ raise_exception('roles must alternate') if (m.role == 'user') != loop.index is odd }}{% endfor %}"
)
ONE_SYSTEM = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('system comes first') }}{% endfor %}"

TOOLS = [Tool("f")]
QUESTION, RESULT = Message("user", "Q"), Message("tool", "R", tool_call_id="a")
CALL = Message("assistant", tool_calls=[ToolCall(0, "a", "f", "{}")])


def render(source, *messages, **chat):
    return ChatTemplate(source, {}, "auto").render(Chat(list(messages), **chat))


def test_a_user_may_follow_a_result_where_roles_must_alternate():
    again = Message("user", "Again")
    spelled = render(ALTERNATING + PLAIN, QUESTION, CALL, RESULT, again, tools=TOOLS)
    assert spelled.endswith("[user]<tool_response>\nR\n</tool_response>\n\nAgain[assistant]")
    native = render(ALTERNATING + TEMPLATES["mistral"], QUESTION, CALL, RESULT, again, tools=TOOLS)
    assert "tool: R<|im_end|><|im_start|>assistant: Done.<|im_end|><|im_start|>user: Again" in native


def test_turns_of_one_role_are_merged_only_where_they_must_be():
    turns = [QUESTION, QUESTION, Message("assistant"), QUESTION]
    assert render(ALTERNATING + PLAIN, *turns) == "[user]Q\n\nQ\n\nQ[assistant]"
    assert render(PLAIN, *turns) == "[user]Q[user]Q[assistant][user]Q[assistant]"


@pytest.mark.parametrize(
    "source",
    [
        ONE_SYSTEM + PLAIN,
        PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]"),
        PLAIN.replace("in messages", "in messages | sort(attribute='role', reverse=True) if m.role == 'system'")
        .replace("{{ '[assistant]' if add_generation_prompt }}", "")
        + PLAIN.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["refuses", "drops", "moves"],
)  # fmt: skip
def test_a_later_system_message_stays_in_its_place(source):
    turns = [Message("system", "S"), Message("developer", "D"), QUESTION, Message("assistant", "A")]
    later = [Message("developer", "L"), QUESTION]
    assert render(source, *turns, *later) == "[system]S\n\nD[user]Q[assistant]A[user]L\n\nQ[assistant]"
    assert render(PLAIN, *turns, *later) == "[system]S[system]D[user]Q[assistant]A[system]L[user]Q[assistant]"


def test_a_system_message_does_not_part_a_call_from_its_result():
    text = render(ONE_SYSTEM + TEMPLATES["hermes"], QUESTION, CALL, Message("system", "L"), RESULT, tools=TOOLS)
    assert "</tool_call><|im_end|><|im_start|>tool: R<|im_end|><|im_start|>user: L" in text


def test_the_system_message_outlives_a_result():
    source = "{% set messages = messages[(messages[0].role == 'system' and messages[-1].role == 'tool') | int:] %}"
    text = render(source + TEMPLATES["mistral list"], Message("system", "S"), QUESTION, CALL, RESULT, tools=TOOLS)
    assert "user: S\n\nQ" in text


def test_a_template_that_writes_calls_and_lists_no_tools_is_told_of_them():
    source = TEMPLATES["deepseek v3.1"].replace("{% if tools %}Tools: {{ tools | tojson }}{% endif %}", "")
    text = render(source, QUESTION, CALL, RESULT, tools=TOOLS)
    assert '{"name": "f"}' in text and "tool: R" in text and "<tool_call>" not in text


def test_a_template_that_needs_a_description_gets_an_empty_one():
    assert render(
        "{% for t in tools or [] %}{{ '(' + t.function.description }}){% endfor %}" + PLAIN, QUESTION, tools=TOOLS
    ).startswith("()")


@pytest.mark.parametrize(
    ("fails", "shown"),
    [
        (
            "'' + x.type | default('')",
            {"enum": ["a", None], "default": None, "anyOf": [{"type": "string"}, {"type": "null"}]},
        ),
        ("'' + x.default | default('')", {"type": ["string", "null"], "enum": ["a", None], "default": "null"}),
        ("''", {"type": ["string", "null"], "enum": ["a", None], "default": None}),
    ],
)
def test_a_schema_is_respelled_only_for_a_template_that_fails_on_it(fails, shown):
    source = (
        "{% for t in tools or [] %}{% set x = t.function.parameters.properties.x %}{% set _ = FAILS %}{{ x | tojson }}"
    )
    schema = {"properties": {"x": {"type": ["string", "null"], "enum": ["a", None], "default": None}}}
    text = render(source.replace("FAILS", fails) + "{% endfor %}" + PLAIN, QUESTION, tools=[Tool("f", "", schema)])
    assert text.startswith(json.dumps(shown))


@pytest.mark.parametrize("name", TEMPLATES)
def test_past_calls_that_are_custom_or_cut_short_are_rendered(name):
    calls = [ToolCall(0, "a", "c", "free text", is_custom=True), ToolCall(1, "b", "f", '{"cut": "sho')]
    text = template(name).render(Chat([QUESTION, Message("assistant", tool_calls=calls)]))
    assert "input" in text and "free text" in text and "sho" in text


def effort_template(check):
    return (
        "{% set e = reasoning_effort | default('') %}{{ raise_exception('no') if e and " + check + " }}{{ e }}." + PLAIN
    )


@pytest.mark.parametrize(
    ("source", "settings", "start"),
    [
        ("{{ enable_thinking }}" + PLAIN, {"thinking": False}, "False["),
        ("{{ enable_thinking }}" + PLAIN, {}, "["),
        ("{{ enable_thinking }}" + PLAIN, {"thinking": False, "template_kwargs": {"enable_thinking": True}}, "True["),
        ("{{ 'on' if thinking }}" + PLAIN, {"thinking": True}, "on["),
        ("{{ 'on' if thinking }}" + PLAIN, {"template_kwargs": {"enable_thinking": True}}, "on["),
        (effort_template("false"), {"thinking": True, "reasoning_effort": "minimal"}, "minimal."),
        (effort_template("e not in ['low', 'xhigh']"), {"thinking": True, "reasoning_effort": "high"}, "xhigh."),
        (effort_template("e not in ['low', 'xhigh']"), {"thinking": True}, "."),
        (effort_template("e not in ['none', 'high']"), {"thinking": True}, "high."),
        (effort_template("e not in ['none', 'high']"), {"thinking": False}, "none."),
        (TEMPLATES["harmony"], {"thinking": True, "reasoning_effort": "max"}, "Effort: high"),
        (TEMPLATES["harmony"], {"thinking": False}, "Effort: low"),
    ],
)
def test_thinking_reaches_the_template_in_its_own_spelling(source, settings, start):
    assert render(source, QUESTION, **settings).startswith(start)


def test_a_turn_that_did_not_think_keeps_the_empty_tags_of_its_prompt():
    source = TEMPLATES["hermes"].replace("{{ m.reasoning_content }}", "{{ m.reasoning_content | trim }}")
    source += "{{ '<think>\\n\\n</think>\\n\\n' if add_generation_prompt and enable_thinking is false }}"
    first = render(source, QUESTION, tools=TOOLS, thinking=False)
    assert render(source, QUESTION, CALL, RESULT, tools=TOOLS, thinking=False).startswith(first + "<tool_call>")
    thought = Message("assistant", "<think>a</think>b")
    assert render(source, QUESTION, thought, add_generation_prompt=False, thinking=False).count("<think>") == 1


def test_gemmas_reply_keeps_the_empty_channel_of_its_prompt_until_the_next_question():
    empty = "<|channel>thought\n<channel|>"
    source = TEMPLATES["gemma4"] + "{{ " + json.dumps(empty) + " if add_generation_prompt and not enable_thinking }}"
    first = render(source, QUESTION, tools=TOOLS)
    assert render(source, QUESTION, CALL, RESULT, tools=TOOLS).startswith(first + "<|tool_call>call:f{}")
    assert empty not in render(source, QUESTION, CALL, RESULT, tools=TOOLS, thinking=True)
    assert render(source, QUESTION, CALL, RESULT, QUESTION, tools=TOOLS).count(empty) == 1


def test_a_template_that_fails_without_tools_keeps_its_system_turn():
    source = "{% for tool in tools %}{% endfor %}{{ raise_exception('no tools') if not tools }}" + PLAIN
    assert render(source, Message("system", "S"), QUESTION, tools=TOOLS) == "[system]S[user]Q[assistant]"


@pytest.mark.parametrize(
    ("name", "final", "end", "state", "written"),
    [
        ("hermes", {"content": "<think>\nSo "}, "assistant: <think>\nSo ", Thinking.OPEN, "So"),
        ("hermes", {"reasoning_content": "So "}, "assistant: <think>\nSo ", Thinking.OPEN, "So"),
        ("hermes", {"content": '<think>a</think>\n\n{"a"'}, '</think>\n\n{"a"', Thinking.OFF, '{"a"'),
        ("hermes", {"content": '{"a": ', "reasoning_content": "a"}, '</think>\n\n{"a": ', Thinking.OFF, '{"a": '),
        ("mistral", {"reasoning_content": "So"}, "assistant: [THINK]So", Thinking.OPEN, "So"),
        ("harmony", {"reasoning_content": "So"}, "assistant<|channel|>analysis<|message|>So", Thinking.OPEN, "So"),
        ("harmony", {"content": "So"}, "assistant<|channel|>final<|message|>So", Thinking.OFF, "So"),
    ],
)
def test_a_continued_turn_starts_where_it_stands(name, final, end, state, written):
    text, turn = template(name).prompt(Chat([QUESTION, Message("assistant", **final)], continue_final_message=True))
    assert text.endswith(end) and (turn.thinking, turn.written) == (state, written)


def test_thinking_that_the_template_opens_is_not_opened_twice():
    source = TEMPLATES["hermes"] + "{{ '<think>\\n' if add_generation_prompt }}"
    chat = Chat([QUESTION, Message("assistant", "<think>\nSo")], continue_final_message=True)
    assert ChatTemplate(source, {}, "auto").prompt(chat)[0].endswith("assistant: <think>\nSo")


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"allowed_tools": frozenset(["g"])}, "'g', which is not among tools"),
        ({"allowed_tools": frozenset(), "tool_choice": "required"}, "allows no tool"),
        ({"allowed_tools": frozenset(), "required_tool": "f"}, "does not allow it"),
    ],
)
def test_allowed_tools_are_checked(choice, reason):
    with pytest.raises(RequestError, match=reason):
        check_chat(Chat([QUESTION], TOOLS, **choice))
