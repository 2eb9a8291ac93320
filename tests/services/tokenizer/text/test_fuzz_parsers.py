"""Generated text at the parsers of a model's output. None may raise, lose text, or depend on how the text is cut."""

import itertools
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.services.tokenizer.job import Delta
from kvrelay.services.tokenizer.text.detokenizer import Detokenizer
from kvrelay.services.tokenizer.text.formats.reasoning import ReasoningParser, Thinking
from kvrelay.services.tokenizer.text.formats.tool_calls import HERMES, LLAMA3, ToolCallParser
from kvrelay.services.tokenizer.text.stop_strings import StopStrings
from tests.support.fuzzing import fuzz, pieced_text

CALL_TEXT = pieced_text(
    *("<tool_call>", "</tool_call>", "<|python_tag|>", '{"name": "f", "arguments": {', '"name": "f"', '"arguments":'),
    *('{"name": "f"}', '"\\ud800"', "1e999", *'{}[]",:\\ \n;'),
)
CUTS = st.lists(st.integers(0, 150), max_size=8)


def feed_all(parser, text, cuts):
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    return [parser.feed(piece, last=place == len(pieces)) for place, piece in enumerate(pieces, start=1)]


@fuzz(150)
@given(st.sampled_from([HERMES, LLAMA3]), st.booleans(), CALL_TEXT, CUTS)
def test_tool_calls(form, parallel, text, cuts):
    def parse(cuts):
        total = Delta("", [], tool_calls=[])
        for piece, parts in feed_all(ToolCallParser(form, {"f"}, parallel=parallel), text, cuts):
            total.extend(Delta(piece, [], tool_calls=parts))
        return total.text.encode(), [(call.name, call.arguments.encode()) for call in total.tool_calls]

    content, calls = parse(cuts)
    assert (content, calls) == parse([])
    assert calls or content == text.encode()


@fuzz(150)
@given(st.sampled_from(Thinking), pieced_text("<think>", "</think>", "\n", " ", "<", "a"), CUTS)
def test_thinking(state, text, cuts):
    thinking, answer = map("".join, zip(*feed_all(ReasoningParser(state), text, cuts), strict=True))
    expected = ("", text)
    if state is Thinking.OPEN or (state is Thinking.POSSIBLE and text.lstrip().startswith("<think>")):
        inside = text if state is Thinking.OPEN else text.lstrip().removeprefix("<think>")
        before, closed, after = inside.lstrip("\n").partition("</think>")
        expected = (before.rstrip("\n") if closed else before, after.lstrip("\n"))
    assert (thinking, answer) == expected


@fuzz(150)
@given(
    st.lists(st.binary(max_size=3) | st.text("abé🌍", max_size=3).map(str.encode), max_size=20),
    st.lists(st.text("abé🌍\ufffd", min_size=1, max_size=5), max_size=5),
)
def test_any_bytes_and_stop_strings(tokens, stops):
    tokens = [*tokens, b"."]
    detokenizer = Detokenizer(dict(enumerate(tokens)), (), StopStrings(stops), 0)
    text, used = detokenizer.add(list(range(len(tokens))))
    text += detokenizer.flush()
    whole = b"".join(tokens).decode(errors="replace")
    assert whole.startswith(text) and not any(stop in text for stop in stops)
    assert detokenizer.stopped == any(stop in whole for stop in stops)
    assert whole[len(text) :].startswith(tuple(stops)) if detokenizer.stopped else (text, used) == (whole, len(tokens))


@pytest.mark.parametrize(
    ("make_parser", "opening", "filler"),
    [
        (lambda: ReasoningParser(Thinking.POSSIBLE), "", " "),
        (lambda: ReasoningParser(Thinking.OPEN), "a", "\n"),
        (lambda: ToolCallParser(HERMES, {"f"}, parallel=True), "", " "),
        (lambda: ToolCallParser(HERMES, {"f"}, parallel=True), '<tool_call>{"a": ', "{}"),
        (lambda: ToolCallParser(LLAMA3, {"f"}, parallel=True), "<|python_tag|>", " "),
    ],
)
def test_what_a_parser_holds_is_not_copied_for_each_piece(make_parser, opening, filler):
    """A client can make a model write one token for ever, through logit_bias."""
    parser = make_parser()
    parser.feed(opening + filler * 20_000, last=False)
    peaks = []
    for _ in range(3):  # One of the pieces may make a list grow.
        tracemalloc.start()
        parser.feed(filler, last=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < sys.getsizeof(filler * 2000)
