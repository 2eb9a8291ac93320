"""Puts one grammar together from a client's constraints and a format's markers, and has it checked."""

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson
from llguidance import regex_to_lark

from kvrelay.services.tokenizer.bounded_json import check_schema
from kvrelay.services.tokenizer.grammar.check import CheckerBusy, GrammarChecker
from kvrelay.services.tokenizer.grammar.continuation import read_prefix
from kvrelay.services.tokenizer.grammar.lark import NOTHING, Rules, either, literal, nested
from kvrelay.services.tokenizer.grammar.schema.budget import TooComplex
from kvrelay.services.tokenizer.grammar.schema.documents import Method, SchemaUse, Unenforced, write_schemas
from kvrelay.services.tokenizer.ignored import Ignored, Reason
from kvrelay.services.tokenizer.job import Constraint, ConstraintKind
from kvrelay.services.tokenizer.steps import INLINE_SIZE, Steps
from kvrelay.shared.errors import invalid
from kvrelay.shared.grammar.source import with_prefix

# llguidance's own compiler enforces a few cases of these that ours leaves out.
_KNOWN_TO_LLGUIDANCE = {
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "pattern",
    "patternProperties",
    "minProperties",
    "maxProperties",
}
_MAX_RECENT_GRAMMARS = 256
_MAX_RECENT_CHARS = 4 << 20
_CHECKING_SIZE = 1 << 16
_MAX_REMEMBERED_CHARS = 1 << 16

_checker = GrammarChecker()
_find_problem_once = functools.lru_cache(maxsize=256)(_checker.find_problem)


@dataclass(frozen=True)
class _Written:
    grammar: str
    unenforced: list[Unenforced]


@dataclass
class Memo:
    """What the grammars of one request share, so that a batch pays once for what its prompts have in common."""

    written: dict[bytes, _Written] = field(default_factory=dict)  # Equal grammars come out as the same object.


