"""Reads a schema object as a formula over shapes and other schemas: its references, combinations and conditions."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.keywords import KeywordReader, is_name_list, is_schema, is_schema_list
from kvrelay.services.tokenizer.grammar.schema.negation import lacking
from kvrelay.services.tokenizer.grammar.schema.references import References
from kvrelay.services.tokenizer.grammar.schema.shapes import Gap, Kind, Not, Schema, Shape, kind_of

Term = Schema | Shape


@dataclass(frozen=True, eq=False)
class Clause:
    """A value must satisfy one of the branches, and so every term of that branch."""

    keyword: str
    branches: tuple[tuple[Term, ...], ...]
    is_exclusive: bool = False  # It must satisfy no more than one. Each branch is then a single schema.
    tag: str | None = None  # This property tells the branches apart, says OpenAPI's `discriminator`.


class FormulaReader:
    """Reads each schema object once, so that a formula's terms can be told apart by identity."""

    def __init__(self, root: Any, budget: Budget) -> None:
        self._budget = budget
        self._keywords = KeywordReader(budget)
        self._references = References(root, budget)
        self._clauses: dict[int, tuple[list[Clause], object]] = {}  # Each holds its schema, to keep the id in use.
        self._negations: dict[tuple[int, str], Not] = {}

    def clauses(self, schema: dict[str, Any]) -> list[Clause]:
        """A value satisfies the schema if it satisfies all of these. `unevaluatedProperties` is left to the caller."""
        if id(schema) not in self._clauses:
            self._clauses[id(schema)] = list(self._read(schema)), schema
        return self._clauses[id(schema)][0]

    def negate(self, schema: Schema, keyword: str) -> Schema:
        if isinstance(schema, bool):
            return not schema
        if isinstance(schema, Not):
            return schema.schema
        return self._negations.setdefault((id(schema), keyword), Not(schema, keyword))

    def _read(self, schema: dict[str, Any]) -> Iterator[Clause]:
        yield _only("type", self._keywords.read(schema))
        if "$ref" in schema:
            target = self._references.target(schema)
            yield _gap("$ref") if target is None else _only("$ref", target)
        if "const" in schema:
            yield self._constants("const", [schema["const"]])
        if "enum" in schema:
            yield self._constants("enum", schema["enum"]) if isinstance(schema["enum"], list) else _gap("enum")
        for keyword in ("allOf", "anyOf", "oneOf"):
            if keyword in schema:
                yield _combination(keyword, schema)
        if "not" in schema:
            yield _only("not", self.negate(schema["not"], "not")) if is_schema(schema["not"]) else _gap("not")
        if "if" in schema and ("then" in schema or "else" in schema):
            yield self._condition(schema["if"], schema.get("then", True), schema.get("else", True))
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            if keyword in schema:
                yield from _dependencies(keyword, schema[keyword])

    def _constants(self, keyword: str, values: list[Any]) -> Clause:
        self._budget.spend(len(values))
        simple = [value for value in values if not isinstance(value, list | dict)]
        scalars = frozenset(value for value in simple if kind_of(value) & Kind.SCALAR)
        kinds = functools.reduce(operator.or_, set(map(kind_of, simple)), Kind(0))
        if kinds & Kind.NUMBER:
            kinds |= Kind.NUMBER  # The values say which numbers, and so its opposite need not tell their kinds apart.
        terms: list[Term] = [Shape(kinds, values=scalars)] if simple else []
        terms += [_schema_of_constant(value) for value in values if isinstance(value, list | dict)]
        return Clause(keyword, tuple((term,) for term in terms))

    def _condition(self, test: Any, then: Any, otherwise: Any) -> Clause:
        if not all(map(is_schema, (test, then, otherwise))):
            return _gap("if")
        return Clause("if", ((test, then), (self.negate(test, "if"), otherwise)))


def _only(keyword: str, *terms: Term) -> Clause:
    return Clause(keyword, (terms,))


def _gap(keyword: str, kinds: Kind = Kind.ANY) -> Clause:
    return _only(keyword, Shape(gaps=(Gap(keyword, kinds),)))


def _combination(keyword: str, schema: dict[str, Any]) -> Clause:
    parts = schema[keyword]
    if not is_schema_list(parts):
        return _gap(keyword)
    if keyword == "allOf":
        return _only(keyword, *parts)
    discriminator = schema.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    branches = tuple((part,) for part in parts)
    return Clause(keyword, branches, is_exclusive=keyword == "oneOf", tag=tag if isinstance(tag, str) else None)


def _dependencies(keyword: str, dependencies: Any) -> Iterator[Clause]:
    if not isinstance(dependencies, dict):
        yield _gap(keyword, Kind.OBJECT)
        return
    for name, needs in dependencies.items():
        if is_name_list(needs) or is_schema(needs):
            consequence = Shape(required=tuple(needs)) if isinstance(needs, list) else needs
            yield Clause(keyword, ((lacking(name, Kind.ANY),), (Shape(Kind.OBJECT, required=(name,)), consequence)))
        else:
            yield _gap(keyword, Kind.OBJECT)


def _schema_of_constant(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "maxProperties": len(value)}
