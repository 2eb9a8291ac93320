"""Reads JSON as a model writes it: in pieces, and not always well formed."""

import json
import re
from typing import Any

import orjson

from kvrelay.services.tokenizer.text.formats.reader import Reader, Reading, Sink

CLOSER_OF = {"{": "}", "[": "]"}

_SCALAR = re.compile(r"[\w.+-]*")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "/": "/"}
_CODE_UNIT = re.compile(r"[0-9A-Fa-f]{4}")
_HIGH_SURROGATES = range(0xD800, 0xDC00)


def dumps(value: Any) -> str:
    """JSON as transformers' templates write it."""
    return json.dumps(value, ensure_ascii=False)


def escape(text: str) -> str:
    """A piece of a JSON string."""
    return dumps(text)[1:-1]


def loads_or_none(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None


def copy_value(text: Reader, sink: Sink, breaks: tuple[str, ...]) -> Reading[bool]:
    """Hands `sink` one value exactly as it is written, and says whether the value ended before the text did.

    One of the markers in `breaks` ends it early, unless inside a string. The brackets left open are then closed.
    """
    first = yield from text.peek()
    if first == '"':
        return (yield from _copy_string(text, sink))
    if first not in CLOSER_OF:
        sink((yield from text.skip(_SCALAR)))
        return bool(first)
    closers: list[str] = []
    stops = (*'{}[]"', *breaks)
    while found := (yield from text.until(stops, sink)):
        if found == '"':
            yield from _copy_string(text, sink)
            continue
        if found in breaks:
            sink("".join(reversed(closers)))
            return True
        sink((yield from text.read(1)))
        if found in CLOSER_OF:
            closers.append(CLOSER_OF[found])
        else:
            closers.pop()
        if not closers:
            return True
    return False


def read_value(text: Reader, breaks: tuple[str, ...] = ()) -> Reading[str]:
    pieces: list[str] = []
    yield from copy_value(text, pieces.append, breaks)
    return "".join(pieces)


def unwrap_input(text: Reader, sink: Sink) -> Reading[None]:
    """Hands `sink` the free text in a custom tool's `{"input": "…"}`. Other arguments come out as they are."""
    text.record()
    if (yield from text.expect('{\n"input"\n:\n"')):
        text.stop_recording()
        yield from _decode_string(text, sink)
        yield from text.text_until()
    else:
        sink(text.stop_recording())
        yield from text.until((), sink)


def _copy_string(text: Reader, sink: Sink) -> Reading[bool]:
    sink((yield from text.read(1)))
    while (found := (yield from text.until(('"', "\\"), sink))) == "\\":
        sink((yield from text.read(2)))
    sink((yield from text.read(1)))
    return bool(found)


def _decode_string(text: Reader, sink: Sink) -> Reading[None]:
    """Reads from after the opening quote. An escape that JSON lacks is kept as it is written."""
    while (yield from text.until(('"', "\\"), sink)) == "\\":
        escaped = yield from text.read(2)
        if escaped != "\\u":
            sink(_ESCAPES.get(escaped[1:], escaped))
            continue
        digits = yield from text.read(4)
        if not _CODE_UNIT.fullmatch(digits):
            sink(escaped + digits)
            continue
        if int(digits, 16) in _HIGH_SURROGATES and (yield from text.take("\\u")):
            digits += "".join(_CODE_UNIT.findall((yield from text.read(4))))
        sink(bytes.fromhex(digits).decode("utf-16-be", "replace"))
