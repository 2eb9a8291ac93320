"""A step's small copies, to, from and on the device. Only the step loop may make them.

On CUDA a kernel makes them, straight from or to pinned memory. The copy engines would make them, and with them the
whole step, wait behind the pages that they are moving.
"""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HALF_WORDS = 1 << 21  # This lasts many steps, so a step's results are read long before they are overwritten.


class Ring:
    """Pinned memory in two halves. One is handed out again only once the device has done all that was queued for it."""

    def __init__(self, half_words: int = _HALF_WORDS) -> None:
        self._current, self._other = (torch.empty(half_words, dtype=torch.int32, pin_memory=True) for _ in range(2))
        self._other_is_free = torch.cuda.Event()
        self._used = 0

    def take(self, size: int) -> Tensor:
        """Hands out `size` words. The caller must queue the kernel that uses them before it takes more."""
        if self._used + size > len(self._current):
            self._other_is_free.synchronize()
            self._other_is_free.record()
            self._current, self._other, self._used = self._other, self._current, 0
            if size > len(self._current):
                self._current = torch.empty(size, dtype=torch.int32, pin_memory=True)
        self._used += size
        return self._current[self._used - size : self._used]


_ring = functools.cache(Ring)


def host_buffer(size: int, device: torch.device) -> Tensor:
    """An int32 buffer, which the caller must fill and `send` before it asks for another."""
    return _ring().take(size) if device.type == "cuda" else torch.empty(size, dtype=torch.int32)


def send(host: Tensor, target: Tensor) -> None:
    """Queues the copy of a `host_buffer` to the start of `target`."""
    _copy(target, host, target.is_cuda)


def receive(source: Tensor, host: Tensor) -> None:
    """Queues the copy of a flat int32 tensor to the start of `host`, which on CUDA must be pinned."""
    _copy(host, source, source.is_cuda)


def to_device(arrays: list[NDArray[np.int32]], device: torch.device) -> Tensor:
    """Joins flat arrays on the device, without waiting."""
    size = sum(map(len, arrays))
    host = host_buffer(size, device)
    np.concatenate(arrays, out=host.numpy())
    target = torch.empty(size, dtype=torch.int32, device=device)
    send(host, target)
    return target


def to_host(source: Tensor) -> Tensor:
    """A copy of a flat int32 tensor, which is valid once the device's queue has got this far."""
    host = host_buffer(len(source), source.device)
    receive(source, host)
    return host


def copy_on_device(source: Tensor, target: Tensor) -> None:
    """Queues the copy to the first rows of `target`. torch's `copy_` may use a copy engine."""
    torch.mul(source, 1, out=target[: len(source)])


def _copy(target: Tensor, source: Tensor, is_cuda: bool) -> None:
    if not is_cuda:
        target[: len(source)] = source
    elif len(source):
        from kvrelay.shared.kernels.pinned_copy_kernel import copy_words  # Only CUDA installations have Triton.

        copy_words(target, source)
