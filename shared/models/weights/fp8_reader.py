"""Reads part of an fp8 matrix into one form, whatever its spelling and whatever its scales cover."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.quantization.formats import FP8_BLOCK, Fp8Format, Rounding, Scaling
from kvrelay.shared.models.weights.checkpoint import FLOAT_TYPES, Checkpoint, Region
from kvrelay.shared.models.weights.groups import ShardGroups, shard_groups

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max
_SCALE_TYPES = (*FLOAT_TYPES, "F8_E8M0")
_DUMMY_INPUT_SCALE = 1 / 16


class Fp8Weight(NamedTuple):
    """Stacked experts have one more dimension in front."""

    values: Tensor  # e4m3 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]. The outputs of a block, or of the tensor, repeat its scale.
    group_size: int  # This many neighbouring inputs share a scale. The last group may be short.
    input_scale: float | None  # Static activations are divided by it. Of stacked experts', it is the largest.

    def dequantized(self) -> Tensor:
        return self.values.float() * self.scales.repeat_interleave(self.group_size, -1)[..., : self.values.shape[-1]]


def fp8_group_size(weight_format: Fp8Format, inputs: int, columns: slice) -> int:
    """The `group_size` that `read_fp8` gives for these columns of a matrix with this many inputs."""
    return _scale_groups(weight_format, inputs, columns).size


def read_fp8(
    checkpoint: Checkpoint,
    name: str,
    weight_format: Fp8Format,
    shape: tuple[int, ...],
    region: Region,
    device: torch.device,
    *,
    is_transposed: bool = False,
) -> Fp8Weight:
    """`name` is that of the values: `….weight`, or a stack's. `region` has a slice for every dimension of `shape`.

    A transposed checkpoint has the inputs before the outputs, in both the values and the scales.
    """
    read = checkpoint.read_transposed if is_transposed else checkpoint.read
    *leading, rows, columns = (slice(*part.indices(size)) for part, size in zip(region, shape, strict=True))
    is_static = weight_format.activations is Rounding.STATIC
    if weight_format.at_load or checkpoint.is_dummy:
        # Scales come from whole rows, so that they do not depend on the number of ranks.
        by_block = weight_format.scaling is Scaling.BLOCK
        needed, own = _whole_blocks(rows) if by_block else (rows, slice(None))
        values, scales = quantize_fp8(read(name, shape, (*leading, needed)).to(device), by_block)
        values, scales = values[..., own, columns], scales[..., own, :]
        input_scale = _DUMMY_INPUT_SCALE if is_static else None
    else:
        values = read(name, shape, (*leading, rows, columns), ("F8_E4M3",)).to(device)
        scales = _read_scales(checkpoint, name, weight_format.scaling, shape, (*leading, rows), is_transposed)
        scales = scales.to(device)
        input_scale = _read_input_scale(checkpoint, name) if is_static else None
    groups = _scale_groups(weight_format, shape[-1], columns)
    return Fp8Weight(values, groups.select(scales), groups.size, input_scale)


def _scale_groups(weight_format: Fp8Format, inputs: int, columns: slice) -> ShardGroups:
    return shard_groups(FP8_BLOCK if weight_format.scaling is Scaling.BLOCK else 0, inputs, columns)


def _whole_blocks(rows: slice) -> tuple[slice, slice]:
    """All rows of the blocks that hold these, and where these are among them."""
    first, last = rows.start // FP8_BLOCK * FP8_BLOCK, math.ceil(rows.stop / FP8_BLOCK) * FP8_BLOCK
    return slice(first, last), slice(rows.start - first, rows.stop - first)


def quantize_fp8(weight: Tensor, by_block: bool) -> tuple[Tensor, Tensor]:
    """The nearest values, and each row's scales: one, or that of each block that it crosses."""
    if not by_block:
        scales = _scales_for(weight.abs().amax(-1, keepdim=True))
        return (weight / scales).clamp_(-_LARGEST, _LARGEST).to(FP8), scales
    outputs, inputs = weight.shape[-2:]
    padded = F.pad(weight, (0, -inputs % FP8_BLOCK, 0, -outputs % FP8_BLOCK))
    blocks = padded.unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK))
    scales = _scales_for(blocks.abs().amax((-3, -1), keepdim=True))
    values = (blocks / scales).clamp_(-_LARGEST, _LARGEST).to(FP8).reshape(padded.shape)
    return values[..., :outputs, :inputs], scales[..., 0, :, 0].repeat_interleave(FP8_BLOCK, -2)[..., :outputs, :]


def _scales_for(largest: Tensor) -> Tensor:
    return (largest.float() / _LARGEST).clamp_(min=torch.finfo(torch.float32).tiny)


def _read_scales(
    checkpoint: Checkpoint, name: str, scaling: Scaling, shape: tuple[int, ...], region: Region, is_transposed: bool
) -> Tensor:
    """The scales of a region's rows. Despite its name, `weight_scale_inv` multiplies values as `weight_scale` does."""
    name = _stored_name(checkpoint, f"{name}_scale_inv", f"{name}_scale")
    *stack, outputs, inputs = shape
    height, width = {
        Scaling.TENSOR: (outputs, inputs),
        Scaling.CHANNEL: (1, inputs),
        Scaling.BLOCK: (FP8_BLOCK, FP8_BLOCK),
    }[scaling]
    down, across = math.ceil(outputs / height), math.ceil(inputs / width)
    grid = (*stack, across, down) if is_transposed else (*stack, down, across)
    stored = checkpoint.shape(name)
    # Tools differ in which dimensions of size 1 they keep.
    fits = [size for size in stored if size != 1] == [size for size in grid if size != 1]
    scales = checkpoint.read(name, stored if fits else grid, dtypes=_SCALE_TYPES).view(grid)[region[:-1]].float()
    if not scales.isfinite().all():
        raise StartupError(f"{name} has scales that are not finite")
    by_row_of_blocks = scales.mT if is_transposed else scales
    return by_row_of_blocks.index_select(-2, torch.arange(outputs)[region[-1]] // height)


def _read_input_scale(checkpoint: Checkpoint, name: str) -> float:
    """`name` is that of the values. A stack has a scale for each expert, and the largest stands for all."""
    is_stack = not name.endswith(".weight")
    stem = f"{name}_" if is_stack else name.removesuffix("weight")
    name = _stored_name(checkpoint, f"{stem}activation_scale", f"{stem}input_scale")
    if not is_stack:
        return checkpoint.read_scale(name)
    if not 0 < (largest := checkpoint.read(name, checkpoint.shape(name)).max().item()) < math.inf:
        raise StartupError(f"{name} has no positive, finite scale")
    return largest


def _stored_name(checkpoint: Checkpoint, one: str, other: str) -> str:
    return one if one in checkpoint else other
