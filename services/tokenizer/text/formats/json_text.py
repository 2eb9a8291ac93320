"""Reads JSON as a model writes it: in pieces, and not always well formed."""

import json
import re
from typing import Any

import orjson

from kvrelay.services.tokenizer.text.formats.reader import Reader, Reading, Sink

CLOSER_OF = {"{": "}", "[": "]"}
QUOTES = ('"', "'")
SURPLUS_BRACES = re.compile(r"\}*")

_SCALAR = re.compile(r"[\w.+-]*")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "/": "/"}
_PYTHON_ESCAPES = _ESCAPES | {"'": "'"}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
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


def copy_value(text: Reader, sink: Sink, breaks: tuple[str, ...], *, takes_python: bool = False) -> Reading[bool]:
    """Hands `sink` one value exactly as it is written, and says whether the value ended before the text did.

    One of the markers in `breaks` ends it early, unless inside a string, and so does the end of a finished turn. The
    brackets left open are then closed. With `takes_python`, Python's strings and constants in brackets become JSON's.
    """
    first = yield from text.peek()
    if first == '"':
        return (yield from _copy_string(text, sink))
    if first not in CLOSER_OF:
        sink((yield from text.skip(_SCALAR)))
        return bool(first)
    closers: list[str] = []
    stops = (*'{}[]"', *breaks)
    if takes_python:
        stops += ("'", *_PYTHON_CONSTANTS)
    read_string = quoted_as_json if takes_python else _copy_string
    while (found := (yield from text.until(stops, sink))) and found not in breaks:
        if found in QUOTES:
            if not (yield from read_string(text, sink)):
                return False
            continue
        yield from text.take(found)
        sink(_PYTHON_CONSTANTS.get(found, found))
        if found in CLOSER_OF:
            closers.append(CLOSER_OF[found])
        elif found in CLOSER_OF.values():
            closers.pop()
        if not closers:
            return True
    if has_ended := bool(found) or text.is_finished:
        sink("".join(reversed(closers)))
    return has_ended


def quoted_as_json(text: Reader, sink: Sink) -> Reading[bool]:
    """Hands `sink` the string that either of QUOTES opens, and says whether it ended before the text did."""
    quote = yield from text.read(1)
    sink('"')
    yield from _decode_string(text, lambda piece: sink(escape(piece)), quote)
    if has_ended := bool((yield from text.take(quote))):
        sink('"')
    return has_ended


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


def _decode_string(text: Reader, sink: Sink, quote: str = '"') -> Reading[None]:
    """Reads from after the opening quote up to the closing one. An unknown escape is kept as it is written."""
    escapes = _ESCAPES if quote == '"' else _PYTHON_ESCAPES
    while (yield from text.until((quote, "\\"), sink)) == "\\":
        escaped = yield from text.read(2)
        if escaped != "\\u":
            sink(escapes.get(escaped[1:], escaped))
            continue
        digits = yield from _code_unit(text)
        if not digits:
            sink(escaped)
            continue
        if int(digits, 16) in _HIGH_SURROGATES and (yield from text.take("\\u")):
            digits += yield from _code_unit(text)
        sink(bytes.fromhex(digits).decode("utf-16-be", "replace"))


def _code_unit(text: Reader) -> Reading[str]:
    """Reads four hexadecimal digits, or else nothing."""
    return (yield from text.read(4)) if _CODE_UNIT.fullmatch((yield from text.ahead(text.read(4)))) else ""
