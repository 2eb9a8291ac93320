"""Writing JSON that may be too long to hold, as objects or as bytes: it is made one piece at a time."""

import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import orjson

from kvrelay.services.tokenizer.steps import run_step

_CHUNK_BYTES = 256 << 10
_GAP = b"\0"  # JSON cannot hold this byte, so it can mark where a lazy array goes.


class LazyArray:
    """An array whose items are made as it is written, `batch` at a time. They may hold lazy arrays themselves."""

    def __init__(self, items: Iterable[Any], batch: int) -> None:
        self.items = items
        self.batch = batch


def encode(content: Any) -> bytes:
    return b"".join(_pieces(content))


async def encode_in_chunks(content: Any, size: int) -> AsyncIterator[bytes]:
    """Makes each chunk off the event loop, when the one before has been taken. `size` is that of all the steps."""
    pieces = _pieces(content)
    while chunk := await run_step(size, lambda: _next_chunk(pieces)):
        yield chunk


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            break
    return bytes(chunk)


def _pieces(content: Any, *, without_brackets: bool = False) -> Iterator[bytes]:
    arrays: list[LazyArray] = []

    def leave_gap(array: LazyArray) -> orjson.Fragment:
        arrays.append(array)
        return orjson.Fragment(_GAP)

    data = orjson.dumps(content, default=leave_gap, option=orjson.OPT_SERIALIZE_NUMPY)
    first, *rest = (data[1:-1] if without_brackets else data).split(_GAP)
    yield first
    for array, following in zip(arrays, rest, strict=True):
        yield b"["
        items, separator = iter(array.items), b""
        while batch := list(itertools.islice(items, array.batch)):
            yield separator
            yield from _pieces(batch, without_brackets=True)
            separator = b","
        yield b"]" + following
