"""Which kernels serve a device."""

import torch

from kvrelay.shared.kernels.cpu import kernels as cpu_kernels
from kvrelay.shared.kernels.deterministic import cpu as deterministic_cpu_kernels
from kvrelay.shared.kernels.protocol import Kernels


def kernels_for(device: torch.device, *, deterministic: bool = False) -> Kernels:
    if device.type != "cuda":
        return deterministic_cpu_kernels if deterministic else cpu_kernels
    # Only CUDA installations have Triton.
    from kvrelay.shared.kernels.deterministic.cuda import kernels as deterministic_cuda_kernels
    from kvrelay.shared.kernels.triton import kernels as triton_kernels

    return deterministic_cuda_kernels if deterministic else triton_kernels
