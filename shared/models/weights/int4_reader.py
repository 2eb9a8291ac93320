"""Reads part of an int4 matrix into one form, whichever tool packed it."""

import math
import zlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.quantization.formats import Int4Format, Packing
from kvrelay.shared.models.weights.checkpoint import FLOAT_TYPES, Checkpoint
from kvrelay.shared.models.weights.groups import shard_groups

SYMMETRIC_ZERO = 8
_PER_WORD = 8  # Codes are packed in int32 words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble in which AWQ keeps each of a word's codes.
_ONE_IN_EACH_NIBBLE = 0x11111111
_WORDS, _INDICES = ("I32",), ("I32", "I64")


class Int4Weight(NamedTuple):
    """weight = (code - zero) × scale. Codes take a byte each here, so that a kernel can pack them its own way."""

    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]
    group_size: int  # This many neighbouring inputs are a group. The last group may be short.
    groups: Tensor | None  # With act-order, int64 [inputs]: each input's group, among those of the whole matrix.

    def dequantized(self) -> Tensor:
        groups = self.groups
        if groups is None:
            groups = torch.arange(self.codes.shape[1], device=self.codes.device) // self.group_size
        return (self.codes.float() - self.zeros[:, groups]) * self.scales[:, groups]

    def sorted_by_group(self) -> tuple["Int4Weight", Tensor]:
        """Undoes the act-order of a weight that has all its inputs. The result multiplies `x[:, order]`."""
        assert self.groups is not None
        order = self.groups.argsort(stable=True)
        return self._replace(codes=self.codes[:, order], groups=None), order


def int4_group_size(weight_format: Int4Format, inputs: int, columns: slice) -> int:
    """The `group_size` that `read_int4` gives for these columns of a matrix with this many inputs."""
    if weight_format.act_order:
        return weight_format.group_size
    return shard_groups(weight_format.group_size, inputs, columns).size


def read_int4(
    checkpoint: Checkpoint,
    module: str,
    weight_format: Int4Format,
    shape: tuple[int, int],
    region: tuple[slice, slice],
    device: torch.device,
) -> Int4Weight:
    """`module` is a name without `.weight`, and `shape` is [outputs, inputs]."""
    rows, columns = (slice(*part.indices(size)) for part, size in zip(region, shape, strict=True))
    groups = read_input_groups(checkpoint, module, weight_format, shape[1])
    if checkpoint.is_dummy:
        floats = checkpoint.read(f"{module}.weight", shape, (rows,))
        codes, scales, zeros = _quantize_by_group(floats, weight_format, groups)
        codes = codes[:, columns]
    else:
        stored = _StoredInt4(checkpoint, module, weight_format, shape, device)
        codes, scales, zeros = stored.codes(rows, columns), stored.scales(rows), stored.zeros(rows)
    if groups is not None:
        return Int4Weight(codes, scales, zeros, weight_format.group_size, groups[columns].to(device))
    own = shard_groups(weight_format.group_size, shape[1], columns)
    return Int4Weight(codes, own.select(scales), own.select(zeros), own.size, None)


