"""Where weights come from: safetensors files, or a seed. Tensors go by their names in the base model."""

import math
import re
import zlib
from collections import deque
from pathlib import Path

import numpy as np
import torch

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.files import locate_tensors, weight_files
from kvrelay.shared.models.tensor_names import TensorNames
from kvrelay.shared.models.weights.tensor_file import Entry, TensorFile

DUMMY_SEED = 0
Region = tuple[slice, ...]  # A slice for each leading dimension of a tensor.
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")

_USUAL_NAMES = TensorNames()
_RESIDENT_BYTES = 16 << 20  # The files' pages are given back each time this much has been read.
_RECENT_FILES = 8  # Only this many files can have resident pages.


class Checkpoint:
    """Owns the mapped files. What it returns is a view of them, which must not be written to or kept."""

    is_dummy = False

    def __init__(self, folder: Path, names: TensorNames = _USUAL_NAMES) -> None:
        self._folder = folder
        self._tensors: dict[str, tuple[TensorFile, Entry]] = {}
        files = {path: TensorFile(path) for path in weight_files(folder)}
        locations = locate_tensors(folder, {path: file.entries for path, file in files.items()})
        for stored_name, path in locations.items():
            if name := names.base_name(stored_name):
                self._tensors[name] = (files[path], files[path].entries[stored_name])
        self._unread = {name for name in self._tensors if name != "lm_head.weight"}
        self._resident_bytes = 0
        self._recent_files: deque[TensorFile] = deque(maxlen=_RECENT_FILES)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def entries(self) -> dict[str, Entry]:
        return {name: entry for name, (_, entry) in self._tensors.items()}

    def holds_floats(self, name: str) -> bool:
        return name in self and self._tensors[name][1].dtype in FLOAT_TYPES

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name)[1].shape

    def read(
        self, name: str, shape: tuple[int, ...], region: Region = (), dtypes: tuple[str, ...] = FLOAT_TYPES
    ) -> torch.Tensor:
        """Reads a region of a tensor, which must have this shape and one of these types, as safetensors spells them."""
        file, entry = self._find(name)
        if entry.dtype not in dtypes:
            expected = "floats" if dtypes == FLOAT_TYPES else " or ".join(dtypes)
            raise StartupError(f"{entry.name} is stored as {entry.dtype}, but config.json implies {expected}")
        if entry.shape != tuple(shape):
            raise StartupError(f"{entry.name} has shape {list(entry.shape)}, but config.json implies {list(shape)}")
        self._unread.discard(name)
        if self._resident_bytes > _RESIDENT_BYTES:
            self._release_pages()
        self._resident_bytes += entry.size
        if file not in self._recent_files:
            if len(self._recent_files) == _RECENT_FILES:
                self._recent_files[0].release_pages()
            self._recent_files.append(file)
        return file.view(entry)[region]

    def read_transposed(
        self, name: str, shape: tuple[int, ...], region: Region = (), dtypes: tuple[str, ...] = FLOAT_TYPES
    ) -> torch.Tensor:
        """As `read`, for a tensor that is stored with the last two dimensions of `shape` swapped."""
        *leading, rows, columns = region + (slice(None),) * (len(shape) - len(region))
        return self.read(name, (*shape[:-2], shape[-1], shape[-2]), (*leading, columns, rows), dtypes).mT

    def read_scale(self, name: str) -> float:
        scale = self.read(name, self.shape(name)).float()
        if scale.numel() != 1 or not 0 < scale.item() < math.inf:
            stored = self._find(name)[1].name
            raise StartupError(f"{stored} is not one positive number; only per-tensor scales are supported for it")
        return scale.item()

    def allow_zeros(self, name: str) -> None:
        """If there is such a tensor and it is all zeros, nothing needs to read it."""
        if name in self._unread and self.read(name, self.shape(name)).any():
            self._unread.add(name)

    def are_equal(self, name: str, other: str, shape: tuple[int, ...]) -> bool:
        first = self.read(name, shape)
        return torch.equal(first, self.read(other, shape).to(first.dtype))

    def close(self) -> None:
        """Lets go of the files. The checkpoint itself may live on, since blocks keep the loader that holds it."""
        self._tensors = {}
        self._recent_files.clear()

    def skip_modules(self, modules: set[str]) -> None:
        """Says that the tensors of these modules are explained, though this rank will not read them."""
        self._unread = {name for name in self._unread if name.rpartition(".")[0] not in modules}

    def check_all_read(self) -> None:
        """A tensor that the decoder has no place for means that it would compute some other model."""
        if self._unread:
            names = ", ".join(sorted(self._unread)[:3])
            raise StartupError(
                f"the checkpoint in {self._folder} has tensors that its config does not explain: {names}"
            )

    def _find(self, name: str) -> tuple[TensorFile, Entry]:
        if name not in self._tensors:
            module = name.rpartition(".")[0] + "."
            found = ", ".join(sorted(each for each in self._tensors if each.startswith(module))[:4])
            hint = f"; it has {found}" if found else ""
            raise StartupError(f"the checkpoint in {self._folder} lacks the tensor {name}{hint}")
        return self._tensors[name]

    def _release_pages(self) -> None:
        for file in self._recent_files:
            file.release_pages()
        self._resident_bytes = 0


class DummyCheckpoint(Checkpoint):
    """Normal(0, 0.02) weights and unit norms, the same on every device and for every rank.

    Devices' generators differ, so values are sampled once on the host. Each tensor repeats them from its own offset.
    It has only floats: the reader of a packed format quantizes them.
    """

    is_dummy = True
    _PERIOD = 1_048_583  # It is a prime, so that no two rows are alike.
    _UNIT = re.compile(r"(norm(_\d)?\.weight|\.layer_scalar|\.router\.(per_expert_)?scale)$")

    def __init__(self, device: torch.device, dtype: torch.dtype, norm_offset: float, *, has_head: bool) -> None:
        values = np.random.RandomState(DUMMY_SEED).normal(0, 0.02, self._PERIOD)  # NumPy never changes this stream.
        self._values = torch.from_numpy(values).float().to(device, dtype)
        self._norm_offset, self._has_head = norm_offset, has_head
        self._embedding_gain = 1
        self._recent_files = deque()
        self._unread = set()

    def spread_routing(self) -> None:
        """Makes embeddings far larger than the layers' results, so that routers see each token as itself.

        Random attention averages a sequence's tokens, until they are all alike and choose the same few experts.
        """
        self._embedding_gain = 512

    def __contains__(self, name: str) -> bool:
        return name == "lm_head.weight" and self._has_head

    def read(
        self, name: str, shape: tuple[int, ...], region: Region = (), dtypes: tuple[str, ...] = FLOAT_TYPES
    ) -> torch.Tensor:
        if self._UNIT.search(name):
            return torch.full(shape, 1 - self._norm_offset)[region]
        # Only the wanted indices of the first dimension are made.
        first, last, step = (region[0] if region else slice(None)).indices(shape[0])
        stride = math.prod(shape[1:])
        size, offset = (last - first) * stride, (zlib.crc32(name.encode()) + first * stride) % self._PERIOD
        values = self._values.repeat((offset + size) // self._PERIOD + 1)[offset : offset + size]
        if name == "embed_tokens.weight":
            values *= self._embedding_gain
        return values.view(last - first, *shape[1:])[(slice(None, None, step), *region[1:])]
