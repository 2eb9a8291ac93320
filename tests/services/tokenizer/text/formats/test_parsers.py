"""Output as models really write it, which is not always as their templates do."""

import contextlib
import dataclasses
import json

import pytest

from kvrelay.services.tokenizer.job import Delta, Finish, Tool
from kvrelay.services.tokenizer.text.formats.gemma4 import GEMMA4
from kvrelay.services.tokenizer.text.formats.glm import GLM, GLM_WITH_NEWLINES
from kvrelay.services.tokenizer.text.formats.harmony import HARMONY
from kvrelay.services.tokenizer.text.formats.hermes import HERMES
from kvrelay.services.tokenizer.text.formats.llama3 import LLAMA3
from kvrelay.services.tokenizer.text.formats.minimax import MINIMAX
from kvrelay.services.tokenizer.text.formats.mistral import MISTRAL, MISTRAL_LIST
from kvrelay.services.tokenizer.text.formats.parser import TurnParser
from kvrelay.services.tokenizer.text.formats.qwen_xml import QWEN_XML
from kvrelay.services.tokenizer.text.formats.reasoning import THINK_TAGS, Thinking
from kvrelay.services.tokenizer.text.formats.registry import FORMATS
from kvrelay.services.tokenizer.text.formats.turn import Turn
from tests.support.formats import cuts, parse, parse_every_way

TOOLS = {"f": Tool("f"), "g": Tool("g"), "patch": Tool("patch", is_custom=True)}
ARGUMENTS = r'{"q": "a \"}\" </tool_call> \\", "n": [1, {"x": 2}]}'
CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","parameters":{}}'
F, G = ("f", ARGUMENTS), ("g", "{}")
TAGS_IN_A_STRING = "a\n<parameter=b>\n</function>\n</tool_call>\nb"
A_IS_1 = ("f", '{"a":1}')

every_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "output", "text", "calls"),
    [
        (HERMES, f"Let me look.\n\n{tagged(CALL_F)}\n{tagged(CALL_G)}\n", "Let me look.", [F, G]),
        (HERMES, f"a <<tool_call>{CALL_G}</tool_call> b", "a < b", [G]),
        (HERMES, tagged('{"arguments": {"a": "é"}, "name": "f"}'), "", [("f", '{"a": "é"}')]),
        (HERMES, tagged(r'{"name": "f", "arguments": "{\"a\": 1}"}'), "", [("f", '{"a": 1}')]),
        (HERMES, tagged('{"name": "f"}'), "", [("f", "{}")]),
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"cut": "sho', "", [("f", '{"cut": "sho')]),
        (HERMES, f"<tool_call>{CALL_G}\n</tool_", "", [G]),
        (HERMES, '<tool_call>{"name":"f","arguments":{"a":1}</tool_call>' + tagged(CALL_G), "", [A_IS_1, G]),
        (HERMES, '<tool_call>{"name":"f","arguments":{"a":1</tool_call>' + tagged(CALL_G), "", [A_IS_1, G]),
        (HERMES, '<tool_call>{"name":"f","arguments":{"a":1}}}' + tagged(CALL_G), "", [A_IS_1, G]),
        (HERMES, f"So {tagged(CALL_G + ' then')}", "So then", [G]),
        (QWEN_XML, "<tool_call>\n<function=g>\n</function>\n</function>\n</tool_call>\n</tool_call>", "", [G]),
        (HERMES, f"<tool_call>no {tagged(CALL_G)}", "<tool_call>no", [G]),
        (HERMES, tagged('{"name": "unknown", "arguments": {}}'), "", [("unknown", "{}")]),
        (LLAMA3, f"{CALL_F}; {CALL_G}", "", [F, G]),
        (LLAMA3, f"\n<|python_tag|>{CALL_F}\n{CALL_G}\n", "", [F, G]),
        (LLAMA3, '{"name": "f", "why": "asked", "parameters": {}}', "", [("f", "{}")]),
        (LLAMA3, '{"type": "function", "name": "unknown", "parameters": {}}', "", [("unknown", "{}")]),
        (MISTRAL, 'Hm.\n[TOOL_CALLS]f[ARGS]{"a":1[TOOL_CALLS]g{}', "Hm.\n", [A_IS_1, G]),
        (MISTRAL_LIST, f'[TOOL_CALLS] [{CALL_F[:-1]}, "id": "abcdefghi"}}, {CALL_G}]', "", [F, G]),
        (QWEN_XML, "<tool_call><function=f><parameter=a>x</parameter></function>", "", [("f", '{"a": "x"}')]),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\nsho", "", [("f", '{"a": "sho')]),
        (GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value><tool_call>g</tool_call>", "",
         [("f", '{"a": 1}'), G]),
        (GEMMA4, '<|tool_call>call:f{ a: [None, x y, {}], <|"|>b:c<|"|>: -1.5 <tool_call|>', "",
         [("f", '{"a": [null, "x y", {}], "b:c": -1.5}')]),
        (HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"a":1}', "", [A_IS_1]),
        (HARMONY, "<|channel|>analysis to=python code<|message|>print(1)", "", [("python", "print(1)")]),
    ],
)  # fmt: skip
def test_calls_are_found_however_the_text_is_cut(form, output, text, calls):
    assert parse_every_way(Turn(form, tools=TOOLS), output) == ("", text, calls)