def read_input_groups(checkpoint: Checkpoint, module: str, weight_format: Int4Format, inputs: int) -> Tensor | None:
    """Each input's group if the format has act-order, on the host."""
    name = f"{module}.weight_g_idx" if weight_format.packing is Packing.COMPRESSED_TENSORS else f"{module}.g_idx"
    if not weight_format.act_order and name not in checkpoint:
        return None
    in_order = torch.arange(inputs) // (weight_format.group_size or inputs)
    if checkpoint.is_dummy:  # Modules that take the same inputs have the same order, as they do after calibration.
        seed = zlib.crc32(module.rpartition(".")[0].encode())
        return in_order[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    groups = checkpoint.read(name, (inputs,), dtypes=_INDICES).to(torch.int64, copy=True)
    if not torch.equal(groups.sort().values, in_order):
        raise StartupError(f"{name} does not divide the inputs into the groups that config.json implies")
    if not weight_format.act_order and not torch.equal(groups, in_order):
        raise StartupError(f"{name} reorders the inputs, but config.json says that there is no act-order")
    return groups if weight_format.act_order else None


def quantize_int4(weight: Tensor, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The nearest codes, with their scales and zero points. Scales are rounded to float16, as checkpoints' are."""
    inputs = weight.shape[-1]
    grouped = F.pad(weight.float(), (0, -inputs % group_size)).unflatten(-1, (-1, group_size))
    low, high = grouped.amin(-1, keepdim=True).clamp_(max=0), grouped.amax(-1, keepdim=True).clamp_(min=0)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / 15).clamp_(min=torch.finfo(torch.float16).tiny).half().float()
    zeros = torch.full_like(scales, SYMMETRIC_ZERO) if symmetric else (-low / scales).round_().clamp_(0, 15)
    codes = grouped.div_(scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8)
    return codes.flatten(-2)[..., :inputs], scales[..., 0], zeros[..., 0].to(torch.uint8)


def _quantize_by_group(
    weight: Tensor, weight_format: Int4Format, groups: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `quantize_int4`. With act-order, `groups` says which inputs share a scale."""
    group_size = weight_format.group_size or weight.shape[1]
    if groups is None:
        return quantize_int4(weight, group_size, weight_format.symmetric)
    order = groups.argsort(stable=True)
    codes, scales, zeros = quantize_int4(weight[:, order], group_size, weight_format.symmetric)
    return codes[:, order.argsort()], scales, zeros


class _StoredInt4:
    """One module's tensors in a checkpoint. GPTQ and AWQ store all of them transposed, with the outputs last."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        module: str,
        weight_format: Int4Format,
        shape: tuple[int, int],
        device: torch.device,
    ) -> None:
        self._checkpoint, self._module, self._format, self._device = checkpoint, module, weight_format, device
        self._outputs, self._inputs = shape
        self._num_groups = math.ceil(self._inputs / (weight_format.group_size or self._inputs))
        self._is_transposed = weight_format.packing is not Packing.COMPRESSED_TENSORS
        name = f"{module}.weight_shape"
        if name in checkpoint and (stored := checkpoint.read(name, (2,), dtypes=_INDICES).tolist()) != list(shape):
            raise StartupError(f"{name} is {stored}, but config.json implies {list(shape)}")
        # AutoGPTQ gives every module a bias, of zeros if the model has none. Any other stays for its block to read.
        checkpoint.allow_zeros(f"{module}.bias")

    def codes(self, rows: slice, columns: slice) -> Tensor:
        name = "qweight" if self._is_transposed else "weight_packed"
        if self._format.packing is Packing.AWQ:
            return self._packed_by_output(name, self._inputs, rows, columns)
        words, within = _words_of(columns)
        packed = self._read(name, (self._outputs, math.ceil(self._inputs / _PER_WORD)), (rows, words), _WORDS)
        return _nibbles(packed)[:, within]

    def scales(self, rows: slice) -> Tensor:
        name = "scales" if self._is_transposed else "weight_scale"
        scales = self._read(name, (self._outputs, self._num_groups), (rows, slice(None))).float()
        if not scales.isfinite().all():
            raise StartupError(f"{self._module}.{name} has scales that are not finite")
        return scales

    def zeros(self, rows: slice) -> Tensor:
        name = "qzeros" if self._is_transposed else "weight_zero_point"
        if self._format.symmetric and f"{self._module}.{name}" not in self._checkpoint:
            shape = rows.stop - rows.start, self._num_groups
            return torch.full(shape, SYMMETRIC_ZERO, dtype=torch.uint8, device=self._device)
        zeros = self._packed_by_output(name, self._num_groups, rows, slice(None))
        if self._format.symmetric and (zeros != SYMMETRIC_ZERO).any():
            raise StartupError(f"{self._module}.{name} has zero points other than 8, but config.json says symmetric")
        return zeros

    def _packed_by_output(self, name: str, width: int, rows: slice, columns: slice) -> Tensor:
        words, within = _words_of(rows)
        packed = self._read(name, (math.ceil(self._outputs / _PER_WORD), width), (words, columns), _WORDS).T
        if self._format.packing is Packing.GPTQ:
            # It stores zero points less 1. They are restored by the word, since one of 0 has borrowed from the next.
            packed = packed + _ONE_IN_EACH_NIBBLE
        nibbles = _nibbles(packed)
        if self._format.packing is Packing.AWQ:
            nibbles = nibbles.unflatten(1, (-1, _PER_WORD))[..., _AWQ_PLACES].flatten(1)
        return nibbles[:, within].T

    def _read(
        self, name: str, shape: tuple[int, int], region: tuple[slice, slice], dtypes: tuple[str, ...] = FLOAT_TYPES
    ) -> Tensor:
        """The shape, the region and the result have the outputs first."""
        name = f"{self._module}.{name}"
        if self._is_transposed:
            return self._checkpoint.read(name, shape[::-1], region[::-1], dtypes).to(self._device).T
        return self._checkpoint.read(name, shape, region, dtypes).to(self._device)


def _words_of(codes: slice) -> tuple[slice, slice]:
    """The words that hold these codes, and where the codes are among those of the words."""
    first, skipped = divmod(codes.start, _PER_WORD)
    return slice(first, math.ceil(codes.stop / _PER_WORD)), slice(skipped, skipped + codes.stop - codes.start)


def _nibbles(words: Tensor) -> Tensor:
    """int32 [rows, n] to uint8 [rows, 8 n], with each word's lowest nibble first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).view(len(words), -1)
