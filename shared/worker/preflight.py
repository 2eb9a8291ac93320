"""Chooses the device that a worker runs on."""

import re

import torch

from kvrelay.shared.errors import StartupError
from kvrelay.shared.worker.settings import WorkerSettings


def choose_device(settings: WorkerSettings) -> str:
    """`cpu` or `cuda:N`."""
    name = settings.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", name)):
        raise StartupError(f"--device: expected auto, cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu":
        return name
    if (index := int(match[1] or 0)) >= (count := torch.cuda.device_count()):
        raise StartupError(f"--device {name}: torch {torch.__version__} finds {count} CUDA devices")
    return f"cuda:{index}"
