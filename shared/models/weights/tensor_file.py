"""A safetensors file whose pages can be given back, so that loading does not end with all of it resident."""

import json
import math
import mmap
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from kvrelay.shared.errors import StartupError

_LENGTH_BYTES = 8  # A file begins with the length of its header.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}


class Entry(NamedTuple):
    """What a file's header says of one tensor."""

    name: str
    dtype: str  # It is spelled as safetensors does, such as BF16.
    shape: tuple[int, ...]
    start: int
    size: int


class TensorFile:
    """Owns the mapping of one file. It lasts as long as any view of it."""

    def __init__(self, path: Path) -> None:
        try:
            with safe_open(path, framework="numpy"), path.open("rb") as file:  # The library checks the header.
                self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error
        data_start = _LENGTH_BYTES + int.from_bytes(self._memory[:_LENGTH_BYTES], "little")
        header = json.loads(self._memory[_LENGTH_BYTES:data_start])
        header.pop("__metadata__", None)
        self.entries: dict[str, Entry] = {}
        for name, fields in header.items():
            start, stop = fields["data_offsets"]
            self.entries[name] = Entry(name, fields["dtype"], tuple(fields["shape"]), data_start + start, stop - start)

    def view(self, entry: Entry) -> torch.Tensor:
        dtype = _DTYPES[entry.dtype]
        if not math.prod(entry.shape):
            return torch.empty(entry.shape, dtype=dtype)
        raw = torch.frombuffer(self._memory, dtype=torch.uint8, count=entry.size, offset=entry.start)
        return (raw.clone() if entry.start % dtype.itemsize else raw).view(dtype).view(entry.shape)

    def release_pages(self) -> None:
        """Views stay valid: their pages are read again when they are touched."""
        self._memory.madvise(mmap.MADV_DONTNEED)
