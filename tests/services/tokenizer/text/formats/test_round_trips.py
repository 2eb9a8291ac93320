"""In every format, a turn as the template writes it parses back, fits the grammar, and renders as the same text."""

import dataclasses
import itertools
import json
import re

import jsonschema
import pytest

from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.services.tokenizer.job import Chat, Constraint, ConstraintKind, Message, Tool, ToolCall
from kvrelay.services.tokenizer.settings import TokenizerSettings
from kvrelay.services.tokenizer.text.formats.reasoning import Thinking
from kvrelay.services.tokenizer.text.formats.registry import FORMATS
from kvrelay.services.tokenizer.text.formats.tagged import TaggedFormat
from kvrelay.services.tokenizer.text.formats.turn import Turn
from kvrelay.services.tokenizer.text.templates import ChatTemplate
from kvrelay.shared.errors import RequestError
from tests.support.formats import END, TEMPLATES, Markers, language, parse, parse_every_way, template
from tests.support.models import CHAT_TEMPLATE

SCHEMA = {
    "type": "object",
    "properties": {
        "body": {"type": ["string", "null"]},
        "path": {"type": "string", "pattern": "^/", "maxLength": 12},
        "mode": {"enum": ["r", "rw", 3]},
        "force": {"type": "boolean"},
        "day": {"type": "string", "format": "date"},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "size": {"type": "integer", "minimum": 0},
                "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
            },
            "required": ["size"],
            "additionalProperties": False,
        }
    },
}
ARGUMENTS = {
    "body": '\n  if a < b:\n\t"é\\"\n\n',
    "path": "/007",
    "mode": "rw",
    "force": True,
    "day": "2026-01-31",
    "tree": {"size": 1, "kids": [{"size": 2}]},
}
TOOLS = [Tool("edit", "Edits.", SCHEMA), Tool("edit_all")]
QUESTION = [Message("user", "Go.")]
BARE_FORMATS = ["qwen_xml", "gemma4", "glm", "deepseek dsml"]

every_template = pytest.mark.parametrize("name", TEMPLATES)
every_kind_of_marker = pytest.mark.parametrize("markers", Markers)


def after(name, reply):
    """The prompt of the request that follows a reply."""
    results = [Message("tool", "ok", tool_call_id=call.id) for call in reply.tool_calls]
    return template(name).render(Chat([*QUESTION, reply, *results], TOOLS))


def output_of(name, *calls, text="", thinking=""):
    """What a model writes for such a reply, if it writes as its template does."""
    made = [ToolCall(0, f"call{place}abcd", tool, json.dumps(values)) for place, (tool, values) in enumerate(calls)]
    prompt = template(name).render(Chat(QUESTION, TOOLS))
    whole = after(name, Message("assistant", text, made, reasoning_content=thinking))
    assert whole.startswith(prompt)
    ends = "|".join(map(re.escape, [END, "<|call|>", "<|end|><|start|>user"]))
    return re.split(ends, whole.removeprefix(prompt))[0].removesuffix("<|end|><|start|>assistant")


def turn_of(name, tools=TOOLS, **chat):
    return template(name).prompt(Chat(QUESTION, tools, **chat))[1]


def test_each_format_is_told_from_its_template_and_can_be_named():
    assert all(template(name).format.name == name.split()[0] for name in TEMPLATES)
    assert len({template(name).format.signature for name in TEMPLATES}) == len(TEMPLATES)
    (setting,) = (each for each in dataclasses.fields(TokenizerSettings) if each.name == "tool_format")
    assert all(repr(form.name) in repr(setting.metadata) for form in FORMATS)


@every_template
def test_a_turn_parses_back_and_renders_as_it_was_written(name):
    calls = [("edit", ARGUMENTS), ("edit_all", {})][: 1 if name in ("llama3", "harmony") else 2]
    text = "" if name == "llama3" else "Let me see."
    output = output_of(name, *calls, text=text, thinking="Hm.\n\nSo.")
    *texts, parsed = parse_every_way(turn_of(name), output)
    assert texts == ["Hm.\n\nSo.", text]
    assert repr([(tool, json.loads(arguments)) for tool, arguments in parsed]) == repr(calls)

    total = parse(turn_of(name), [output])
    reply = Message("assistant", total.text, total.tool_calls, reasoning_content=total.reasoning)
    assert after(name, reply).startswith(template(name).render(Chat(QUESTION, TOOLS)) + output)


