"""Generated text at the parsers of a model's output. None may raise, lose text, or depend on how the text is cut."""

import itertools
import json
import random
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.services.tokenizer.job import Delta, Tool
from kvrelay.services.tokenizer.text.detokenizer import Detokenizer
from kvrelay.services.tokenizer.text.formats.gemma4 import GEMMA4
from kvrelay.services.tokenizer.text.formats.harmony import HARMONY
from kvrelay.services.tokenizer.text.formats.hermes import HERMES
from kvrelay.services.tokenizer.text.formats.llama3 import LLAMA3
from kvrelay.services.tokenizer.text.formats.parser import TurnParser
from kvrelay.services.tokenizer.text.formats.qwen_xml import QWEN_XML
from kvrelay.services.tokenizer.text.formats.reasoning import Thinking
from kvrelay.services.tokenizer.text.formats.registry import FORMATS
from kvrelay.services.tokenizer.text.formats.turn import Turn
from kvrelay.services.tokenizer.text.stop_strings import StopScanner, StopStrings
from tests.support.formats import cuts, outcome
from tests.support.fuzzing import fuzz, pieced_text

TOOLS = {"f": Tool("f"), "c": Tool("c", is_custom=True)}
CUTS = st.lists(st.integers(0, 150), max_size=8)
STRINGS = st.text('a1 \n\t<>/"\\{}[],:é🌍', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.just(-1.5) | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["k", "é_1"]), inner),
    max_leaves=5,
)

every_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)


def cut_at(text, places):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(places), None])]


@every_format
@fuzz(25)
@given(st.dictionaries(st.sampled_from(["a", "b-c", "é"]), VALUES), CUTS)
def test_any_arguments_come_back(form, arguments, places):
    properties = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
    turn = Turn(form, tools={"f": Tool("f", parameters={"properties": properties})})
    thinking, text, calls = outcome(turn, cut_at(form.write([("f", arguments)] * 2), places))
    assert (thinking, text) == ("", "")
    assert repr([(name, json.loads(written)) for name, written in calls]) == repr([("f", arguments)] * 2)


def damaged_outputs(form, count):
    """Good calls, with spans cut out of them and pieces of syntax put in."""
    rng, tags = random.Random(1), form.thinking
    good = form.write([("f", {"a": "x y", "b": [1, {"c": None}]}), ("c", {"input": "é\n"})])
    pieces = [*form.markers, tags.opener, tags.closer, good[:20], "\\ud800", "1e999", *'{}[]",:\\ \n;<x']
    for _ in range(count):
        text = good
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(text) + 1)
            text = text[:start] + rng.choice(["", *pieces]) + text[start + rng.choice([0, 1, 5, 30, 999]) :]
        yield text


@every_format
def test_damaged_calls(form):
    for text, state in zip(damaged_outputs(form, 120), itertools.cycle([Thinking.OFF, Thinking.OPEN])):
        first, *others = (outcome(Turn(form, state, tools=TOOLS), pieces) for pieces in cuts(text, 1))
        assert others == [first] * len(others), text
        thinking, answer, calls = first
        json.dumps(first, ensure_ascii=False).encode()
        if not calls and form is not HARMONY and form.thinking.closer not in text:
            assert thinking + answer == (text.lstrip(form.thinking.padding) if state is Thinking.OPEN else text)


@fuzz(150)
@given(
    st.sampled_from([Thinking.OFF, Thinking.POSSIBLE, Thinking.OPEN]),
    st.sampled_from([{}, TOOLS]),
    pieced_text("<think>", "</think>", "\n", " ", "<", "a"),
    CUTS,
)
def test_thinking(state, tools, text, places):
    expected = ("", text, [])
    if state is Thinking.OPEN or (state is Thinking.POSSIBLE and text.lstrip().startswith("<think>")):
        inside = text if state is Thinking.OPEN else text.lstrip().removeprefix("<think>")
        before, closed, after = inside.lstrip("\n").partition("</think>")
        expected = (before.rstrip("\n") if closed else before, after.lstrip("\n"), [])
    assert outcome(Turn(thinking=state, tools=tools), cut_at(text, places)) == expected


@fuzz(150)
@given(
    st.lists(st.binary(max_size=3) | st.text("abé🌍", max_size=3).map(str.encode), max_size=20),
    st.lists(st.text("abé🌍\ufffd", min_size=1, max_size=5), max_size=5),
)
def test_any_bytes_and_stop_strings(tokens, stops):
    tokens = [*tokens, b"."]
    detokenizer = Detokenizer(dict(enumerate(tokens)), (), StopScanner(StopStrings(stops)), 0)
    text, used = detokenizer.add(list(range(len(tokens))))
    text += detokenizer.flush()
    whole = b"".join(tokens).decode(errors="replace")
    assert whole.startswith(text) and not any(stop in text for stop in stops)
    assert detokenizer.stopped == any(stop in whole for stop in stops)
    assert whole[len(text) :].startswith(tuple(stops)) if detokenizer.stopped else (text, used) == (whole, len(tokens))


def test_only_the_end_of_a_long_piece_is_searched_for_the_start_of_a_stop_string():
    """A parser may hold much text, and then give it up all at once."""
    text, stops = " " * 20_000 + "a", StopStrings(["ab"])
    tracemalloc.start()
    start = stops.partial_start(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert start == 20_000 and peak < 8000


@pytest.mark.parametrize(
    ("form", "state", "opening", "filler"),
    [
        (HERMES, Thinking.POSSIBLE, "", " "),
        (HERMES, Thinking.OPEN, "a", "\n"),
        (HERMES, Thinking.OPEN, '<tool_call>{"name": "f", "arguments": {"a": "', "x"),
        (HERMES, Thinking.OFF, "", " "),
        (HERMES, Thinking.OFF, '<tool_call>{"a": [', "{}"),
        (HERMES, Thinking.OFF, '<tool_call>{"name": "c", "arguments": {"input": "x", "b": "', "x"),
        (LLAMA3, Thinking.OFF, "<|python_tag|>", " "),
        (QWEN_XML, Thinking.OFF, "<tool_call><function=", "f"),
        (QWEN_XML, Thinking.OFF, "<tool_call><function=f><parameter=a>", "1"),
        (QWEN_XML, Thinking.OFF, "<tool_call><function=f><parameter=a>x</parameter>", " "),
        (QWEN_XML, Thinking.OFF, "<function=", "f"),
        (QWEN_XML, Thinking.OFF, "<function=f><parameter=a>x\n</function>", " "),
        (GEMMA4, Thinking.OFF, "<|tool_call>call:f{a:", "["),
        (HARMONY, Thinking.OFF, "<|channel|>", "x"),
    ],
)
def test_what_a_parser_holds_is_not_copied_for_each_piece(form, state, opening, filler):
    """A client can make a model write one token for ever, through logit_bias."""
    parser = TurnParser(Turn(form, state, tools=TOOLS))
    parser.parse(Delta(opening + filler * 20_000, []))
    peaks = []
    for _ in range(3):  # One of the pieces may make a list grow.
        tracemalloc.start()
        parser.parse(Delta(filler, []))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < sys.getsizeof(filler * 8000)
