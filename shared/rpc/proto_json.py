"""Messages as plain data, for JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message


def to_json_value(value: Any) -> Any:
    """Unlike protobuf's own JSON, this keeps fields' names, fields at zero, and 64-bit integers as numbers."""
    if isinstance(value, Message):
        return {field.name: to_json_value(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, Mapping):
        return {key: to_json_value(value[key]) for key in sorted(value)}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [to_json_value(item) for item in value]
    return value