@every_template
@every_kind_of_marker
def test_a_forced_call_follows_its_schema(name, markers):
    accepts = language(turn_of(name, tool_choice="required"), markers=markers)
    assert accepts(output_of(name, ("edit", ARGUMENTS), thinking="Hm."))
    assert accepts(output_of(name, ("edit", {"body": None, "path": "/", "mode": 3}), ("edit_all", {})))
    assert accepts(output_of(name, ("edit_all", {})))
    wrong = [
        *({"path": "x"}, {"path": "/" * 13}, {"mode": "w"}, {"force": 1}, {"day": "2026-13-01"}, {"other": 1}),
        *(
            {"tree": {"size": -1}},
            {"tree": {"size": 1, "kids": [{}]}},
            {"tree": {"size": 1, "kids": [{"size": 1}] * 3}},
        ),
    ]
    for change in wrong:
        assert not accepts(output_of(name, ("edit", ARGUMENTS | change))), change
    assert not accepts(output_of(name, ("edit", {"body": "x"})))
    assert not accepts(output_of(name, ("other", {}))) and not accepts(output_of(name, text="No."))


@every_template
@every_kind_of_marker
def test_a_strict_tool_leaves_text_and_other_tools_free(name, markers):
    turn = turn_of(name, [dataclasses.replace(TOOLS[0], strict=True), TOOLS[1]])
    accepts, text = language(turn, markers=markers), "" if name == "llama3" else "1 < 2"
    assert accepts(output_of(name, text="1 < [2]", thinking="Hm."))
    assert accepts(output_of(name, ("edit", ARGUMENTS), text=text))
    assert accepts(output_of(name, ("edit_all", {"x": "y", "z": [1, {"k": None}]})))
    assert not accepts(output_of(name, ("edit", {"path": "x"}), text=text))


@every_template
@every_kind_of_marker
def test_only_allowed_tools_may_be_called_and_the_prompt_stays(name, markers):
    for allowed in (["edit_all"], []):
        prompt, turn = template(name).prompt(Chat(QUESTION, TOOLS, allowed_tools=frozenset(allowed)))
        accepts = language(turn, markers=markers)
        assert prompt == template(name).render(Chat(QUESTION, TOOLS))
        assert accepts(output_of(name, text="No.")) and not accepts(output_of(name, ("edit", ARGUMENTS)))
        assert accepts(output_of(name, ("edit_all", {}))) == bool(allowed)


@every_template
@every_kind_of_marker
def test_a_constraint_applies_after_the_thinking(name, markers):
    choice = Constraint(ConstraintKind.CHOICE, ["yes"], "field")
    turn = turn_of(name, [])
    accepts, budget = language(turn, choice, markers=markers), turn.thinking_markers
    assert accepts(output_of(name, text="yes", thinking="no")) and not accepts(output_of(name, text="no"))
    assert accepts(f"{budget.opener}cut{budget.ending}{output_of(name, text='yes')}")


@every_template
def test_a_continued_turns_grammar_starts_where_it_stands(name):
    def continued(content, **chat):
        messages = [*QUESTION, Message("assistant", content)]
        return template(name).prompt(Chat(messages, continue_final_message=True, **chat))[1]

    schema = Constraint(ConstraintKind.JSON, {"type": "object", "properties": {"a": {"type": "integer"}}}, "field")
    accepts = language(continued('{"a": 1'), schema)
    assert accepts("2}") and not accepts('{"a": 12}')

    call = output_of(name, ("edit", {"path": "/xy"}))
    assert language(continued("So.", tools=TOOLS, tool_choice="required"))(call)
    if name != "harmony":  # Its calls are messages of their own.
        start, _, rest = call.partition("/x")
        accepts = language(continued(f"{start}/x", tools=TOOLS, tool_choice="required"))
        assert accepts(rest) and not accepts("b" * 12 + rest)


@pytest.mark.parametrize("name", ["hermes", "mistral", "gemma4", "deepseek dsml"])
def test_a_call_cannot_escape_its_schema_by_spelling_out_the_opener(name):
    accepts = language(turn_of(name, [dataclasses.replace(TOOLS[0], strict=True)]))
    assert not accepts(*output_of(name, ("edit", {"path": "x"}), text="So"))


