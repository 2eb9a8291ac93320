"""Reading JSON that a client wrote, at a cost that is known beforehand.

Three bytes of JSON can become a Python object of a hundred, and the parser holds the GIL until it has built them all.
So values are counted before they are parsed. Only arrays of token ids may rightly hold millions of values, and those
are parsed in pieces.
"""

import contextlib
import functools
import re
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.steps import Steps
from kvrelay.shared.errors import RequestError, invalid

_PIECE_BYTES = 1 << 18
_NUM_USUAL_IDS = 1 << 18
_BYTES_PER_SIZE = 4  # Parsing this many bytes is a step of size 1.
_VALUE_MARKS = (b",", b":", b"[", b"{")  # One of these comes before every value and key but the outermost value.
_LONG_ID_ARRAY = re.compile(rb"\[[0-9, \t\r\n]{256,}+\]")


def parse_body(data: bytes) -> Steps[Any]:
    """Raises RequestError if there are too many values, and orjson.JSONDecodeError if the data is not JSON."""
    size = len(data) // _BYTES_PER_SIZE
    yield size
    if len(data) < limits.MAX_JSON_VALUES or _count_marks(data) < limits.MAX_JSON_VALUES:
        return orjson.loads(data)

    structure = b"".join(_without_strings(data))
    yield size
    if structure.count(b"[") >= limits.MAX_JSON_VALUES:  # The search below would start afresh at each of them.
        raise _too_many_values()
    spans = [match.span() for match in _LONG_ID_ARRAY.finditer(structure)]
    gaps = list(zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), len(data)], strict=True))
    if sum(_count_marks(structure[start:end]) for start, end in gaps) + len(spans) >= limits.MAX_JSON_VALUES:
        raise _too_many_values()
    del structure

    # Each long array gives way to one that holds only a name, which the client cannot have guessed.
    prefix = secrets.token_hex(8)
    arrays: dict[str, list[int]] = {}
    outline = [data[: gaps[0][1]]]
    for (start, end), (_, gap_end) in zip(spans, gaps[1:], strict=True):
        name = f"{prefix}{start}"
        arrays[name] = yield from _parse_ids(data, start + 1, end - 1)
        outline += orjson.dumps([name]), data[end:gap_end]
    yield size
    content = orjson.loads(b"".join(outline))
    placeholders = [node for level in _levels(content) for node in level if _is_placeholder(node, arrays)]
    for placeholder in placeholders:
        placeholder[:] = arrays.pop(placeholder[0])
    return content


def _too_many_values() -> RequestError:
    return invalid(f"the body has more than {limits.MAX_JSON_VALUES} JSON values and keys, token ids aside")


def _parse_ids(data: bytes, start: int, end: int) -> Steps[list[int]]:
    """The numbers between an array's brackets."""
    ids: list[int] = []
    usual_ids = _usual_ids()
    while True:
        comma = data.find(b",", start + _PIECE_BYTES, end)
        piece = data[start : end if comma < 0 else comma]
        yield len(piece) // _BYTES_PER_SIZE
        numbers = orjson.loads(b"[" + piece + b"]")
        if not numbers and (ids or comma >= 0):
            raise orjson.JSONDecodeError("an array has a comma too many", "", 0)
        # Arrays share one int object for each usual id, so that a token takes 8 bytes and not 40.
        ids += [usual_ids[number] if number < _NUM_USUAL_IDS else number for number in numbers]
        if len(ids) > limits.MAX_JSON_ARRAY_IDS:
            raise invalid(f"an array in the body has more than the limit of {limits.MAX_JSON_ARRAY_IDS} numbers")
        if comma < 0:
            return ids
        start = comma + 1


@functools.cache
def _usual_ids() -> tuple[int, ...]:
    return tuple(range(_NUM_USUAL_IDS))


def _is_placeholder(node: Any, arrays: dict[str, list[int]]) -> bool:
    return isinstance(node, list) and len(node) == 1 and isinstance(node[0], str) and node[0] in arrays


def _count_marks(data: bytes) -> int:
    return sum(map(data.count, _VALUE_MARKS))


def _without_strings(data: bytes) -> Iterator[bytes]:
    """The data in pieces, with every byte inside a string made an underscore."""
    start, in_string = 0, False
    while start < len(data):
        piece = data[start : start + _PIECE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if start + len(piece) < len(data):
            piece = piece.removesuffix(b"\\")  # It escapes the first byte of the next piece.
        codes = np.frombuffer(piece, np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        yield np.where(inside, np.uint8(ord("_")), codes).tobytes()
        start, in_string = start + len(piece), bool(inside[-1])


def _levels(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays in a value, one level of nesting at a time."""
    level = [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        yield level
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]


def is_too_deep(value: Any) -> bool:
    return any(depth > limits.MAX_SCHEMA_DEPTH for depth, _ in enumerate(_levels(value), start=1))


def check_schema(value: Any, param: str) -> bytes:
    """Bounds the size and the nesting of any JSON value, and returns it as JSON."""
    with contextlib.suppress(orjson.JSONEncodeError):  # It is nested more deeply than orjson writes.
        data = orjson.dumps(value)
        limits.check_count(data, limits.MAX_SCHEMA_BYTES, param, "bytes")
        if not is_too_deep(value):
            return data
    raise invalid(f"{param} is nested more than {limits.MAX_SCHEMA_DEPTH} levels deep", param)


class ValueBudget:
    """Bounds the values in all the JSON texts that one request or conversation carries inside its fields."""

    def __init__(self, limit: int = limits.MAX_JSON_VALUES) -> None:
        self.spent = 0
        self._limit = limit
        self._objects: dict[str, dict[str, Any]] = {}

    def spend(self, data: bytes, param: str) -> None:
        self.spent += 1 + sum(map(_count_marks, _without_strings(data)))
        if self.spent > self._limit:
            raise invalid(f"{param} takes the request past its limit of {self._limit} JSON values and keys", param)

    def parse_object(self, text: str, param: str) -> dict[str, Any]:
        """A text that comes again, as a batch's tools do, costs nothing more and gives the same object."""
        if text not in self._objects:
            self.spend(data := text.encode(), param)
            try:
                value = orjson.loads(data)
            except orjson.JSONDecodeError as error:
                raise invalid(f"{param} is not valid JSON: {error}", param) from None
            if not isinstance(value, dict):
                raise invalid(f"{param} must be a JSON object", param)
            self._objects[text] = value
        return self._objects[text]
