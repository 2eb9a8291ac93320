"""Random schemas and patterns, judged by their grammars and by `jsonschema` and `re`."""

import itertools
import json
import random
import re
from decimal import Decimal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.conflicts import ConflictFinder
from kvrelay.services.tokenizer.grammar.schema.pattern_parser import parse_pattern
from kvrelay.services.tokenizer.grammar.schema.patterns import search
from kvrelay.services.tokenizer.grammar.schema.shapes import Count, Pattern, Shape
from kvrelay.shared.errors import RequestError
from tests.support.languages import Language

NAMES = ["a", "b", "ab", "ü"]
SCALARS = [None, True, False, 0, 1, 2, -3, 1.5, "", "a", "b", "ab", "ü"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.45:
        return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(0, 3))}
    if kind < 0.6:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice(SCALARS)


def random_schema(rng, depth=2):
    if rng.random() < 0.08:
        return rng.random() < 0.7

    def inner():
        return random_schema(rng, depth - 1)

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES[:-1], 2)]),
        "enum": lambda: [random_value(rng, rng.random() < 0.2) for _ in range(4)],
        "required": names,
        "dependentRequired": lambda: {rng.choice(NAMES): names()},
        "pattern": lambda: rng.choice(["^a", "b$", "ü|^$"]),
        "uniqueItems": lambda: True,
        **dict.fromkeys(
            ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), lambda: rng.choice([0, 1, 1.5])
        ),
        **dict.fromkeys(
            [bound + what for bound in ("min", "max") for what in ("Length", "Items", "Properties")],
            lambda: rng.randint(0, 2),
        ),
    }
    nested_makers = {
        "properties": lambda: {name: inner() for name in names()},
        "patternProperties": lambda: {pattern: inner() for pattern in rng.sample(["^a", "b$"], rng.randint(1, 2))},
        "dependentSchemas": lambda: {rng.choice(NAMES): inner()},
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties", "propertyNames", "items", "not"), inner),
        **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), lambda: [inner(), inner()]),
    }
    schema = {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randint(0, 3))}
    if depth:
        schema |= {keyword: nested_makers[keyword]() for keyword in rng.sample(list(nested_makers), rng.randint(0, 2))}
        if rng.random() < 0.3:
            schema["properties"] = nested_makers["properties"]()
        if rng.random() < 0.1:
            schema |= {"if": inner(), "then": inner(), "else": inner()}
    if "properties" in schema:  # Without it, unlisted properties wait for the required ones.
        schema.setdefault("additionalProperties", True)
    return schema


def check_schema(seed):
    rng = random.Random(seed)
    schema = {"allOf": [random_schema(rng)]}
    is_valid = Draft202012Validator(schema).is_valid
    values = [random_value(rng) for _ in range(40)]
    try:
        language = Language.of(schema)
    except RequestError as error:
        assert "no value satisfies" in error.message and not any(map(is_valid, values)), schema
        return
    for value in values:
        is_admitted = json.dumps(value, ensure_ascii=rng.random() < 0.5) in language
        assert is_admitted == is_valid(value) or (is_admitted and language.unenforced), (schema, value)
    for _ in range(3):
        if (text := language.walk(rng, max_tokens=60)) and not language.unenforced:
            assert is_valid(json.loads(text)) or has_repeated_names(text), (schema, text)


def has_repeated_names(text):
    """A grammar cannot keep apart names that no schema lists."""
    found = []
    json.loads(text, object_pairs_hook=lambda pairs: found.append(len(dict(pairs)) < len(pairs)))
    return any(found)


@pytest.mark.parametrize("first_seed", [0, 50])
def test_a_grammar_admits_what_the_validator_does_and_more_only_if_it_says_so(first_seed):
    for seed in range(first_seed, first_seed + 50):
        check_schema(seed)


def random_pattern(rng, depth=2):
    def atom():
        if depth and rng.random() < 0.3:
            opener = rng.choice(["(", "(?:", "(?=", "(?!"])
            return f"{opener}{random_pattern(rng, depth - 1)})" + (
                "" if opener[-1] in "=!" else rng.choice(["", "?", "*"])
            )
        letter = rng.choice(["a", "ü", "😀", "/", '"', ".", "[^a]", "[a-ü]", r"\d", r"\\", r"\u00fc"])
        return letter + rng.choice(["", "", "*", "+?", "{2}", "{0,1}"])

    def branch():
        return rng.choice(["", "^"]) + "".join(atom() for _ in range(rng.randint(1, 3))) + rng.choice(["", "$"])

    return "|".join(branch() for _ in range(rng.randint(1, 2)))


