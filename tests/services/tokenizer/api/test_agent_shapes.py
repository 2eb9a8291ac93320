"""Requests in the shapes that opencode and Claude Code send, in the middle of a tool loop.

The texts and tools are made up. The fields follow opencode's source, and public reports of Claude Code's requests.
"""

import pytest

from kvrelay.services.tokenizer.ignored import HEADER
from tests.support.agents import THINKING_TEMPLATE, last_prompt, written_call
from tests.support.scripted_door import scripted_door

CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"path": {"type": "string"}, "limit": {"type": "integer", "maximum": 2**53 - 1}},
    "required": ["path"],
    "additionalProperties": False,
}
CHAT = {
    "model": "tiny",
    "max_tokens": 32000,
    "temperature": 0.55,
    "top_p": 1,
    "stream": True,
    "stream_options": {"include_usage": True},
    "tool_choice": "auto",
    "tools": [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": "You edit code."},
        {"role": "system", "content": "The folder is /app."},
        {"role": "user", "content": [{"type": "text", "text": "Fix it."}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Look first.",
            "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "x = 1"},
    ],
}
MESSAGES = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 32000,
    "stream": True,
    "thinking": {"type": "enabled", "budget_tokens": 16000},
    "tool_choice": {"type": "auto"},
    "tools": [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}],
    "system": [{"type": "text", "text": "You edit code."} | CACHED, {"type": "text", "text": "The folder is /app."}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Fix it."}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look first.", "signature": "c2ln"},
                {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "x = 1"} | CACHED]},
    ],
}
RESPONSES = {
    "model": "tiny",
    "max_output_tokens": 32000,
    "stream": True,
    "store": False,
    "prompt_cache_key": "s1",
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "tools": [{"type": "function", "name": "read", "description": "Reads.", "parameters": SCHEMA}],
    "input": [
        {"role": "system", "content": "You edit code.\nThe folder is /app."},
        {"role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
        {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"path":"a"}'},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Look first."}]},
        {"type": "function_call_output", "call_id": "c1", "output": "x = 1"},
    ],
}
ENDINGS = {
    "/v1/chat/completions": '"finish_reason":"tool_calls"',
    "/v1/messages": '"stop_reason":"tool_use"',
    "/v1/responses": "event: response.completed",
}
MARKS = {"system[].cache_control", "messages[].content[].cache_control"}
# Each has its route, its body, and what is ignored beside the max_tokens that is clamped. The template has no efforts.
SHAPES = {
    "opencode, any model": ("/v1/chat/completions", CHAT, set()),
    "opencode, a GPT's name": (
        "/v1/chat/completions",
        CHAT | {"reasoning_effort": "medium", "store": False, "textVerbosity": "low", "promptCacheKey": "s1"},
        {"textVerbosity", "promptCacheKey", "reasoning_effort"},
    ),
    "opencode, a Claude's name through OpenRouter's provider": (
        "/v1/chat/completions",
        CHAT
        | {"usage": {"include": True}, "reasoning": {"effort": "high"}}
        | {"messages": [message | CACHED for message in CHAT["messages"]]},
        {"usage", "messages[].cache_control", "reasoning_effort"},
    ),
    "opencode, Anthropic's provider": ("/v1/messages", MESSAGES, MARKS),
    "opencode, OpenAI's provider": (
        "/v1/responses",
        RESPONSES,
        {"reasoning.summary", "text.verbosity", "reasoning_effort"},
    ),
    "Claude Code": (
        "/v1/messages?beta=true",
        MESSAGES
        | {
            "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=0a1b2;"}, *MESSAGES["system"]],
            "messages": [*MESSAGES["messages"], {"role": "system", "content": "The plan is empty."}],
            "tools": [MESSAGES["tools"][0] | {"defer_loading": True}],
            "metadata": {"user_id": "someone"},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        },
        MARKS | {"context_management", "tools[].defer_loading", "reasoning_effort"},
    ),
}


@pytest.mark.parametrize("name", SHAPES)
async def test_the_whole_conversation_reaches_the_model_and_its_call_comes_back(name):
    route, body, ignored = SHAPES[name]
    async with scripted_door(THINKING_TEMPLATE, model_alias=("claude-*",), clamp_max_tokens=True) as door:
        door.fleet.say(written_call("read", path="b"), group=1000)
        response = await door.http.post(route, json=body)
        events = await response.text()
        assert response.status == 200, events
        assert set(response.headers[HEADER].split(", ")) == ignored | {"max_tokens"}
        assert '"name":"read"' in events
        assert ENDINGS[route.partition("?")[0]] in events
        prompt = last_prompt(door)
        past = ("You edit code.", "/app.", "Fix it.", "Look first.", written_call("read", path="a"), "x = 1")
        assert all(text in prompt for text in past) and "billing" not in prompt
