"""Messages as plain data, for JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message


def to_plain(value: Any) -> Any:
    """Unlike protobuf's own JSON, this keeps fields' names, fields at zero, and 64-bit integers as numbers."""
    if isinstance(value, Message):
        return {field.name: to_plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, Mapping):
        return {key: to_plain(value[key]) for key in sorted(value)}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [to_plain(item) for item in value]
    return value
