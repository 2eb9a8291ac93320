"""A step's small copies between the host and the device.

On CUDA a kernel makes them, straight from or to pinned memory. The copy engines would make them, and with them the
whole step, wait behind the pages that they are moving.
"""

from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# torch does not know that a kernel uses these buffers, and would hand them out again too soon. For the step loop only.
_in_use: deque[tuple[torch.cuda.Event, Tensor]] = deque()


def host_buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")


def send(host: Tensor, target: Tensor) -> None:
    """Queues the copy of a `host_buffer` to the start of `target`."""
    _copy(target, host, host, target.device)


def to_device(parts: list[NDArray[np.int32]], device: torch.device) -> Tensor:
    """Joins flat arrays on the device, without waiting."""
    host = host_buffer(sum(map(len, parts)), device)
    np.concatenate(parts, out=host.numpy())
    send(host, target := torch.empty_like(host, device=device))
    return target


def to_host(source: Tensor) -> Tensor:
    """A copy of a flat int32 tensor, which is valid once the device's queue has got this far."""
    host = host_buffer(len(source), source.device)
    _copy(host, source, host, source.device)
    return host


def _copy(target: Tensor, source: Tensor, host: Tensor, device: torch.device) -> None:
    if device.type != "cuda":
        target[: len(source)] = source
    elif len(source):
        from kvrelay.shared.kernels.courier_triton import copy_words  # only CUDA installations have Triton

        while _in_use and _in_use[0][0].query():
            _in_use.popleft()
        copy_words(target, source)
        done = torch.cuda.Event()
        done.record()
        _in_use.append((done, host))
