"""Where weights come from: safetensors files, or a seed. Tensors go by their names in the base model."""

import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.source import weight_files

DUMMY_SEED = 0
Region = tuple[slice, ...]  # A slice for each leading dimension of a tensor.

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_IRRELEVANT = re.compile(r"^(vision_tower|multi_modal_projector)\.|\.rotary_emb\.|\.(q|prob)_scale$|\.[kv]_zero_point$")
_KV_SCALE = re.compile(r"\.self_attn\.(?:\w+\.)?(k|v|kv)_scale$")
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """Owns the mapped files. What it returns is a view of them, which would change if they were overwritten."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, tuple[Any, str]] = {}  # Each tensor's file, and the name that it has there.
        for path in weight_files(folder):
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {error}") from error
            for stored in file.keys():  # noqa: SIM118 (it is not a dict)
                name = _KV_SCALE.sub(r".self_attn.\1_scale", _PREFIX.sub("", stored))
                if not _IRRELEVANT.search(name):
                    self._tensors[name] = (file, stored)
        self._unread = {name for name in self._tensors if name != "lm_head.weight"}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...], region: Region = (slice(None),)) -> torch.Tensor:
        """Reads a region of a tensor, which must have this shape."""
        if name not in self._tensors:
            raise StartupError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        file, stored = self._tensors[name]
        tensor = file.get_slice(stored)
        if tensor.get_dtype() not in _FLOAT_TYPES:
            raise StartupError(f"{stored} is stored as {tensor.get_dtype()}; quantized checkpoints are not supported")
        if tuple(tensor.get_shape()) != shape:
            raise StartupError(f"{stored} has shape {tensor.get_shape()}, but config.json implies {list(shape)}")
        self._unread.discard(name)
        return tensor[region]

    def read_scale(self, name: str) -> float:
        file, stored = self._tensors[name]
        scale = file.get_tensor(stored).float()
        if scale.numel() != 1 or not 0 < scale.item() < math.inf:
            raise StartupError(f"{stored} is not one positive number; only per-tensor KV scales are supported")
        self._unread.discard(name)
        return scale.item()

    def are_equal(self, name: str, other: str, shape: tuple[int, ...]) -> bool:
        first = self.read(name, shape)
        return torch.equal(first, self.read(other, shape).to(first.dtype))

    def close(self) -> None:
        """Lets go of the files. Blocks keep the loader that they were built with."""
        self._tensors = {}

    def check_all_read(self) -> None:
        """A tensor that the decoder has no place for means that it would compute some other model."""
        if self._unread:
            names = ", ".join(sorted(self._unread)[:3])
            raise StartupError(
                f"the checkpoint in {self._folder} has tensors that its config does not explain: {names}"
            )


class DummyCheckpoint(Checkpoint):
    """Normal(0, 0.02) weights and unit norms, the same on every device and for every rank.

    Devices' generators differ, so values are sampled once on the host. Each tensor repeats them from its own offset.
    """

    _PERIOD = 1_048_583  # It is a prime, so that no two rows are alike.

    def __init__(self, device: torch.device, dtype: torch.dtype, norm_offset: float, *, has_head: bool) -> None:
        values = np.random.RandomState(DUMMY_SEED).normal(0, 0.02, self._PERIOD)  # NumPy never changes this stream.
        self._values = torch.from_numpy(values).float().to(device, dtype)
        self._norm_offset, self._has_head = norm_offset, has_head
        self._unread = set()

    def __contains__(self, name: str) -> bool:
        return name == "lm_head.weight" and self._has_head

    def read(self, name: str, shape: tuple[int, ...], region: Region = (slice(None),)) -> torch.Tensor:
        if name.endswith("norm.weight"):
            return torch.full(shape, 1 - self._norm_offset)[region]
        size, offset = math.prod(shape), zlib.crc32(name.encode()) % self._PERIOD
        return self._values.repeat((offset + size) // self._PERIOD + 1)[offset : offset + size].view(shape)[region]
