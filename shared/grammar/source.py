"""A grammar as the front door sends it: llguidance's text, perhaps after a line with the output's given beginning.

The beginning travels inside the grammar, so it needs no care of its own when a sequence is resumed or shared.
"""

from dataclasses import dataclass

import orjson
from llguidance import LLParserLimits

_PREFIX_MARK = "%prefix "  # It is not valid Lark, so a worker that does not know it refuses the grammar.

# Time and memory are bounded by the process that runs llguidance. Its own counts need only end hopeless work sooner.
# Verbose errors quote the output.
LIMITS = LLParserLimits(
    initial_lexer_fuel=4_000_000, step_lexer_fuel=2_000_000, step_max_items=1_000_000, verbose_errors=False
)


@dataclass(frozen=True)
class Prefix:
    """Text that the prompt ends with. The grammar starts after the first of its readings that fits."""

    readings: list[str]
    must_fit: bool  # Otherwise the grammar starts at its beginning if none fits.


def with_prefix(grammar: str, prefix: Prefix) -> str:
    return f"{_PREFIX_MARK}{orjson.dumps(prefix).decode()}\n{grammar}"


def split_prefix(source: str) -> tuple[str, Prefix]:
    if not source.startswith(_PREFIX_MARK):
        return source, Prefix([], must_fit=False)
    line, _, grammar = source.partition("\n")
    return grammar, Prefix(**orjson.loads(line.removeprefix(_PREFIX_MARK)))