@every_format
@pytest.mark.parametrize(
    "output",
    [
        " 1 < 2  and <tool> [x] \n",
        "<tool_cal",
        tagged("no call here"),
        tagged('{"name": ["f"]}'),
        "[TOOL_CALLS] is a token",
        '{"name": "Bob", "age": 3} is a record',
        '{"name": "Bob"}',
        f"Write {CALL_G} to call it.",
        '{"name": "f',
    ],
)
def test_other_text_is_left_alone(form, output):
    assert parse_every_way(Turn(form, tools=TOOLS), output) == ("", output, [])


STRINGS = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
XY = [("f", {"a": "x", "b": "y"})]
MENDED = [
    (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>\ny\n</function>\n</tool_call>", XY),
    (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>\n" * 2, [("f", {"a": "x"})] * 2),
    (GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>x<arg_key>b</arg_key><arg_value>y</tool_call>", XY),
    (GLM_WITH_NEWLINES, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x\n</tool_call>", [("f", {"a": "x"})]),
    (MINIMAX, '<minimax:tool_call>\n<invoke name="f">\n<parameter name="a">x\n<parameter name="b">y\n</invoke>\n'
     "</minimax:tool_call>", XY),
    (GEMMA4, 'call:f{a:<|"|>x<|"|>,b:<|"|>y<|"|>}<tool_call|>', XY),
    (HARMONY, '<|channel|>commentary to=functions.f json{"a":"x","b":"y"}', XY),
]  # fmt: skip


def mended(form, output, *, strict=False, reason=Finish.STOP):
    _, text, calls = parse_every_way(Turn(form, tools={"f": Tool("f", "", STRINGS, strict=strict)}), output, reason)
    return text, calls


@pytest.mark.parametrize(
    ("form", "output", "calls"),
    [
        *MENDED,
        (QWEN_XML, "<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=b\ny\n</parameter>\n</function>\n"
         "</tool_call>", XY),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=b>\ny\n</parameter>\n", XY),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</tool_call>", [("f", {"a": "x"})]),
        (GLM, "<tool_call>f<arg_key>a</arg_key> x</arg_value></tool_call>", [("f", {"a": " x"})]),
        (GEMMA4, """<|tool_call>call:f{"a": "x, \\"y\\"}", b:'it\\'s'}<tool_call|>""",
         [("f", {"a": 'x, "y"}', "b": "it's"})]),
        (GEMMA4, '<|tool_call>call:f(a=<|"|>x<|"|>, b:"y")<tool_call|>', XY),
        (GEMMA4, '<|tool_call>call:f{a:<|"|>x<|"|>,b:[1', [("f", {"a": "x", "b": [1]})]),
        (HERMES, '<tool_call>{"name": "f", "arguments": []}</tool_call>', [("f", {})]),
        (LLAMA3, '{"name": "f", "parameters": {"a": "x", "b": "y"', XY),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"a": "x", "b": "y"}}', XY),
        (HARMONY, '<|channel|>commentary to=functions.f<|channel|>commentary<|message|>{"a":"x","b":"y"', XY),
        (HARMONY, "<|channel|>analysis<|message|><|end|>assistant<|channel|>analysis to=functions.f?<|message|>",
         [("f", {})]),
    ],
)  # fmt: skip
def test_the_slips_that_models_are_known_for_still_give_the_call(form, output, calls):
    text, found = mended(form, output)
    assert (text, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@pytest.mark.parametrize(("form", "output", "calls"), MENDED)
def test_a_parser_does_not_guess_at_a_call_that_a_grammar_enforces(form, output, calls):
    assert mended(form, output, strict=True) != mended(form, output)


@every_format
def test_a_call_that_max_tokens_cuts_is_never_valid_and_different(form):
    arguments = {"a": "x y", "b": "z", "c": [10, {"d": True}]}
    written = form.write([("f", arguments)])
    for end in range(len(written)):
        turn = Turn(form, tools={"f": Tool("f", "", STRINGS)})
        for call in parse(turn, [written[:end]], Finish.LENGTH).tool_calls:
            with contextlib.suppress(json.JSONDecodeError):
                assert json.loads(call.arguments) == arguments, written[:end]


@pytest.mark.parametrize("output", ["Use <function=other>\n</function> or <function=f> here.", "call:other{a:1}"])
@every_format
def test_a_call_without_its_opener_must_be_whole_and_of_an_offered_tool(form, output):
    assert mended(form, output) == (output, [])


@pytest.mark.parametrize(
    "output",
    [
        "<|channel|>final Yes {1}",
        "<|channel|>final<|message|>Yes<|channel|>final<|message|> {1}",
        "<|channel|>commentary?<|end|><|start|>assistant<|channel|>final<|message|>Yes {1}",
    ],
)
def test_harmonys_answer_survives_a_broken_header(output):
    assert mended(HARMONY, output) == ("Yes {1}", [])


def test_types_are_found_in_every_branch_and_in_a_large_schema():
    definitions = {str(place): {"properties": {"a": {"type": "string"}}} for place in range(5000)}
    branches = [{"properties": {"a": {"type": kind}, "b": {"$ref": "#/$defs/id"}}} for kind in ("string", "integer")]
    tool = Tool("f", "", {"oneOf": branches, "$defs": definitions | {"id": {"type": "string"}}})
    output = QWEN_XML.write([("f", {"a": 1, "b": "2"})])
    assert parse_every_way(Turn(QWEN_XML, tools={"f": tool}), output)[2] == [("f", '{"a": 1, "b": "2"}')]


@every_format
def test_an_array_streams(form):
    tool = Tool("f", "", {"properties": {"a": {"anyOf": [{"type": "array"}, {"type": "null"}]}}})
    delta = Delta(form.write([("f", {"a": [{"b": "one two"}]})]).partition(" two")[0], [])
    TurnParser(Turn(form, tools={"f": tool})).parse(delta)
    assert delta.tool_calls[0].arguments.replace(": ", ":") == '{"a":[{"b":"one'


@every_format
def test_a_string_argument_streams(form):
    written = form.write([("f", {"a": "one two"})])
    parser, pieces = TurnParser(Turn(form, tools=TOOLS)), written.partition(" two")
    first, second = Delta(pieces[0], []), Delta(pieces[1], [])
    parser.parse(first)
    parser.parse(second)
    assert [(part.name, part.arguments.replace(": ", ":")) for part in first.tool_calls] == [("f", '{"a":"one')]
    assert [(part.id, part.arguments) for part in second.tool_calls] == [("", " two")]


@every_format
def test_a_tool_that_was_not_offered_is_called_and_one_that_is_not_allowed_is_not(form):
    written = form.write([("other", {})])
    assert parse_every_way(Turn(form, tools=TOOLS), written)[2] == [("other", "{}")]
    assert parse_every_way(Turn(form, tools=TOOLS, allowed=frozenset("f")), written)[2] == []


@every_format
def test_without_parallel_calls_the_first_is_the_last(form):
    turn = Turn(form, tools=TOOLS, is_single=True)
    parser, written = TurnParser(turn), form.write([("g", {}), ("f", {})])
    assert parse_every_way(turn, written) == ("", "", [G])
    for char in written[: written.rindex("f")]:
        parser.parse(Delta(char, []))
    assert parser.is_done


@every_format
def test_a_custom_tool_gets_its_free_text(form):
    text = '*** Begin\n  "é" \\ \t🌍 {}\n'
    for pieces in cuts(form.write([("patch", {"input": text})])):
        (call,) = parse(Turn(form, tools=TOOLS), pieces).tool_calls
        assert (call.is_custom, call.arguments) == (True, text)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [(r'{"input":"\ud83c\udf0d \u00e9\ud800 \q"}', "🌍 é\ufffd \\q"), ('{"code": "x"}', '{"code": "x"}')],
)
def test_a_custom_tools_text_is_unescaped(arguments, text):
    output = tagged(f'{{"name": "patch", "arguments": {arguments}}}')
    assert parse_every_way(Turn(tools=TOOLS), output)[2] == [("patch", text)]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"null"', '"null"'),
        ({"type": "string"}, "\n  a </parameter> b\n\n", "\n  a </parameter> b\n\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 12345678901234567890123 ", 12345678901234567890123),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", float("inf")),
        ({"type": ["array", "string"]}, "[" * 5000, "[" * 5000),
        ({"type": "array"}, '[1, {"a": "b\n</parameter>\n</function>"', [1, {"a": "b\n</parameter>\n</function>"}]),
        ({"type": "array"}, '["\\d \\u12"]]', ["\\d \\u12"]),
        ({"type": "array"}, "none", "none"),
        ({"type": "string"}, "a</parameter>", "a</parameter>"),
        ({"type": "string"}, TAGS_IN_A_STRING, TAGS_IN_A_STRING),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": ["string", "null"]}]}, "1", "1"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "true", "true"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "[1]", "[1]"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": "object"}, """{'a': [True, 'it\\'s "None"']}""", {"a": [True, 'it\'s "None"']}),
        ({}, "[1]", [1]),
        ({}, "[1", "[1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    output = tagged(f"<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>")
    _, _, [(_, arguments)] = parse_every_way(Turn(QWEN_XML, tools={"f": Tool("f", parameters=parameters)}), output)
    assert repr(json.loads(arguments)) == repr({"a": value})


@pytest.mark.parametrize(
    ("prompt", "output", "thinking", "answer"),
    [
        ("assistant\n", "\n<think>\na\n\nb </th\n</think>\n\nc\n<think>", "a\n\nb </th", "c\n<think>"),
        ("assistant\n", "<think>\n\n</think>\n\nc", "", "c"),
        ("assistant\n", "<think>cut </thi", "cut </thi", ""),
        ("assistant\n", "\n<thin air", "", "\n<thin air"),
        ("assistant\n", "<thi", "", "<thi"),
        ("assistant\n<think>\n", "a\n</think>\nc", "a", "c"),
        ("assistant\n<think></think>", "\nc", "", "c"),
        ("assistant\n<think>\n\n</think>\n\n", "<think>c", "", "<think>c"),
    ],
)
def test_thinking_is_split_however_the_text_is_cut(prompt, output, thinking, answer):
    for tools in ({}, TOOLS):
        turn = Turn(thinking=THINK_TAGS.state_after(prompt), tools=tools)
        assert parse_every_way(turn, output) == (thinking, answer, [])


def test_harmony_is_parsed_without_tools():
    output = (
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>analysis<|message|> b<|end|>"
        "<|start|>assistant<|channel|>final <|constrain|>json<|message|> {}\n"
    )
    assert parse_every_way(Turn(HARMONY, Thinking.POSSIBLE), output) == ("a b", " {}\n", [])


def test_a_call_inside_thinking_counts_only_if_the_turn_ends_with_it():
    turn, call = Turn(thinking=Thinking.OPEN, tools=TOOLS), tagged(CALL_G)
    assert parse_every_way(turn, f"Hm.\n{call}\n") == ("Hm.", "", [G])
    assert parse_every_way(turn, f"Say {tagged(CALL_F)}? No.\n{call}") == (f"Say {tagged(CALL_F)}? No.", "", [G])
    assert parse_every_way(turn, f"Hm. {call}\n</think>Yes") == (f"Hm. {call}", "Yes", [])
    assert parse_every_way(turn, f"{call} or not") == (f"{call} or not", "", [])
    assert parse_every_way(turn, f"Hm. {call}", Finish.LENGTH) == (f"Hm. {call}", "", [])


def test_thinking_streams_on_after_it_mentions_a_call():
    delta = Delta("The tag <tool_call> is for calls.", [])
    TurnParser(Turn(thinking=Thinking.OPEN, tools=TOOLS)).parse(delta)
    assert delta.reasoning == "The tag <tool_call> is for calls."


@pytest.mark.parametrize(
    ("form", "written", "output", "text", "calls"),
    [
        (HERMES, "Well, ", "so", "so", []),
        (HERMES, "1 <", " 2", " 2", []),
        (HERMES, f'{tagged(CALL_G)}<tool_call>{{"name": "f", "arguments": {{"a"', ":1}}</tool_call>", "", [A_IS_1]),
        (HERMES, "Looking.\n<tool_call>\n", CALL_G, "", [G]),
        (LLAMA3, '{"name": "B', 'ob", "age": 3}', 'ob", "age": 3}', []),
        (LLAMA3, "Write ", CALL_G, CALL_G, []),
    ],
)
def test_a_continued_turn_is_parsed_from_where_it_stands(form, written, output, text, calls):
    turn = Turn(form, tools=TOOLS, written=written)
    assert parse_every_way(turn, output) == ("", text, calls)
    assert parse_every_way(dataclasses.replace(turn, is_single=True), output) == ("", text, calls)
