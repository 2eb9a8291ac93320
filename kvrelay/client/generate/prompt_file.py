"""Reads a file of prompts as people save them: any Unicode encoding, any line ending, blank lines anywhere."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvrelay.shared.runtime.text import decode_text

# What may stand between two rows. Files that were joined end to end have a byte-order mark in the middle.
_GAP = re.compile(r"[\s\ufeff,\[\]]*")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Row:
    """One record of the file. A line of text, or a JSON string, is the field `prompt`."""

    line: int
    fields: dict[str, Any]


def read_rows(data: bytes, name: str, input_format: str) -> list[Row]:
    """`input_format` is the value of --input-format. Raises ValueError, naming the line."""
    text = decode_text(data)
    looks_like_json = name.lower().endswith((".jsonl", ".ndjson", ".json")) or _JSON_START.match(text)
    is_json = input_format == "jsonl" or (input_format == "auto" and looks_like_json)
    rows = list(_json_rows(text) if is_json else _text_rows(text))
    if not rows:
        raise ValueError("it has no prompts")
    return rows


def with_whole_numbers(value: Any) -> Any:
    """Turns each 3.0 into 3. pandas writes the integers of a column that has gaps as floats."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, list):
        return [with_whole_numbers(item) for item in value]
    if isinstance(value, dict):
        return {name: with_whole_numbers(item) for name, item in value.items()}
    return value


def _text_rows(text: str) -> Iterator[Row]:
    # splitlines() would also split at characters that a prompt may hold, such as U+2028.
    for number, line in enumerate(text.split("\n"), start=1):
        if prompt := line.lstrip("\ufeff").strip():
            yield Row(number, {"prompt": prompt})


def _json_rows(text: str) -> Iterator[Row]:
    """A row may span lines. Rows may be the items of an array, whose brackets are read here to keep count of lines."""
    decoder = json.JSONDecoder(parse_constant=_constant)
    line, start, end = 1, 0, 0
    open_arrays = 0
    while gap := _GAP.match(text, end):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        open_arrays += gap[0].count("[") - gap[0].count("]")
        if start == len(text):
            break
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too large or too deep")
            raise ValueError(f"line {line} is not valid JSON ({reason}); for text, use --input-format text") from None
        if open_arrays not in (0, 1) or not isinstance(value, str | dict):
            raise ValueError(f"line {line} must be an object or a string")
        yield Row(line, {"prompt": value} if isinstance(value, str) else value)
    if open_arrays:
        raise ValueError("its brackets do not match; it may have been cut short")


def _constant(name: str) -> float | None:
    """Python writes a gap in a pandas column as NaN."""
    return None if name == "NaN" else float(name)
