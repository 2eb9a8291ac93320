"""Carries a step's integers to the device in one copy, to addresses that a CUDA graph can rely on."""

import torch
from torch import Tensor

from kvrelay.shared.kernels import pinned_copy
from kvrelay.shared.kernels.step_input import Section

_ALIGNMENT = 4  # In int32s. Triton would compile a kernel again for a pointer that is not 16-byte aligned.
_MAX_SECTIONS = 64


class Staging:
    def __init__(self, size: int, device: torch.device) -> None:
        self._buffer = torch.zeros(size + _MAX_SECTIONS * _ALIGNMENT, dtype=torch.int32, device=device)

    def send(self, sections: list[Section]) -> list[slice]:
        """Queues the copy. Returns where each section lies, which depends only on the sizes of those before it."""
        places, end = [], 0
        for section in sections:
            places.append(slice(end, end + section.size))
            end += section.size + -section.size % _ALIGNMENT
        host = pinned_copy.host_buffer(end, self._buffer.device)
        words = host.numpy()
        words[:] = 0
        for (values, _, padding), place in zip(sections, places, strict=True):
            if padding:
                words[place] = padding
            if values.size:
                words[place.start : place.start + values.size] = values.ravel()
        pinned_copy.send(host, self._buffer)
        return places

    def views(self, places: list[slice]) -> list[Tensor]:
        return [self._buffer[place] for place in places]
