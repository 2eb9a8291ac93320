"""The rules for all the schemas of one grammar, written in one of three ways."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from kvrelay.services.tokenizer.grammar.lark import Rules
from kvrelay.services.tokenizer.grammar.schema.budget import SIZE_PER_UNIT, Budget, BudgetSpent, SchemaError, TooComplex
from kvrelay.services.tokenizer.grammar.schema.values import COLON, COMMA, ValueWriter
from kvrelay.services.tokenizer.steps import Steps
from kvrelay.shared.errors import invalid

# The work that a grammar's schemas may take, in the units of `Budget`.
_USUAL_UNITS = 10_000
_BASE_UNITS = 100_000
_UNITS_PER_BYTE = 8
_MAX_UNITS = 1_000_000

_LLGUIDANCE_STYLE = {
    "whitespace_flexible": False,
    "item_separator": COMMA,
    "key_separator": COLON,
    "json_allow_general_unicode_escapes": True,
}


class Method(Enum):
    EXACT = auto()
    WITHOUT_CONDITIONS = auto()  # This leaves out `not`, `if`, dependencies and the exclusiveness of `oneOf`.
    LLGUIDANCE = auto()  # Its compiler enforces all or nothing, and keeps properties in the schema's order.


@dataclass(frozen=True)
class SchemaUse:
    """A place in a grammar where a JSON value goes."""

    rule_name: str
    schema: Any
    root: Any  # References are resolved in this document.
    strict: bool
    param: str


class Unenforced(NamedTuple):
    param: str
    keyword: str
    is_strict: bool


@dataclass
class SchemaRules:
    lines: list[str] = field(default_factory=list)
    unenforced: list[Unenforced] = field(default_factory=list)


def write_schemas(uses: Sequence[SchemaUse], method: Method, num_bytes: int) -> Steps[SchemaRules]:
    """`num_bytes` is the size of the schemas as JSON. Raises TooComplex, or RequestError for an invalid schema."""
    if method is Method.LLGUIDANCE:
        return SchemaRules([f"{use.rule_name}: %json {_for_llguidance(use)}" for use in uses])
    limit = min(_BASE_UNITS + _UNITS_PER_BYTE * num_bytes, _MAX_UNITS)
    # One step may spend a whole budget. So the first try has a small one, and a second moves to a slower lane.
    usual_units = _USUAL_UNITS + num_bytes
    with contextlib.suppress(BudgetSpent):
        yield num_bytes * SIZE_PER_UNIT
        return (yield from _write_within(Budget(min(usual_units, limit)), uses, method))
    yield limit * SIZE_PER_UNIT
    return (yield from _write_within(Budget(limit), uses, method))


def _write_within(budget: Budget, uses: Sequence[SchemaUse], method: Method) -> Steps[SchemaRules]:
    rules = Rules(prefix="0_")
    writers: dict[tuple[int, str, bool], ValueWriter] = {}
    for use in uses:
        key = (id(use.root), use.param, use.strict)
        if key not in writers:
            writers[key] = ValueWriter(rules, use.root, budget, with_conditions=method is Method.EXACT)
        try:
            rules.define(use.rule_name, (yield from writers[key].write(use.schema)))
        except SchemaError as error:
            raise invalid(f"{use.param} cannot be enforced: {error}", use.param) from None
        except RecursionError:
            raise TooComplex from None
    unenforced = (
        Unenforced(param, keyword, strict)
        for (_, param, strict), writer in writers.items()
        for keyword in writer.unenforced
    )
    return SchemaRules(rules.lines, list(dict.fromkeys(unenforced)))


def _for_llguidance(use: SchemaUse) -> str:
    schema = use.schema if isinstance(use.schema, dict) else {"allOf": [use.schema]}
    root = use.root if isinstance(use.root, dict) else {}
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return json.dumps(definitions | schema | {"x-guidance": _LLGUIDANCE_STYLE})
