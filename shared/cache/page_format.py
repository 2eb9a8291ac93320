"""The stored form of a page: a header with a checksum per KV head, then the heads. docs/cache.md specifies it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

MAGIC = b"KVRP"
VERSION = 1

_DTYPES = {
    "float32": (1, 4),
    "float16": (2, 2),
    "bfloat16": (3, 2),
    "fp8": (4, 1),
}  # Each one's code, and its bytes a value.
_FIXED = struct.Struct("<4sHHIIIII4x32s")
_ALIGNMENT = 256


def is_later_version(header: bytes) -> bool:
    """Whether a later release may have written this page, so that it is not ours to call damaged."""
    magic, version, *_ = _FIXED.unpack_from(header)
    return magic == MAGIC and version > VERSION


@dataclass(frozen=True)
class PageFormat:
    dtype: str
    num_heads: int  # Of the whole model, however many ranks share them.
    num_layers: int
    page_size: int
    head_dim: int
    parts: int = 2  # K and V. A latent or a recurrent state has one part.

    @cached_property
    def head_bytes(self) -> int:
        return self.num_layers * self.parts * self.page_size * self.head_dim * _DTYPES[self.dtype][1]

    @property
    def layer_bytes(self) -> int:
        return self.num_heads * self.head_bytes // self.num_layers

    @cached_property
    def header_bytes(self) -> int:
        return -(-(_FIXED.size + 8 * self.num_heads) // _ALIGNMENT) * _ALIGNMENT

    @cached_property
    def page_bytes(self) -> int:
        return self.head_offset(self.num_heads)

    def head_offset(self, head: int) -> int:
        return self.header_bytes + head * self.head_bytes

    def header(self, key: bytes, checksums: Sequence[int]) -> bytes:
        """The header of the page named `key` whose heads have these checksums (see kernels.reference.checksum).

        A reader makes the header of what it has loaded, and compares it with the stored one.
        """
        shape = (self.num_heads, self.num_layers, self.page_size, self.head_dim)
        fixed = _FIXED.pack(MAGIC, VERSION, _DTYPES[self.dtype][0], self.header_bytes, *shape, key)
        binding = int.from_bytes(key[:8], "little")
        bound = [(checksum + binding * (2 * head + 1)) % 2**64 for head, checksum in enumerate(checksums)]
        return (fixed + struct.pack(f"<{self.num_heads}Q", *bound)).ljust(self.header_bytes, b"\0")
