"""Where the layer loop leaves the hidden states that a drafting head reads."""

from torch import Tensor

from kvrelay.shared.kernels.pinned_copy import copy_on_device
from kvrelay.shared.models.taps import Taps


class TappedStates:
    """Owns the buffer that each step overwrites. It never moves, so CUDA graphs can write to it."""

    def __init__(self, taps: Taps, buffer: Tensor) -> None:
        """`buffer` is [most tokens of a step, taps × hidden size]."""
        columns = buffer.chunk(len(taps), 1)
        self._by_depth = dict(zip(taps.depths, columns, strict=False))
        self._final = columns[-1] if taps.final else None

    def record(self, depth: int, residual: Tensor) -> None:
        if depth in self._by_depth:
            copy_on_device(residual, self._by_depth[depth])

    def record_final(self, hidden: Tensor) -> None:
        if self._final is not None:
            copy_on_device(hidden, self._final)
