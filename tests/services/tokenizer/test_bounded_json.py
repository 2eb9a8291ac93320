"""The counting parser against the plain one, with limits and pieces small enough for generated texts to reach."""

import json
import re
from unittest import mock

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.services.tokenizer import bounded_json, limits
from kvrelay.services.tokenizer.bounded_json import ValueBudget, parse_body
from kvrelay.shared.errors import RequestError
from tests.support.door_steps import finish
from tests.support.fuzzing import fuzz, json_values, pieced_text

ID_ARRAYS = st.lists(st.integers(0, 10**6), min_size=3, max_size=40)


def count(value):
    """Values and keys. An empty object or array counts as two, which is as close as counting marks comes."""
    if isinstance(value, dict):
        return 1 + (sum(1 + count(item) for item in value.values()) or 1)
    return 1 + (sum(map(count, value)) or 1) if isinstance(value, list) else 1


def parse_in_small_pieces(data):
    """Pads the data with a string of commas, so that the careful path is taken."""
    small = {"_PIECE_BYTES": 5, "_LONG_ID_ARRAY": re.compile(rb"\[[0-9, \t\r\n]{4,}+\]")}
    with mock.patch.multiple(bounded_json, **small), mock.patch.object(limits, "MAX_JSON_VALUES", 500):
        return finish(parse_body(b'["' + b"," * 500 + b'",' + data + b"]"))[1:]


@fuzz(100)
@given(json_values(ID_ARRAYS), st.sampled_from([None, 1]))
def test_a_body_is_parsed_as_by_the_plain_parser(value, indent):
    data = json.dumps(value, indent=indent).encode()
    assert parse_in_small_pieces(data) == [orjson.loads(data)]


@fuzz(200)
@given(pieced_text("[", "]", "[1,2,3]", "1234,", "0", ",", "     ", '"', "\\", "{", "}", ":", '"a"', "-", "."))
def test_any_text_is_parsed_or_refused_as_by_the_plain_parser(text):
    try:
        expected = orjson.loads(f'["",{text}]')[1:]
    except orjson.JSONDecodeError:
        with pytest.raises(orjson.JSONDecodeError):
            parse_in_small_pieces(text.encode())
    else:
        assert parse_in_small_pieces(text.encode()) == expected


@pytest.mark.parametrize("text", ["[123456,]", "[      ,1]", "[123456,      ,1]", "[1 2 3]", "{[1,2,3]:1}", "[01,2]"])
def test_a_malformed_array_of_ids_is_refused(text):
    with pytest.raises(orjson.JSONDecodeError):
        parse_in_small_pieces(text.encode())


@fuzz(100)
@given(json_values())
def test_values_are_counted_outside_strings_only(value):
    budget = ValueBudget()
    with mock.patch.object(bounded_json, "_PIECE_BYTES", 3):
        budget.spend(orjson.dumps(value), "field")
    assert budget.spent == count(value)


def test_a_budget_holds_over_all_texts_and_a_repeated_one_is_free():
    budget = ValueBudget(5)
    first = budget.parse_object('{"a": 1}', "tools")
    assert budget.parse_object('{"a": 1}', "tools") is first
    with pytest.raises(RequestError, match="tools takes the request past its limit of 5"):
        budget.parse_object('{"b": 1}', "tools")
