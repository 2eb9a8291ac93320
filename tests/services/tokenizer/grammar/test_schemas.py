import datetime
import decimal
import ipaddress
import itertools
import json
import pathlib
import random
import time
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.shared.errors import RequestError
from tests.support.door_steps import finish
from tests.support.languages import Language, new_writer

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def closed(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"größe": STRING}, "required": ["größe"]},
        closed(größe={"enum": ["Zürich/😀<\x7f"]}),
        closed(größe={"pattern": r"^\p{Lu}\p{L}+/.<.$", "minLength": 10, "maxLength": 10}),
        {"propertyNames": {"pattern": "^grö"}, "additionalProperties": {"minLength": 10, "maxLength": 10}},
    ],
)
def test_every_spelling_of_a_character_is_admitted(schema):
    language = Language.of(schema, strict=True)
    assert '{"größe": "Zürich/😀<\x7f"}' in language
    assert r'{"gr\u00f6\u00DFe": "Z\u00fcrich\/\ud83d\uDE00\u003c\u007f"}' in language
    assert r'{"größe": "Zürich/\ud83d<\u007f"}' not in language  # Half a pair is no character.


def test_thousands_of_constants_that_are_not_ascii_are_served():
    names = [f"{chr(0x4E00 + number)}市" for number in range(5000)]
    language = Language.of({"enum": names}, strict=True)
    assert json.dumps(names[-1]) in language and f'"{names[7]}"' in language and '"市"' not in language


def test_a_listed_name_cannot_pass_as_another_by_its_spelling():
    language = Language.of({"properties": {"aü": INTEGER}})
    assert r'{"a\u00fc": 1, "b": "x"}' in language
    assert r'{"a\u00fc": "x"}' not in language and r'{"\u0061ü": "x"}' not in language


def test_properties_come_in_any_order_and_once():
    language = Language.of(closed(["title", "n"], body=STRING, title=STRING, n=INTEGER), strict=True)
    for order in itertools.permutations(['"body": "b"', '"title": "t"', '"n": 1']):
        assert "{" + ", ".join(order) + "}" in language
    assert '{"n":1,"title":"t"}' in language
    assert '{"n": 1, "body": "b"}' not in language and '{"n": 1, "title": "t", "n": 1}' not in language


@pytest.mark.parametrize("limit", [{}, {"maxProperties": 4}])
def test_a_model_is_led_to_the_required_properties_before_it_may_invent_others(limit):
    schema = {"properties": {"a": INTEGER, "b": INTEGER}, "required": ["a"]} | limit
    language = Language.of(schema)
    assert '{"b": 1, "a": 1, "x": 1}' in language and '{"a": 1, "x": 1, "y": 1, "b": 1}' in language
    assert '{"x": 1, "a": 1}' not in language and '{"b": 1, "x": 1, "a": 1}' not in language
    assert '{"x": 1, "b": 1, "y": 1, "a": 1}' in Language.of(schema | {"additionalProperties": INTEGER})
    assert '{"x": 1, "a": 1}' in Language.of(schema | {"required": []})


@pytest.mark.parametrize("num_required", [3, 64, 70])
def test_more_properties_than_a_parameter_has_bits(num_required):
    names = [f"p{number}" for number in range(80)]
    language = Language.of(closed(names[:num_required], **dict.fromkeys(names, INTEGER)))
    order = [names[79], *reversed(names[:50]), *names[50:79]]
    assert json.dumps(dict.fromkeys(order, 0)) in language
    for missing in (names[0], names[num_required - 1]):
        assert json.dumps({name: 0 for name in order if name != missing}) not in language


def test_an_object_too_wide_for_any_order_is_still_served():
    names = [f"p{number}" for number in range(2100)]
    assert json.dumps(dict.fromkeys(names[:2], 0)) not in Language.of(closed(names, **dict.fromkeys(names, INTEGER)))


def test_small_and_large_numbers_may_have_exponents():
    language = Language.of({"type": "number", "exclusiveMinimum": 0, "maximum": 6000})
    assert all(text in language for text in ["1e-05", "2.5E-12", "5e3", "5.9e+3"])
    assert not any(text in language for text in ["7e3", "1e4", "-1e-5", "0e0"])


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 1e308), (-3e120, 2e-56), (2e-56, 3e120), (-1e9, -1e-9)])
def test_an_exponent_is_not_cut_short(low, high):
    """A p-value of 1.5e-56 must not end as 1.5e-5."""
    language = Language.of({"type": "number", "minimum": low, "maximum": high})
    for exponent in (-300, -100, -57, -56, -10, -9, -1, 0, 8, 9, 50, 119, 120, 121, 300):
        for text in (f"{digits}e{exponent}" for digits in ("1.5", "2.5", "-2.5", "-3.5")):
            assert (text in language) == (low <= float(text) <= high), text