def check_pattern(seed):
    rng = random.Random(seed)
    pattern = random_pattern(rng)
    tree, language = parse_pattern(pattern, Budget(10**6)), Language.of({"pattern": pattern})
    for _ in range(30):
        text = "".join(rng.choices('aü😀/"\\1', k=rng.randint(0, 4)))
        matches = bool(re.search(pattern, text))
        assert search(tree, text, Budget(10**6)) == matches, (pattern, text)
        spelled = json.dumps(text, ensure_ascii=rng.random() < 0.5).replace("/", rng.choice(["/", "\\/"]))
        assert (spelled in language) == (matches or bool(language.unenforced)), (pattern, text)


def test_a_pattern_speaks_of_characters_however_they_are_spelled():
    for seed in range(60):
        check_pattern(seed)


def test_patterns_and_lengths_conflict_only_if_no_string_fits_them():
    rng, budget = random.Random(0), Budget(10**9)
    texts = ["".join(chars) for size in range(4) for chars in itertools.product('aü😀/"\\1', repeat=size)]
    for _ in range(500):
        patterns = [random_pattern(rng) for _ in range(rng.randint(1, 2))]
        length = Count(rng.randint(0, 3), rng.choice([None, 2, 3]))
        shape = Shape(length=length, patterns=tuple(Pattern(parse_pattern(each, budget), "") for each in patterns))
        if ConflictFinder(budget).has_no_string(shape):
            fitting = (text for text in texts if all(re.search(each, text) for each in patterns))
            assert not any(length.allows(len(text)) for text in fitting), (patterns, length)


@pytest.mark.parametrize(
    "pattern",
    [
        *("[^]]", "[]a]", "[a-z&&[^b]]", "[a-z--b]", "[a-b~~b-c]", "[a[0-9]]", "[[:^alpha:]]", "a{ 1, 2 }"),
        *("(?i:a)b", "a(?i)b", "((?i)a)b", "(?i)a(?-i:b)", "(?s:.).", "(?u)a"),
    ],
)
def test_a_pattern_in_rusts_syntax_means_what_it_does_to_pydantic(pattern):
    pattern = f"^{pattern}$"
    validator = pydantic.TypeAdapter(pydantic.constr(pattern=pattern)).validator
    language = Language.of({"pattern": pattern})
    assert "%json" not in language.grammar  # llguidance's own compiler would fix the order of properties.
    for text in [*"abc1]&-~[ü", "aa", "ab", "Ab", "aB", "a]", "\na", "a\n"]:
        assert (json.dumps(text) in language) == validator.isinstance_python(text), text


@pytest.mark.parametrize("pattern", ["^[^[]+$", "^[+--]$", "^[!&&?]$", "^a{,2}$"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pattern_that_rust_cannot_read_means_what_it_does_to_python(pattern):
    language = Language.of({"pattern": pattern}, strict=True)
    for text in [*"a[,&!", "", "aa", "aaa", "a{,2}"]:
        assert (json.dumps(text) in language) == bool(re.search(pattern, text)), text


BOUNDS = [-10, -1.5, -0.25, 0, 0.001, 0.5, 1, 1.5, 12.75, 100, 1.7976931348623157e308]
NUMBERS = [*map(str, BOUNDS[:-1]), "0.0", "1.50", "0.10", "12.7", "-0.2", "-1.0", "99.99", "101", "9007199254740993"]


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_bounds_on_numbers_are_exact(kind):
    rng = random.Random(0)
    for _ in range(40):
        low, high = sorted(rng.sample(BOUNDS, 2))
        schema = {"type": [kind, "null"], rng.choice(["minimum", "exclusiveMinimum"]): low}
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
        language, is_valid = Language.of(schema), Draft202012Validator(schema).is_valid
        for text in NUMBERS:
            expected = is_valid(json.loads(text)) and (kind == "number" or "." not in text)
            assert (text in language) == expected, (schema, text)
        assert is_valid(json.loads(language.walk(rng) or "null")), schema


@pytest.mark.parametrize("kind", ["number", "integer"])
@pytest.mark.parametrize("step", ["1e-8", "0.01", "0.25", "1", "2.5", "3", "8", "15", "1000", "1e10"])
def test_multiples_are_exact_however_many_zeros_end_them(kind, step):
    step = Decimal(step)
    values = [step * times / 2 for times in (-202, -4, -2, -1, 0, 1, 2, 3, 6, 14, 20, 22, 200)]
    for low, high in [(None, None), (0, 10 * step), (-2 * step, step * 3 / 2)]:
        bounds = {} if high is None else {"exclusiveMinimum": float(low), "maximum": float(high)}
        language = Language.of({"type": [kind, "null"], "multipleOf": float(step)} | bounds, strict=True)
        for value in values:
            is_valid = value % step == 0 and (high is None or low < value <= high)
            shortest = f"{value.normalize():f}"
            for text in (shortest, shortest + ("0" if "." in shortest else ".0")):
                assert (text in language) == (is_valid and (kind == "number" or "." not in text)), (bounds, text)


def test_the_integers_among_the_multiples_of_a_fraction_are_enforced():
    language = Language.of({"type": "integer", "multipleOf": 0.07}, strict=True)
    assert "14" in language and "15" not in language
