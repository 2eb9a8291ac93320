"""Requests in the shapes that Codex sends (`ResponsesApiRequest`, `ResponseItem` and `ToolSpec` in its source).

The texts, the schemas and the grammar were written for these tests.
"""

import json

import pytest

from tests.support.agents import THINKING_TEMPLATE, last_prompt, written_call
from tests.support.formats import TEMPLATES
from tests.support.responses import checked_events, create
from tests.support.scripted_door import scripted_door

EDIT_GRAMMAR = """start: "EDIT " path LF change+ "END" LF?
path: /(.+)/
change: ("+" | "-") /(.*)/ LF -> line

%import common.LF
"""
EDIT = 'EDIT a.py\n-\tx = "é"\n+  y = 2 \nEND'


def function(name, **properties):
    schema = {"type": "object", "properties": properties, "required": [*properties][:1], "additionalProperties": False}
    return {"type": "function", "name": name, "description": "Does it.", "strict": False, "parameters": schema}


TOOLS = [
    function("exec_command", cmd={"type": "string"}, yield_time_ms={"type": "number"}),
    {
        "type": "custom",
        "name": "apply_patch",
        "description": "Edits a file.",
        "format": {"type": "grammar", "syntax": "lark", "definition": EDIT_GRAMMAR},
    },
    {"type": "namespace", "name": "mcp__docs", "description": "", "tools": [function("find", q={"type": "string"})]},
    {"type": "web_search", "external_web_access": False, "search_content_types": ["text"]},
    {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}},
    {"type": "image_generation", "output_format": "png"},
    {"type": "local_shell"},
]
REQUEST = {
    "model": "tiny",
    "instructions": "You edit code.",
    "tools": TOOLS,
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "0199-thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
}


def message(role, *texts):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}


OPENING = [
    message("developer", "You may write in /repo.", "Ask before using the network."),
    message("user", "<environment>/repo</environment>"),
    message("user", "Rename x."),
]


def as_codex_keeps(item):
    """Older releases drop the id and the status, and all drop what their types lack."""
    kept = {name: value for name, value in item.items() if name not in ("id", "status")}
    if item["type"] == "message":
        kept["content"] = [{"type": "output_text", "text": part["text"]} for part in item["content"]]
    return kept | {"internal_chat_message_metadata_passthrough": {"turn_id": "1"}}


async def test_a_session_goes_from_turn_to_turn_and_each_prompt_continues_the_last():
    script = [
        "<think>Look first.</think>Looking." + written_call("exec_command", cmd="cat a.py"),
        written_call("mcp__docs.find", q="x"),
        "<think>Edit.</think>" + written_call("apply_patch", input=EDIT),
        "Done.",
    ]
    items, expected_start, calls = list(OPENING), "", []
    async with scripted_door(THINKING_TEMPLATE) as door:
        for written in script:
            door.fleet.say(written, group=5)
            response = await create(door, **REQUEST, input=items)
            assert last_prompt(door).startswith(expected_start)
            expected_start = last_prompt(door) + written
            items += map(as_codex_keeps, response["output"])
            if call_id := (last := response["output"][-1]).get("call_id"):
                calls.append((last.get("namespace"), last["name"], last.get("input") or json.loads(last["arguments"])))
                items.append({"type": f"{last['type']}_output", "call_id": call_id, "output": "Exit code: 0"})
    assert calls == [
        (None, "exec_command", {"cmd": "cat a.py"}),
        ("mcp__docs", "find", {"q": "x"}),
        (None, "apply_patch", EDIT),
    ]


@pytest.mark.parametrize("name", TEMPLATES)
async def test_a_resumed_session_is_served_in_every_format(name):
    history = [
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "x"}},
        {"type": "local_shell_call", "call_id": "c0", "status": "completed", "action": {"command": ["ls"]}},
        {"type": "tool_search_call", "call_id": "c1", "execution": "client", "arguments": {"query": "x"}},
        {"type": "tool_search_output", "call_id": "c1", "status": "completed", "execution": "client", "tools": []},
        {"type": "custom_tool_call", "status": "completed", "call_id": "c2", "name": "apply_patch", "input": EDIT},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "Edited."}]},
        {"type": "message", "role": "assistant", "phase": "final_answer", "content": []},
        message("developer", "The network is now allowed."),
        message("user", "Sum it up."),
    ]
    schema = {"type": "object", "properties": {"summary": {"type": "string"}}, "required": ["summary"]}
    form = {"type": "json_schema", "strict": True, "name": "codex_output_schema", "schema": schema}
    body = REQUEST | {"input": OPENING + history, "reasoning": None, "text": {"format": form}}
    async with scripted_door(TEMPLATES[name]) as door, door.http.post("/v1/responses", json=body) as reply:
        assert reply.status == 200, await reply.text()
        assert checked_events(await reply.read())[-1]["type"] == "response.completed"
        prompt = last_prompt(door)
    assert all(text in prompt for text in ("You may write", "y = 2", "Edited.", "now allowed", "mcp__docs.find"))
    assert {"tools:web_search", "tools:local_shell", "input:tool_search_call", "input[].encrypted_content"} < set(
        reply.headers["x-kvrelay-ignored"].split(", ")
    )
