"""Finds NaN and infinities in a checkpoint, while steps run.

It compares bits in NumPy, which needs neither the GIL nor torch's threads. It reads the files and does not map them: a
file that is cut short while it is mapped would kill the process.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.files import weight_files
from kvrelay.shared.models.tensor_names import TensorNames
from kvrelay.shared.models.weights.tensor_file import Entry, TensorFile

_CHUNK_BYTES = 1 << 20
_THREADS = 4


class _Bits(NamedTuple):
    """Without their signs, floats are ordered as their bits are: finite numbers, then infinity, then NaN."""

    integer: str
    magnitude_mask: int
    largest_finite: int
    largest_number: int


_BITS = {
    "F64": _Bits("<u8", (1 << 63) - 1, (0x7FF << 52) - 1, 0x7FF << 52),
    "F32": _Bits("<u4", 0x7FFFFFFF, 0x7F7FFFFF, 0x7F800000),
    "F16": _Bits("<u2", 0x7FFF, 0x7BFF, 0x7C00),
    "BF16": _Bits("<u2", 0x7FFF, 0x7F7F, 0x7F80),
    "F8_E4M3": _Bits("u1", 0x7F, 0x7E, 0x7E),
    "F8_E8M0": _Bits("u1", 0xFF, 0xFE, 0xFE),
}


def check_finite(folder: Path, names: TensorNames) -> None:
    """Tensors outside the text model may hold infinities, as the bounds that some towers clip at do."""
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(partial(_check_file, names), weight_files(folder)))


def _check_file(names: TensorNames, path: Path) -> None:
    with path.open("rb") as file:
        for entry in TensorFile(path).entries.values():
            if bits := _BITS.get(entry.dtype):
                largest = _largest_magnitude(file, entry, bits)
                if largest > bits.largest_number:
                    raise StartupError(f"its {entry.name} holds NaN")
                if largest > bits.largest_finite and names.base_name(entry.name):
                    raise StartupError(f"its {entry.name} holds an infinity")


def _largest_magnitude(file: BinaryIO, entry: Entry, bits: _Bits) -> int:
    file.seek(entry.start)
    largest = 0
    for done in range(0, entry.size, _CHUNK_BYTES):
        size = min(_CHUNK_BYTES, entry.size - done)
        if len(chunk := file.read(size)) < size:
            raise StartupError(f"{file.name} was cut short while it was read")
        largest = max(largest, int((np.frombuffer(chunk, bits.integer) & bits.magnitude_mask).max()))
    return largest
