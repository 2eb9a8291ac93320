"""Which kernels serve a device."""

import torch

from kvrelay.shared.kernels.protocol import Kernels
from kvrelay.shared.kernels.reference import kernels as reference_kernels


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return reference_kernels
    from kvrelay.shared.kernels.triton import kernels as triton_kernels  # Only CUDA installations have Triton.

    return triton_kernels
