import functools

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from kvrelay.services.tokenizer.job import Chat, Constraint, ConstraintKind, Tool
from kvrelay.services.tokenizer.requests.grammars import GrammarBuilder
from kvrelay.services.tokenizer.text.formats.hermes import HERMES
from kvrelay.services.tokenizer.text.formats.llama3 import LLAMA3
from kvrelay.services.tokenizer.text.formats.reasoning import Thinking
from kvrelay.services.tokenizer.text.formats.turn import Turn
from kvrelay.shared.errors import RequestError
from tests.support.door_steps import finish
from tests.support.models import EOS_TOKEN_ID, tiny_model

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SCHEMA = {
    "$defs": {"count": {"type": "integer"}},
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/count"}},
    "required": ["a"],
}
TOOLS = [Tool("f", parameters=SCHEMA), Tool("g")]


def build_grammar(constraint, chat, form, thinking, added_ids):
    """`constraint` is a kind and a value."""
    constraint = constraint and Constraint(ConstraintKind(constraint[0]), constraint[1], "field")
    return finish(GrammarBuilder(added_ids).build(constraint, Turn.of(chat or Chat([]), form, thinking)))


@functools.cache
def tokenizers(with_markers):
    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    tokenizer.add_tokens(MARKERS if with_markers else [])
    added = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
    return tokenizer, LLTokenizer(tokenizer.to_str(), eos_token=EOS_TOKEN_ID), added


@pytest.fixture(params=[False, True], ids=["spelled markers", "marker tokens"])
def language(request):
    """Makes a grammar, and returns the test of whether it accepts a text."""
    tokenizer, compiled, added = tokenizers(request.param)

    def make(constraint=None, chat=None, form=HERMES, thinking=Thinking.OFF):
        grammar = build_grammar(constraint, chat, form, thinking, added)

        def accepts(text):
            matcher, token_ids = LLMatcher(compiled, grammar, log_level=0), tokenizer.encode(text).ids
            assert not matcher.is_error(), matcher.get_error()
            return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

        return accepts

    return make


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


F, G, BAD_F = call("f", '{"a": 1}'), call("g", "{}"), call("f", '{"a": "x"}')


def test_json_whitespace_is_bounded_whatever_the_schema_says(language):
    accepts = language(("json", SCHEMA | {"x-guidance": {"whitespace_flexible": True}}))
    assert accepts('{"a":1}') and accepts('{"a": 1, "b": [2, 3]}')
    assert not any(map(accepts, ['{"a":  1}', '{"a": 1}\n', ' {"a": 1}', '{\n"a": 1}', '{"a": "x"}', "{}"]))


def test_regexes_and_choices_are_not_read_as_grammar(language):
    accepts = language(("regex", '\\d+/"\n(a|b)'))
    assert accepts('12/"\nb') and not accepts('12/"\n') and not accepts('١/"\nb')
    assert language(("regex", "^a+$"))("aa")
    values = ["a.b", "a", 'say "hi" | \\ /x/\n', "世界🌍\x7f", ""]
    accepts = language(("choice", values))
    assert all(map(accepts, values)) and not accepts("axb")


def test_a_required_call(language):
    accepts = language(chat=Chat([], TOOLS, "required"))
    assert accepts(F) and accepts(f"{G}\n{F}")
    assert not any(map(accepts, ["", "No.", BAD_F, call("h", "{}"), call("g", '{"a": 1}')]))
    assert not language(chat=Chat([], TOOLS, "required", parallel_tool_calls=False))(f"{G}\n{F}")


def test_a_named_call(language):
    accepts = language(chat=Chat([], TOOLS, required_tool="f"))
    assert accepts(F) and not accepts(G) and not accepts(f"{F}\n{F}")


def test_llama_calls(language):
    bare = '{"name": "f", "parameters": {"a": 1}}'
    assert language(chat=Chat([], TOOLS, "required"), form=LLAMA3)(f"{bare}; {bare}")
    accepts = language(chat=Chat([], [Tool("f", parameters=SCHEMA, strict=True)]), form=LLAMA3)
    assert accepts(bare) and accepts("Use {braces}.") and not accepts(bare.replace("1", "true"))
    assert accepts(f"\n{bare}") and accepts("\nNo.") and not accepts("\n" + bare.replace("1", "true"))


def test_a_strict_tool_leaves_text_free(language):
    accepts = language(chat=Chat([], [Tool("f", parameters=SCHEMA, strict=True), Tool("g")]))
    assert accepts("1 < 2.") and accepts(F) and accepts(f"Looking.\n{F}\n{G}")
    assert not accepts(f"Looking.\n{BAD_F}")


def test_with_tools_and_a_schema_the_model_chooses(language):
    accepts = language(("json", SCHEMA), Chat([], TOOLS))
    assert accepts('{"a": 1}') and accepts(G) and not accepts("No.")


def test_thinking_comes_before_the_constraint(language):
    accepts = language(("choice", ["yes"]), thinking=Thinking.POSSIBLE)
    assert accepts("yes") and accepts("<think>\n1 < 2\n</think>\n\nyes") and not accepts("<think>a</think>no")
    accepts = language(("choice", ["yes"]), thinking=Thinking.OPEN)
    assert accepts("a</think>yes") and not accepts("yes")


def test_a_free_request_has_no_grammar():
    assert build_grammar(None, Chat([], TOOLS), HERMES, Thinking.OPEN, {}) == ""


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        ("regex", "(", "unclosed group"),
        ("regex", "a" * 300_000, "limit"),
        ("choice", [], "nothing"),
        ("json", {"type": "bird"}, "bird"),
        ("json", {"$ref": "#/missing"}, "missing"),
        ("json", nested(70), "deep"),
        ("json", nested(500), "deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_enforced_is_refused_by_name(kind, value, reason):
    with pytest.raises(RequestError, match=f"^field .*{reason}"):
        build_grammar((kind, value), None, HERMES, Thinking.OFF, {})
