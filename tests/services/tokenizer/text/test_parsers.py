import itertools
import random

import pytest

from kvrelay.services.tokenizer.job import Delta
from kvrelay.services.tokenizer.text.formats.reasoning import ReasoningParser, Thinking, thinking_after
from kvrelay.services.tokenizer.text.formats.tool_calls import HERMES, LLAMA3, ToolCallParser

ARGUMENTS = r'{"q": "a \"}\" </tool_call> \\", "n": [1, {"x": 2}]}'


def cuts(text):
    """The text whole, a character at a time, and in random pieces."""
    yield [text]
    yield [*text, ""]
    rng = random.Random(0)
    for _ in range(20):
        edges = [0, *sorted(rng.choices(range(len(text) + 1), k=5)), len(text)]
        yield [text[start:end] for start, end in itertools.pairwise(edges)]


def parse(form, pieces, parallel=True):
    parser, total = ToolCallParser(form, {"f", "g"}, parallel=parallel), Delta("", [])
    for place, piece in enumerate(pieces, start=1):
        text, parts = parser.feed(piece, last=place == len(pieces))
        total.extend(Delta(text, [], tool_calls=parts))
    calls = total.tool_calls or []
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls}) == len(calls)
    return total.text, [(call.name, call.arguments) for call in calls]


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","parameters":{}}'
BOTH = [("f", ARGUMENTS), ("g", "{}")]


@pytest.mark.parametrize(
    ("form", "output", "text", "calls"),
    [
        (HERMES, f"Let me look.\n\n{tagged(CALL_F)}\n{tagged(CALL_G)}\n", "Let me look.", BOTH),
        (HERMES, f"a <<tool_call>{CALL_G}</tool_call> b", "a < b", [("g", "{}")]),
        (HERMES, tagged('{"arguments": {"a": "é"}, "name": "f"}'), "", [("f", '{"a": "é"}')]),
        (HERMES, tagged(r'{"name": "f", "arguments": "{\"a\": 1}"}'), "", [("f", '{"a": 1}')]),
        (HERMES, tagged('{"name": "f"}'), "", [("f", "{}")]),
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"cut": "sho', "", [("f", '{"cut": "sho')]),
        (HERMES, f"<tool_call>{CALL_G}\n</tool_", "", [("g", "{}")]),
        (LLAMA3, f"{CALL_F}; {CALL_G}", "", BOTH),
        (LLAMA3, f"<|python_tag|>{CALL_F}\n{CALL_G}\n", "", BOTH),
    ],
)
def test_calls_are_found_however_the_text_is_cut(form, output, text, calls):
    for pieces in cuts(output):
        assert parse(form, pieces) == (text, calls)


@pytest.mark.parametrize("form", [HERMES, LLAMA3])
@pytest.mark.parametrize(
    "output",
    [
        " 1 < 2  and <tool> \n",
        "<tool_cal",
        tagged("no JSON"),
        tagged('{"name": "unknown", "arguments": {}}'),
        tagged('{"name": ["f"]}'),
        '{"name": "Bob", "age": 3} is a record',
        f"Write {CALL_G} to call it.",
        '{"name": "f',
    ],
)
def test_other_text_is_left_alone(form, output):
    for pieces in cuts(output):
        assert parse(form, pieces) == (output, [])


def test_random_text_without_calls_is_never_changed():
    rng = random.Random(2)
    for _ in range(500):
        output = "".join(rng.choices(["<tool_call>", "</tool_call>", "<", *'{}[]"\\ \n;x', "<|python_tag|>"], k=12))
        assert parse(HERMES, [output]) == parse(LLAMA3, [output]) == (output, [])


def test_arguments_stream_before_the_call_ends():
    parser = ToolCallParser(HERMES, {"f"}, parallel=True)
    _, (first,) = parser.feed('<tool_call>{"name": "f", "arguments": {"a"', last=False)
    _, (second,) = parser.feed(": 1", last=False)
    assert (first.name, first.arguments, second.id, second.arguments) == ("f", '{"a"', "", ": 1")


def test_without_parallel_calls_the_first_is_the_last():
    assert parse(HERMES, [tagged(CALL_F) + tagged(CALL_G)], parallel=False) == ("", BOTH[:1])


@pytest.mark.parametrize(
    ("prompt", "output", "thinking", "answer"),
    [
        ("assistant\n", "\n<think>\na\n\nb </th\n</think>\n\nc\n<think>", "a\n\nb </th", "c\n<think>"),
        ("assistant\n", "<think>\n\n</think>\n\nc", "", "c"),
        ("assistant\n", "<think>cut </thi", "cut </thi", ""),
        ("assistant\n", "\n<thin air", "", "\n<thin air"),
        ("assistant\n", "<thi", "", "<thi"),
        ("assistant\n<think>\n", "a\n</think>\nc", "a", "c"),
    ],
)
def test_thinking_is_split_however_the_text_is_cut(prompt, output, thinking, answer):
    for pieces in cuts(output):
        parser = ReasoningParser(thinking_after(prompt))
        parts = [parser.feed(piece, last=place == len(pieces)) for place, piece in enumerate(pieces, start=1)]
        assert tuple(map("".join, zip(*parts, strict=True))) == (thinking, answer)


def test_a_template_can_switch_thinking_off():
    assert thinking_after("assistant\n<think>\n\n</think>\n\n") is Thinking.OFF
