"""Reads a file of prompts as people save them: any Unicode encoding, any line ending, blank lines anywhere."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvrelay.client.records import Prompt
from kvrelay.shared.runtime.text import decode_text

_SOURCES = {"prompt": str, "messages": list, "token_ids": list}
_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined have a BOM in the middle


@dataclass(frozen=True)
class Entry:
    line: int
    prompt: Prompt
    options: dict[str, Any] = field(default_factory=dict)
    id: Any = None  # copied to the answer


def read_prompts(data: bytes, name: str, form: str) -> list[Entry]:
    """Raises ValueError, naming the line."""
    text = decode_text(data)
    if form == "auto":
        is_json = name.lower().endswith((".jsonl", ".ndjson", ".json")) or re.match(r'\s*(\[\s*)?\{\s*"', text)
        form = "jsonl" if is_json else "text"
    if form == "text":  # not splitlines(), which also splits at characters that a prompt may hold
        lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
        entries = [Entry(number, line) for number, line in enumerate(lines, start=1) if line]
    else:
        entries = [_entry(number, value) for number, value in _json_values(text)]
    if not entries:
        raise ValueError("it has no prompts")
    return entries


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value and the line where it starts. A value may span lines, and an array stands for its items."""
    decoder = json.JSONDecoder(parse_float=_number)
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too large or too deep")
            raise ValueError(f"line {line} is not valid JSON ({reason}); for text, use --input-format text") from None
        yield from ((line, item) for item in (value if isinstance(value, list) else [value]))


def _number(text: str) -> float:
    """pandas writes 3 as 3.0 in a column that has gaps."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _entry(line: int, value: Any) -> Entry:
    if isinstance(value, str):
        return Entry(line, value)
    options = {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else {}
    sources = [name for name in _SOURCES if name in options]
    if len(sources) != 1:
        raise ValueError(f"line {line} must be an object with one of {', '.join(_SOURCES)}")
    prompt, entry_id = options.pop(sources[0]), options.pop("id", None)
    if not isinstance(prompt, _SOURCES[sources[0]]):
        raise ValueError(f"line {line}: {sources[0]} must be {'a string' if sources == ['prompt'] else 'a list'}")
    return Entry(line, prompt, options, entry_id)