def test_harmonys_past_calls_are_rendered_as_the_model_writes_them():
    output = '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"path":"a, b: \\"c\\", ","n":[1,2]}'
    reply = Message("assistant", tool_calls=parse(turn_of("harmony"), [output]).tool_calls)
    assert f"<|start|>assistant{output}<|call|>" in after("harmony", reply)


@pytest.mark.parametrize("name", BARE_FORMATS)
def test_bare_arguments_come_in_any_order_and_once(name):
    accepts = language(turn_of(name, required_tool="edit"))
    assert accepts(output_of(name, ("edit", dict(reversed(ARGUMENTS.items())))))
    assert not accepts(output_of(name, ("edit", {"path": "/", "twin": "/"})).replace("twin", "path"))


@pytest.mark.parametrize("name", BARE_FORMATS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^a|b$"}, ['a"\n', "xb"], ["xa", "bx"]),
        ({"type": "string", "pattern": "^(?!\\.)[a-z.]+$", "minLength": 2}, ["a."], [".a", "a"]),
        ({"type": "string", "format": "path"}, ["", "é\\"], []),
        ({"type": "array", "prefixItems": [{"type": "integer"}], "maxItems": 2}, [[1], [1, "a"]], [["a"], [1, 2, 3]]),
        ({"type": "object", "additionalProperties": {"type": "boolean"}}, [{}, {"k": True}], [{"k": 1}]),
        ({"const": {"k": ["a"]}}, [{"k": ["a"]}], [{"k": ["b"]}]),
        ({"oneOf": [{"type": "string", "pattern": "a"}, {"type": "string", "pattern": "b"}]}, ["a", "b"], ["ab", "c"]),
        ({"oneOf": [{"type": "integer", "minimum": 2}, {"type": "integer", "maximum": 4}]}, [1, 5], [3]),
        ({"allOf": [{"type": "string", "maxLength": 2}, {"maxLength": 9}]}, ["ab"], ["abc"]),
        ({"type": "string", "enum": ["a", "bb"], "minLength": 2}, ["bb"], ["a"]),
        ({"type": "string", "not": {"const": "a"}}, ["ab"], ["a"]),
        ({"type": ["string", "null"], "pattern": "@"}, ["a@b", None], ["a"]),
        ({"type": ["string", "integer"], "minLength": 3, "minimum": 200}, ["abc", "100a", 200], [100]),
        (
            {"type": ["string", "array"], "minLength": 9, "items": {"type": "string"}},
            ["[WIP] long", ["a"], []],
            [[1] * 9],
        ),
    ],
)
def test_bare_values_follow_their_schemas(name, schema, good, bad):
    tool = Tool("f", parameters={"properties": {"a": schema}}, strict=True)
    accepts = language(turn_of(name, [tool]))
    assert [value for value in good + bad if accepts(output_of(name, ("f", {"a": value})))] == good


@pytest.mark.parametrize("name", BARE_FORMATS)
@pytest.mark.parametrize(
    "conditions",
    [
        {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"oneOf": [{"properties": {"a": {"const": "x"}, "b": {"maximum": 1}}}, {"properties": {"b": {"minimum": 1}}}]},
        {"dependentRequired": {"a": ["b"]}, "minProperties": 1},
        {"if": {"properties": {"a": {"const": "x"}}}, "then": {"required": ["c"]}},
        {"not": {"properties": {"c": {"maxItems": 0}}}},
        {"allOf": [{"properties": {"b": {"minimum": 1}}}, {"properties": {"b": {"maximum": 1}}}]},
    ],
    ids=lambda conditions: next(iter(conditions)),
)
def test_a_strict_tools_conditions_are_enforced_exactly(name, conditions):
    properties = {"a": {"type": "string"}, "b": {"type": "integer"}, "c": {"type": "array"}}
    schema = {"type": "object", "properties": properties} | conditions
    accepts = language(turn_of(name, [Tool("f", parameters=schema, strict=True)]))
    form, is_valid = template(name).format, jsonschema.Draft202012Validator(schema).is_valid
    for values in itertools.product([None, "x", "y"], [None, 0, 1, 2], [None, [], [1]]):
        arguments = {key: value for key, value in zip("abc", values, strict=True) if value is not None}
        assert accepts(form.write([("f", arguments)])) == is_valid(arguments), arguments


