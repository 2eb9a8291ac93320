"""Protobuf's encoding, for the two things that its library cannot do in bounded memory.

Two bytes of a request can become a message of a hundred, so fields are counted before they are parsed. And a reply
with millions of logprobs is built as bytes, one part at a time: encoded messages that are joined are thereby merged.
"""

import functools
from enum import IntEnum

from google.protobuf.descriptor import Descriptor

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.ignored import MAX_NAMES
from kvrelay.services.tokenizer.steps import Steps
from kvrelay.shared.errors import RequestError, invalid

_FIELDS_PER_STEP = 8192
_FIELD_SIZE = 4  # This is the size of a step that counts one field. See steps.py.
_ID_BYTES_PER_SIZE = 64  # Counting the ids in this many bytes is a step of size 1.
_INNER_VARINT_BYTES = bytes(range(0x80, 0x100))  # Every number has exactly one byte that is not among these.


class _WireType(IntEnum):
    VARINT = 0
    FIXED_64 = 1
    LENGTH_DELIMITED = 2
    GROUP_START = 3
    GROUP_END = 4
    FIXED_32 = 5


_FIXED_BYTES: dict[int, int] = {
    _WireType.FIXED_64: 8,
    _WireType.GROUP_START: 0,
    _WireType.GROUP_END: 0,
    _WireType.FIXED_32: 4,
}


def malformed() -> RequestError:
    return invalid("the request is not a valid protobuf message of this method's type")


def count_fields(data: bytes, descriptor: Descriptor) -> Steps[list[str]]:
    """Raises RequestError if the encoded message has too many fields, inner messages or token ids, at any depth.

    Returns the first of the fields that this release does not know, named like `Sampling.99`.
    """
    unknown: dict[str, None] = {}
    num_fields = num_messages = num_ids = 0
    unread = [(0, len(data), descriptor)]
    while unread:
        at, end, descriptor = unread.pop()
        inner_types, id_fields = _inner_types(descriptor), _id_fields(descriptor)
        known = _field_numbers(descriptor)
        while at < end:
            if num_fields % _FIELDS_PER_STEP == 0:
                yield _FIELDS_PER_STEP * _FIELD_SIZE
            num_fields += 1
            tag, at = _read_varint(data, at)
            number, wire_type = tag >> 3, tag & 7
            if number not in known and len(unknown) <= MAX_NAMES:
                unknown[f"{descriptor.name}.{number}"] = None
            if wire_type == _WireType.LENGTH_DELIMITED:
                length, at = _read_varint(data, at)
                if inner_type := inner_types.get(number):
                    num_messages += 1
                    unread.append((at, at + length, inner_type))
                elif number in id_fields:
                    yield length // _ID_BYTES_PER_SIZE
                    num_ids += len(data[at : at + length].translate(None, _INNER_VARINT_BYTES))
                at += length
            elif wire_type == _WireType.VARINT:
                _, at = _read_varint(data, at)
            elif wire_type in _FIXED_BYTES:
                at += _FIXED_BYTES[wire_type]
            else:
                raise malformed()
            if at > end:
                raise malformed()
            _check(num_fields, limits.MAX_PROTOBUF_FIELDS, "fields")
            _check(num_messages, limits.MAX_PROTOBUF_MESSAGES, "inner messages")
            _check(num_ids, limits.MAX_PROTOBUF_IDS, "token ids")
    return list(unknown)


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise invalid(f"the request has more than the limit of {limit} {what}")


def as_field(number: int, parts: list[bytes]) -> list[bytes]:
    """The parts of an encoded message, as a field of another message."""
    header = _varint(number << 3 | _WireType.LENGTH_DELIMITED) + _varint(sum(map(len, parts)))
    return [header, *parts]


@functools.cache
def _field_numbers(descriptor: Descriptor) -> frozenset[int]:
    return frozenset(descriptor.fields_by_number)


@functools.cache
def _inner_types(descriptor: Descriptor) -> dict[int, Descriptor]:
    """The type of each field that is a message, by its number. An entry of a map counts as a plain field."""
    types = {field.number: field.message_type for field in descriptor.fields}
    return {number: inner for number, inner in types.items() if inner and not inner.GetOptions().map_entry}


@functools.cache
def _id_fields(descriptor: Descriptor) -> frozenset[int]:
    """The numbers of the fields that can be packed arrays of token ids."""
    return frozenset(field.number for field in descriptor.fields if field.type == field.TYPE_INT32)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where the next thing starts."""
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, at + place + 1
    raise malformed()


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
