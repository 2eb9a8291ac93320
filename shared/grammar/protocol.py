"""What a worker and a matcher process say to each other on their socket. Messages are JSON, and masks raw bytes.

The process sends a Greeting, and the worker a CompileOrder. From then on the worker sends a Batch at a time. For the
order and for each batch, the process sends STARTED before each piece of work, so that the worker knows what it died
of, and then DONE, a Report and the new masks. A mask is not new if the report or the one before it has it already. Most
are not, since all sequences that are inside a string, for one, have the same.
"""

import socket
from dataclasses import dataclass, field
from enum import StrEnum
from io import BufferedIOBase
from typing import Any

import orjson

STARTED = b"s"
DONE = b"d"

_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Greeting:
    pid: int = 0
    tokenizer_size: int = 0
    eos_token_ids: list[int] = field(default_factory=list)
    error: str = ""  # Why there is no tokenizer, and so no process.


@dataclass(frozen=True)
class CompileOrder:
    grammar: str
    mask_bytes: int  # Masks are cut or padded to the model's vocabulary, which may differ from the tokenizer's.
    compile_seconds: float  # Times are CPU time, so a busy machine refuses no more than an idle one.
    batch_seconds: float
    memory_bytes: int
    memory_bytes_per_matcher: int


class Action(StrEnum):
    """What to do with some tokens and one sequence's matcher."""

    ADVANCE = "advance"  # Consume tokens that its masks allowed. The result is one mask.
    REPLAY = "replay"  # Consume tokens that nothing has checked. The result is one mask, or none if they do not fit.
    PREVIEW = "preview"  # Stay in place. The result is a mask after each token, for as long as they are allowed.


@dataclass(frozen=True)
class Batch:
    closed_matcher_ids: list[int]
    moves: list[tuple[str, int, list[int]]]  # Each is an Action, a matcher's id and the tokens.


@dataclass(frozen=True)
class Report:
    # For each move, the numbers of its masks. A process numbers its new masks in the order that it sends them.
    mask_numbers: list[list[int]] = field(default_factory=list)
    is_complete: list[bool] = field(default_factory=list)  # For each new mask, whether the text is complete there.
    grown_bytes: int = 0  # How much more memory the process has than when it was forked.
    error: str = ""  # llguidance's message about the work last started. The process ends after sending it.


def send_message(connection: socket.socket, message: Greeting | CompileOrder | Batch | Report) -> None:
    send_frame(connection, orjson.dumps(message))


def send_frame(connection: socket.socket, data: bytes) -> None:
    connection.sendall(len(data).to_bytes(_LENGTH_BYTES, "little") + data)


def read_fields(stream: BufferedIOBase) -> Any:
    """The fields of the next message, by name."""
    return orjson.loads(read_frame(stream))


def read_frame(stream: BufferedIOBase) -> bytes:
    return read_exactly(stream, int.from_bytes(read_exactly(stream, _LENGTH_BYTES), "little"))


def read_exactly(stream: BufferedIOBase, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise ConnectionError("the other process has gone")
    return data


def has_token(mask: bytes | memoryview, token_id: int) -> bool:
    """A mask has a bit for each token, lowest first."""
    return bool(mask[token_id // 8] >> (token_id % 8) & 1)
