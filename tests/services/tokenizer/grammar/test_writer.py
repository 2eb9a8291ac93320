import random

import pytest

from kvrelay.services.tokenizer.grammar.lark import ANY_TEXT
from kvrelay.services.tokenizer.job import Constraint, ConstraintKind
from kvrelay.shared.errors import RequestError
from kvrelay.shared.grammar.matcher import MatcherError
from tests.support.languages import Language, new_writer

PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["age"]}


def test_a_regex_matches_text_that_is_an_added_token():
    language = Language.of("<think>[a-z]{3}</think>[0-9]", "regex")
    assert "<think>abc</think>1" in language and "<think>abc<table>1" not in language
    for seed in range(5):
        text = language.walk(random.Random(seed))
        assert (text[:7], text[10:18], len(text)) == ("<think>", "</think>", 19)


def test_an_added_token_is_text_in_a_string_and_a_marker_where_one_is_expected():
    writer = new_writer()
    thought = f"{ANY_TEXT} {writer.marker('</think>')}"
    language = Language(writer, f"{thought} {writer.json(PERSON, strict=True, param='field')}")
    assert 'a <table></think>{"name": "<table></think>", "age": 1}' in language
    assert 'a</think>b</think>{"age": 1}' not in language


def test_the_text_of_a_special_token_is_spelled_out_so_that_the_client_sees_it():
    language = Language.of(["a<|im_start|>"], "choice")
    assert language.walk(random.Random(0)) == "a<|im_start|>"
    assert "a<|im_start|>" not in language  # This has the token itself.
    assert '{"name": "<|im_start|>", "age": 1}' not in Language.of(PERSON)


def test_a_lark_grammar_has_its_own_names_and_may_name_tokens():
    lark = '%import common.INT\n%ignore " "\nstart: <think> r1\nr1: INT ("+" INT)*  // The last line is a comment.'
    writer = new_writer()
    start = f"{writer.rule('/=/')} {writer.constraint(Constraint(ConstraintKind.LARK, lark, 'field'))}"
    language = Language(writer, start)
    assert "=<think>1 + 23" in language and "=<think>1 +" not in language


@pytest.mark.parametrize(("lark", "reason"), [("start: missing", "missing"), ('rule: "a"', "start"), ("start: (", "")])
def test_a_bad_lark_grammar_is_refused_by_name(lark, reason):
    with pytest.raises(RequestError, match=f"^field cannot be enforced: .*{reason}"):
        Language.of(lark, "lark")


@pytest.mark.parametrize(
    ("prefix", "rest"),
    [
        ("{", '"age": 1}'),
        ('{"na', 'me": "A", "age": 1}'),
        ('{"name": "{ <table> <|im_start|> \\u00', 'fc", "age": 1}'),
        ('{\n  "name": "a  b",\n  "age":\n    ', "1}"),
        ('Here it is [1]:\n```json\n{\n  "age": 1', "2}"),
        ('{"age": 1}', ""),
        ("Here it is: ", '{"age": 1}'),
    ],
)
def test_a_grammar_starts_where_the_turn_stands(prefix, rest):
    language = Language.of(PERSON, prefix=prefix)
    assert rest in language and prefix + rest not in language


def test_a_regex_goes_on_from_the_prefix_or_else_after_it():
    assert "3" in Language.of("[0-9]{3}", "regex", prefix="12")
    assert "123" in Language.of("[0-9]{3}", "regex", prefix="Number: ")


def test_json_that_has_already_broken_the_schema_is_refused():
    with pytest.raises(MatcherError, match="continued turn"):
        Language.of(PERSON, prefix='{"age": "')
