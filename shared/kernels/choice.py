"""Which kernels serve a device."""

import torch

from kvrelay.shared.kernels.cpu import kernels as cpu_kernels
from kvrelay.shared.kernels.protocol import Kernels


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return cpu_kernels
    from kvrelay.shared.kernels.triton import kernels as triton_kernels  # Only CUDA installations have Triton.

    return triton_kernels