@pytest.mark.parametrize("name", BARE_FORMATS)
def test_a_strict_one_of_that_no_grammar_keeps_apart_is_refused_by_name(name):
    schema = {"properties": {"a": {"oneOf": [{"type": "integer", "multipleOf": step} for step in (2, 3)]}}}
    with pytest.raises(RequestError, match="`oneOf` in the strict tool 'f'"):
        language(turn_of(name, [Tool("f", parameters=schema, strict=True)]))


@every_kind_of_marker
def test_a_qwen_call_without_its_opener_follows_its_schema(markers):
    accepts = language(turn_of("qwen_xml", [dataclasses.replace(TOOLS[0], strict=True)]), markers=markers)
    good, bad = (output_of("qwen_xml", ("edit", {"path": path}), text="So") for path in ("/x", "x"))
    assert accepts(good.replace("<tool_call>\n", "")) and not accepts(bad.replace("<tool_call>\n", ""))


def test_harmony_rewrites_only_what_the_template_wrote():
    call = ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}<|call|>'
    reply = Message("assistant", tool_calls=[ToolCall(0, "a", "edit", '{"path": "f <| x"}')])
    prompt = template("harmony").render(Chat([Message("user", call), reply]))
    assert call in prompt and '<|constrain|>json<|message|>{"path":"f <| x"}<|call|>' in prompt


@pytest.mark.parametrize("name", BARE_FORMATS)
def test_a_schema_that_expands_without_end_is_refused(name):
    definitions = {f"d{place}": {"allOf": [{"$ref": f"#/$defs/d{place + 1}"}] * 2} for place in range(200)}
    schema = {"properties": {"0": {"$ref": "#/$defs/d0"}}, "$defs": definitions | {"d200": {}}}
    tool = Tool("f", parameters=schema, strict=True)
    turn = turn_of(name, [tool])
    assert parse_every_way(turn, output_of(name, ("f", {"0": 1})))[2] == [("f", '{"0": 1}')]
    with pytest.raises(RequestError, match="too complex"):
        language(turn)


@pytest.mark.parametrize("name", BARE_FORMATS)
def test_what_a_format_cannot_enforce_is_refused_or_reported(name):
    tool, ignored = Tool("f", parameters={"properties": {"a": {"type": "string", "format": "colour"}}}), Ignored()
    language(turn_of(name, [tool], tool_choice="required"), ignored=ignored)
    assert ignored.names() == ["tools:format"]
    with pytest.raises(RequestError, match=r"`format` in the strict tool 'f'"):
        language(turn_of(name, [dataclasses.replace(tool, strict=True)]))


@every_template
@pytest.mark.parametrize(
    ("kind", "value"), [(ConstraintKind.REGEX, r'"\d+\n'), (ConstraintKind.LARK, r'start: "\"" /[0-9]+/ "\n"')]
)
def test_a_custom_tools_text_follows_its_constraint_or_that_is_reported(name, kind, value):
    tool, ignored = Tool("c", is_custom=True, input_constraint=Constraint(kind, value, "tools")), Ignored()
    prompt, turn = template(name).prompt(Chat(QUESTION, [tool]))
    accepts = language(turn, ignored=ignored)
    can_enforce = kind is ConstraintKind.REGEX or isinstance(turn.format, TaggedFormat) or name == "gemma4"
    assert json.dumps(value)[1:-1] in prompt and accepts(output_of(name, ("c", {"input": '"12\n'})))
    assert accepts(output_of(name, ("c", {"input": '"x\n'}))) != can_enforce
    assert ignored.names() == ([] if can_enforce else ["tools:lark"])


@pytest.mark.parametrize("name", sorted({form.name for form in FORMATS}))
def test_a_named_format_is_spelled_out_for_a_template_without_tools(name):
    plain = ChatTemplate(CHAT_TEMPLATE, {}, name)
    reply = Message("assistant", tool_calls=[ToolCall(0, "a", "edit", '{"path": "/"}')])
    written = plain.format.write([("edit", {"path": "/"})])
    assert f"assistant\n{written}{END}" in plain.render(Chat([*QUESTION, reply], TOOLS))
    turn = Turn.of(Chat(QUESTION, TOOLS, "required"), plain.format, Thinking.OFF)
    assert [(tool, json.loads(text)) for tool, text in parse_every_way(turn, written)[2]] == [("edit", {"path": "/"})]