def test_zero_may_have_a_sign_among_negative_numbers():
    assert "-0.0" in Language.of({"minimum": -1, "maximum": 1})
    assert "-0.0" not in Language.of({"exclusiveMaximum": 0})


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list[Annotated["Cat | Dog", pydantic.Field(discriminator="kind")]] = []


PYDANTIC_VALUES = [
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], Dog(friends=[Cat(), Dog()])),
    (pydantic.UUID4, uuid.UUID("12345678-1234-4234-8234-123456789abc")),
    (pathlib.Path, pathlib.Path("/a b/ü")),
    (bytes, b"abc"),
    (pydantic.SecretStr, pydantic.SecretStr("a")),
    (pydantic.Base64Bytes, b"abcd"),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://me@example.com:8080/a%20b?c=d#e")),
    (pydantic.IPvAnyNetwork, ipaddress.ip_network("2001:db8::/32")),
    (ipaddress.IPv6Address, ipaddress.ip_address("::ffff:1.2.3.4")),
    (datetime.datetime, datetime.datetime(2024, 2, 29, tzinfo=datetime.UTC)),
    (datetime.date, datetime.date(2000, 2, 29)),
    (datetime.timedelta, datetime.timedelta(days=400, hours=1, seconds=1.5)),
    (Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)], decimal.Decimal("123.45")),
    (dict[Literal["a", "b"], int], {"b": 1, "a": 2}),
    (dict[Annotated[str, pydantic.Field(pattern="^x")], int], {"xy": 1}),
    (dict[uuid.UUID, int], {uuid.UUID(int=1): 1}),
    (tuple[int, str], (1, "a")),
    (set[Literal["r", "w", "x"]], {"w", "r"}),
    (Annotated[float, pydantic.Field(ge=0, multiple_of=0.25)] | None, 1.75),
]


def short_name(value):
    """A set is sorted, since every process must give a test the same name."""
    return str(sorted(value) if isinstance(value, set) else value)[:24]


@pytest.mark.parametrize(("annotation", "value"), PYDANTIC_VALUES, ids=short_name)
def test_what_pydantic_writes_is_enforced_whole(annotation, value):
    adapter = pydantic.TypeAdapter(annotation)
    schema = adapter.json_schema()
    language = Language.of(schema, strict=True)
    assert adapter.dump_json(value).decode() in language
    text = next(filter(None, (language.walk(random.Random(seed)) for seed in range(20))))
    assert Draft202012Validator(schema).is_valid(json.loads(text))