class _Recent:
    """The latest grammars, by a digest of what they were written from. An agent sends its tools with every turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._written: OrderedDict[bytes, _Written] = OrderedDict()
        self._num_chars = 0

    def get(self, digest: bytes) -> _Written | None:
        with self._lock:
            if digest in self._written:
                self._written.move_to_end(digest)
            return self._written.get(digest)

    def add(self, digest: bytes, written: _Written) -> None:
        with self._lock:
            if self._written.setdefault(digest, written) is written:
                self._num_chars += len(written.grammar)
            while self._num_chars > _MAX_RECENT_CHARS or len(self._written) > _MAX_RECENT_GRAMMARS:
                self._num_chars -= len(self._written.popitem(last=False)[1].grammar)


_recent = _Recent()


class GrammarWriter(Rules):
    """Writes one grammar. Its methods are cheap, and return expressions. `finish` does the work that schemas take."""

    def __init__(self, added_ids: Mapping[str, int], memo: Memo | None = None) -> None:
        super().__init__()
        self.added_ids = added_ids
        self._memo = memo or Memo()
        self._schemas: list[SchemaUse] = []

    def marker(self, text: str) -> str:
        """The marker's own token, if the model has one, or else its text."""
        if text in self.added_ids:
            return f"<[{self.added_ids[text]}]>"
        return literal(text) if text else ""

    def json(self, schema: Any, *, strict: bool, param: str, root: Any = None) -> str:
        """A JSON value that follows the schema. If that is a part of a larger one, `root` is where `$ref` looks.

        A keyword that cannot be enforced is refused if `strict`, and otherwise reported, both under the name `param`.
        """
        name = self.new_name()
        self._schemas.append(SchemaUse(name, schema, schema if root is None else root, strict, param))
        return name

    def constraint(self, constraint: Constraint) -> str:
        value, param = constraint.value, constraint.param
        check_schema(value, param)
        if constraint.kind is ConstraintKind.JSON:
            return self.json(value, strict=constraint.strict, param=param)
        if constraint.kind is ConstraintKind.REGEX:
            return self.rule(f"/{regex_to_lark(value, 'dw')}/" if value else NOTHING)
        if constraint.kind is ConstraintKind.LARK:
            return self.rule(nested(value))
        if not value:
            raise invalid(f"{param} has nothing to choose from", param)
        return self.terminal(either(map(literal, value)))

    def finish(self, start: str, *, param: str, ignored: Ignored, prefix: str = "") -> Steps[str]:
        """The checked grammar for the expression `start`. A refusal names `param`.

        `prefix` is text that the prompt ends with and that the grammar should take as already written.
        """
        lines = [f"start: {start}", *self.lines]
        digest, num_bytes = yield from self._digest(lines)
        written = self._memo.written.get(digest) or _recent.get(digest)
        if written is None:
            written, is_checked = yield from self._write(lines, num_bytes, param)
            if is_checked:
                _recent.add(digest, written)
        self._memo.written[digest] = written
        for each in written.unenforced:
            ignored.add(Reason.UNENFORCED, f"{each.param}:{each.keyword}")
        if not prefix:
            return written.grammar
        given = yield from read_prefix(prefix, has_json=bool(self._schemas), param=param)
        return with_prefix(written.grammar, given)

    def _digest(self, lines: list[str]) -> Steps[tuple[bytes, int]]:
        """A name for all that the grammar is written from, and the size of its schemas."""
        yield INLINE_SIZE + 1
        digest = hashlib.sha256(orjson.dumps(lines))
        root_places: dict[int, int] = {}
        num_bytes = 0
        for use in self._schemas:
            is_new = id(use.root) not in root_places
            place = root_places.setdefault(id(use.root), len(root_places))
            root = use.root if is_new else None
            data = orjson.dumps(
                [use.rule_name, use.strict, use.param, place, root, use.schema is use.root or [use.schema]]
            )
            digest.update(data)
            num_bytes += len(data)
            yield len(data)
        return digest.digest(), num_bytes

    def _write(self, lines: list[str], num_bytes: int, param: str) -> Steps[tuple[_Written, bool]]:
        """Tries each way to write the schemas, the best first. Also returns whether the checker had time for it."""
        refusal, is_too_complex = None, False
        for method in Method if self._schemas else [Method.EXACT]:
            if method is Method.WITHOUT_CONDITIONS and all(use.strict for use in self._schemas):
                continue
            try:
                rules = yield from write_schemas(self._schemas, method, num_bytes)
            except TooComplex:
                is_too_complex = True
                continue
            if gaps := [each for each in rules.unenforced if each.is_strict]:
                keywords = ", ".join(each.keyword for each in gaps if each.param == gaps[0].param)
                problem = f"it is strict, and no grammar enforces its {keywords}; without strict the rest is enforced"
                refusal = refusal or invalid(f"{gaps[0].param} cannot be enforced: {problem}", gaps[0].param)
                if _llguidance_may_enforce(gaps):
                    continue
                raise refusal
            grammar = "\n".join([*lines, *rules.lines])
            try:
                # A check that passed a limit is left to the worker too.
                problem = (yield from _find_problem(grammar)) or ""
                if not problem and (whole := (yield from self._close_gaps(lines, rules.unenforced, num_bytes))):
                    return _Written(whole, []), True
            except CheckerBusy:  # The worker that compiles the grammar will refuse it, if it must.
                return _Written(grammar, rules.unenforced), False
            if not problem:
                return _Written(grammar, rules.unenforced), True
            if is_too_complex:
                problem = f"it is too complex to be enforced in part, and as a whole it fails: {problem}"
            refusal = refusal or invalid(f"{param} cannot be enforced: {problem}", param)
        assert refusal
        raise refusal

    def _close_gaps(self, lines: list[str], gaps: list[Unenforced], num_bytes: int) -> Steps[str]:
        """The grammar by llguidance's own compiler, if that is sure to enforce what ours left out, or else "".

        Nothing is then reported, so a check that passes its limits is not enough. Raises CheckerBusy.
        """
        # llguidance would resolve the references of a document's part in that part.
        are_documents = all(use.schema is use.root for use in self._schemas)
        if not (gaps and are_documents and _llguidance_may_enforce(gaps)):
            return ""
        rules = yield from write_schemas(self._schemas, Method.LLGUIDANCE, num_bytes)
        grammar = "\n".join([*lines, *rules.lines])
        problem = yield from _find_problem(grammar)
        return grammar if problem == "" else ""


def _llguidance_may_enforce(gaps: list[Unenforced]) -> bool:
    return all(each.keyword in _KNOWN_TO_LLGUIDANCE for each in gaps)


def _find_problem(grammar: str) -> Steps[str | None]:
    """A client may repeat its mistake, so the verdicts on all but long grammars are remembered."""
    yield _CHECKING_SIZE + len(grammar) // 8
    return _find_problem_once(grammar) if len(grammar) <= _MAX_REMEMBERED_CHARS else _checker.find_problem(grammar)
