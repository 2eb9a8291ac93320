"""Carries a step's integers to the device in one copy, to addresses that a CUDA graph can rely on."""

import torch
from torch import Tensor

from kvrelay.shared.kernels import pinned_copy
from kvrelay.shared.kernels.step_input import Section

_ALIGNMENT = 4  # This many int32s are 16 bytes. Triton would compile a kernel again for a less aligned pointer.
_MAX_SECTIONS = 64


class Staging:
    """Owns the buffer on the device that every step's integers are copied to. Only the step loop uses it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._buffer = torch.zeros(size + _MAX_SECTIONS * _ALIGNMENT, dtype=torch.int32, device=device)

    def send(self, sections: list[Section]) -> list[slice]:
        """Queues the copy. Returns where each section lies, which depends only on the sizes of those before it."""
        slices, end = [], 0
        for section in sections:
            slices.append(slice(end, end + section.size))
            end += section.size + -section.size % _ALIGNMENT
        host = pinned_copy.host_buffer(end, self._buffer.device)
        words = host.numpy()
        words[:] = 0
        for (values, _, padding), own in zip(sections, slices, strict=True):
            if padding:
                words[own] = padding
            if values.size:
                words[own.start : own.start + values.size] = values.ravel()
        pinned_copy.send(host, self._buffer)
        return slices

    def views(self, slices: list[slice]) -> list[Tensor]:
        return [self._buffer[own] for own in slices]