def test_a_union_needs_its_tag_though_the_tag_has_a_default():
    schema = pydantic.TypeAdapter(PYDANTIC_VALUES[0][0]).json_schema()
    for each in (schema, {key: value for key, value in schema.items() if key != "discriminator"}):
        language = Language.of(each, strict=True)
        assert '{"lives": 1, "kind": "cat"}' in language
        assert '{"lives": 1}' not in language and '{"lives": "1", "kind": "cat"}' not in language


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.+-]+@([a-z0-9-]+\.)+[a-z]{2,}$"},
            "a.b@c.de",
            "a..b@c.de",
        ),
        ({"format": "cuid2", "pattern": "^[0-9a-z]+$"}, "a1", "A"),
        ({"format": "time", "pattern": r"^\d\d:\d\d$"}, "10:30", "10:30:00Z"),
        ({"format": "time", "pattern": "^1"}, "10:30:00Z", "1x"),
        ({"format": "date-time", "pattern": r"^[\d-]+T\d\d:\d\dZ$"}, "2020-02-02T10:30Z", "2020-02-02T10:30:00Z"),
        ({"format": "date-time", "pattern": "Z$"}, "2020-02-02T10:30:00Z", "2020-02-02T10:30Z"),
        ({"format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}, "abz", "ab"),
        ({"$defs": {"A": closed(a={"$ref": "#"}) | {"id": "A"}}, "items": {"$ref": "#/$defs/A"}}, [{"a": []}], [1]),
        ({"allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}, "abz", "ab"),
        ({"pattern": "(?i)^yes$"}, "YeS", "no"),
        ({"pattern": "^[[:alpha:]]+$"}, "ab", "a1"),
        ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}, 2**53 - 1, 2**53),
        ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, {"a": "1"}),
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
        ({"items": [STRING], "additionalItems": INTEGER}, ["a", 1], ["a", "b"]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (closed(a=INTEGER, b={"$ref": "#/properties/a"}, c={"$ref": "#"}), {"c": {"b": 1}}, {"c": {"b": "1"}}),
        ({"$ref": "a.json#n", "$defs": {"a": {"$id": "a.json", "$defs": {"b": INTEGER | {"$anchor": "n"}}}}}, 1, "a"),
        ({"dependencies": {"a": ["b"]}}, {"b": 1, "a": 1}, {"a": 1}),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"oneOf": [{"const": number} for number in range(500)]}, 499, 500),
        ({"items": {"enum": ["a", "b", 1]}, "uniqueItems": True, "minItems": 2}, [1, "a"], ["a", "a"]),
        ({"allOf": [{"properties": {"a": True}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"pattern": "^(a+)+$", "enum": ["a" * 40 + "!", "aa"]}, "aa", "a" * 40 + "!"),
        ({"patternProperties": dict.fromkeys(["^a$|^b$", "^[cd]$", "^[ef]$", "^[gh]$"], INTEGER)}, {"c": 1}, {"c": ""}),
    ],
    ids=lambda each: str(each)[:30],
)
def test_what_zod_and_people_write_is_enforced_whole(schema, good, bad):
    language = Language.of(schema, strict=True)
    assert json.dumps(good) in language and json.dumps(bad) not in language


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("contains", {"type": "array", "contains": STRING}),
        ("format", {"format": "colour"}),
        ("multipleOf", {"multipleOf": 0.07}),
        ("multipleOf", {"multipleOf": 3e10}),
        ("pattern", {"pattern": r"(a)\1"}),
        ("$ref", {"$ref": "https://example.com/other.json"}),
        ("required", {"type": "object", "required": True}),
        ("not", {"not": {"multipleOf": 2}}),
        ("oneOf", {"oneOf": [{"items": STRING}, {"items": INTEGER}]}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_if_strict_and_otherwise_reported(keyword, schema):
    whole = closed(["n"], odd=schema, n=INTEGER)
    with pytest.raises(RequestError) as refusal:
        Language.of(whole, strict=True)
    assert keyword in refusal.value.message and refusal.value.param == "field"
    for _ in range(2):  # The second grammar comes from memory.
        language = Language.of(whole)
        assert language.unenforced == {keyword}
    assert '{"n": 1}' in language and '{"n": "1"}' not in language


@pytest.mark.parametrize(("pattern", "good", "bad"), [("(?x)^ a b $", "ab", " a b "), ("^a{2}{2}$", "aaaa", "aa{2}")])
def test_a_pattern_that_only_llguidance_reads_is_enforced_though_not_strict(pattern, good, bad):
    language = Language.of({"pattern": pattern})
    assert json.dumps(good) in language and json.dumps(bad) not in language and not language.unenforced


@pytest.mark.parametrize(
    "limits",
    [
        {"format": "uuid", "maxLength": 32},
        {"format": "date", "pattern": r"^\d\d/\d\d/\d{4}$"},
        {"format": "date-time", "pattern": r"^\d{4}-\d\d-\d\d$"},
        {"pattern": "^[a-z]{2,3}$", "minLength": 4},
    ],
)
def test_a_string_whose_limits_conflict_is_not_offered(limits):
    language = Language.of(closed(odd=STRING | limits))
    assert {language.walk(random.Random(seed)) for seed in range(10)} == {"{}"}
    with pytest.raises(RequestError, match="no value satisfies"):
        Language.of(closed(["odd"], odd=STRING | limits))


def test_a_keyword_that_limits_no_possible_value_is_not_reported():
    assert '"a"' in Language.of(STRING | {"uniqueItems": True, "contains": False, "x-unknown": 1}, strict=True)


def test_parts_of_a_document_resolve_their_references_in_it():
    root = closed(a={"$ref": "#/$defs/n"}, b={"$ref": "#/properties/a"}) | {"$defs": {"n": INTEGER}}
    writer = new_writer()
    parts = [writer.json(part, strict=True, param="field", root=root) for part in root["properties"].values()]
    language = Language(writer, ' ";" '.join(parts))
    assert "1;2" in language and '1;"2"' not in language


def chain(length, link):
    definitions = {str(number): link({"$ref": f"#/$defs/{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): INTEGER}}


@pytest.mark.parametrize(
    "schema",
    [
        chain(40, lambda inner: {"anyOf": [inner, dict(inner)]}),
        chain(40, lambda inner: {"not": {"oneOf": [inner, dict(inner), STRING]}}),
        chain(2000, lambda inner: closed(a=inner)),
        chain(2000, lambda inner: inner),
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]},
        {"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(500)}},
        {"anyOf": [{"maxLength": n} for n in range(300)], "dependencies": {str(n): [] for n in range(900)}},
        {"pattern": "(a|$)" * 40},
        {"pattern": "a{1," + " " * 100_000 + "(?<!a)"},
        {"$ref": "#"},
    ],
    ids=["unions", "negations", "depth", "refs", "products", "dependencies", "gaps", "anchors", "spaces", "itself"],
)
def test_a_schema_that_would_explode_is_served_or_refused_in_bounded_time(schema):
    began, writer = time.thread_time(), new_writer()
    try:  # Compiling it is for a worker's matcher process, which may die of it.
        grammar = finish(
            writer.finish(writer.json(schema, strict=False, param="field"), param="field", ignored=Ignored())
        )
        assert len(grammar) < 2 << 20
    except RequestError as error:
        assert error.param == "field"
    assert time.thread_time() - began < 10
