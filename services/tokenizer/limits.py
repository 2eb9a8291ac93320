"""The most that one request may ask for. docs/api.md lists these."""

import contextlib
from array import array
from collections.abc import Sized
from typing import Any

import numpy as np
import orjson

from kvrelay.shared.errors import invalid

MAX_BODY_BYTES = 32 << 20
MAX_BATCH = 2048  # prompts, or inputs to embed
MAX_CHOICES = 128
MAX_SEQUENCES = 4096  # prompts times choices
MAX_BATCH_TOKENS = 1 << 24  # prompt tokens over all sequences
MAX_PROMPT_LOGPROBS = 1 << 22  # values over all sequences, the top ones included
MAX_TOKENIZE_TOKENS = 1 << 21
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_MESSAGES = 16384
MAX_TOOLS = 256
MAX_SCHEMA_BYTES = 256 << 10  # a regex and a list of choices too
MAX_SCHEMA_DEPTH = 64
MAX_BATCH_GRAMMAR_BYTES = 64 << 20  # over all sequences: each carries its grammar to its worker
MAX_ID_CHARS = 256
MAX_SALT_CHARS = 1024


def check_count(items: Sized, limit: int, param: str, unit: str = "items") -> None:
    if len(items) > limit:
        raise invalid(f"{param} has {len(items)} {unit}; the limit is {limit}", param)


def check_batch(items: Sized, param: str) -> None:
    if not items:
        raise invalid(f"{param} is empty", param)
    check_count(items, MAX_BATCH, param)


def check_range(value: float | None, low: float, high: float, param: str) -> None:
    if value is not None and not low <= value <= high:  # true of NaN as well
        raise invalid(f"{param} must be from {low} to {high}, got {value}", param)


def check_token_ids(token_ids: list[int], vocab_size: int, param: str) -> None:
    with contextlib.suppress(OverflowError):  # a negative id, or a huge one
        if not token_ids or np.frombuffer(array("I", token_ids), np.uint32).max() < vocab_size:
            return
    bad = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
    raise invalid(f"{param} has the token id {bad}; this model's ids are 0 to {vocab_size - 1}", param)


def check_schema(value: Any, param: str) -> None:
    """Bounds the size and the nesting of any JSON value."""
    with contextlib.suppress(orjson.JSONEncodeError):  # nested more deeply than orjson writes; reported below
        check_count(orjson.dumps(value), MAX_SCHEMA_BYTES, param, "bytes")
    level = [value]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [node for node in level if isinstance(node, dict | list)]
        if not containers:
            return
        level = [child for node in containers for child in (node.values() if isinstance(node, dict) else node)]
    raise invalid(f"{param} is nested more than {MAX_SCHEMA_DEPTH} levels deep", param)


def parse_object(text: str, param: str) -> dict[str, Any]:
    """A JSON object that a request carries as text."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise invalid(f"{param} is not valid JSON: {error}", param) from None
    if not isinstance(value, dict):
        raise invalid(f"{param} must be a JSON object", param)
    return value
