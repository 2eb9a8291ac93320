"""Carries a step's integers to the device in one copy, to addresses that a CUDA graph can rely on."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.kernels import pinned_copy
from kvrelay.shared.kernels.batch import PADDING_ROW

T = TypeVar("T")
_ALIGNMENT = 4  # in int32s. Triton would compile a kernel again for a pointer that is not 16-byte aligned.


class Sections(NamedTuple, Generic[T]):
    """A step's arrays, or their sizes, in the order that they lie in the buffer."""

    rows: T
    token_ids: T
    positions: T
    outputs: T
    single_tiles: T
    span_tiles: T
    output_single_tiles: T
    output_span_tiles: T
    # Changes to the page table come last, so that their number moves no other section.
    cells: T
    pages: T


class Staging:
    def __init__(self, largest: Sections[int], device: torch.device) -> None:
        self._buffer = torch.zeros(_offsets(largest)[-1], dtype=torch.int32, device=device)

    def send(self, arrays: Sections[np.ndarray], sizes: Sections[int]) -> None:
        """Pads each array to its size, with values that kernels skip, and queues the copy."""
        offsets = _offsets(sizes)
        host = pinned_copy.host_buffer(offsets[-1], self._buffer.device)
        values = host.numpy()
        values[: offsets[1]], values[offsets[1] :] = PADDING_ROW, 0
        for offset, array in zip(offsets, arrays, strict=False):
            if array.size:
                values[offset : offset + array.size] = array.ravel()
        pinned_copy.send(host, self._buffer)

    def views(self, sizes: Sections[int]) -> Sections[Tensor]:
        return Sections(*(self._buffer[at : at + size] for at, size in zip(_offsets(sizes), sizes, strict=False)))

    def changes(self, sizes: Sections[int]) -> tuple[Tensor, Tensor]:
        """The views of `cells` and `pages` alone, which is all that a captured step needs."""
        cells, pages = _offsets(sizes)[-3:-1]
        return self._buffer[cells : cells + sizes.cells], self._buffer[pages : pages + sizes.pages]


def _offsets(sizes: Sequence[int]) -> list[int]:
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
    return offsets
