"""What this machine offers, found without importing torch or creating a CUDA context."""

import contextlib
import ctypes
import importlib.util
import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Gpu:
    name: str  # as CUDA_VISIBLE_DEVICES spells it
    total_bytes: int


def visible_gpus() -> list[Gpu]:
    """The devices that torch would see, in its order."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin and (Path(torch.origin).parent / "lib" / "libtorch_cuda.so").exists()):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, total = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    gpus = []
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
        gpus.append(Gpu(names[ordinal] if names else str(ordinal), total.value))
    return gpus


def usable_cores(cpu_max: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        quota, period = map(int, cpu_max.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
