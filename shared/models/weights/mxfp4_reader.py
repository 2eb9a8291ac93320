"""Reads part of a stack of MXFP4 experts, as gpt-oss ships them.

`NAME_blocks` is bytes [experts, outputs, groups, 16], with two codes in each byte and the first in its low half.
`NAME_scales` is bytes [experts, outputs, groups]: each group's exponent, plus 127.
"""

import itertools

import torch
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.expert_formats.mxfp4 import EXPONENT_BIAS, MAGNITUDES
from kvrelay.shared.models.quantization.formats import MXFP4_GROUP
from kvrelay.shared.models.weights.checkpoint import Checkpoint, Region

_NOT_A_NUMBER = 255
_SIGN = 8


def read_mxfp4(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], region: Region, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The codes, a byte each, and the exponents. `shape` and `region` are those of the weights."""
    *leading, columns = region
    grid = *shape[:-1], _num_groups(name, shape[-1])
    own = *leading, slice(columns.start // MXFP4_GROUP, columns.stop // MXFP4_GROUP)
    pairs = checkpoint.read(f"{name}_blocks", (*grid, MXFP4_GROUP // 2), own, ("U8",)).to(device)
    exponents = checkpoint.read(f"{name}_scales", grid, own, ("U8",))
    if exponents.max() == _NOT_A_NUMBER:
        raise StartupError(f"{name}_scales has scales that are not finite")
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-3), exponents.to(device)


def quantize_mxfp4(weights: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The nearest codes, under the smallest exponents that clip no weight. Dummy weights are made by it."""
    grouped = weights.float().unflatten(-1, (_num_groups(name, weights.shape[-1]), MXFP4_GROUP))
    magnitudes = grouped.abs()
    exponents = (magnitudes.amax(-1) / MAGNITUDES[-1]).log2_().ceil_().clamp_(min=1 - EXPONENT_BIAS)
    edges = magnitudes.new_tensor([(low + high) / 2 for low, high in itertools.pairwise(MAGNITUDES)])
    codes = torch.bucketize(magnitudes.mul_(torch.exp2(-exponents)[..., None]), edges, out_int32=True).to(torch.uint8)
    return codes.add_(grouped < 0, alpha=_SIGN).flatten(-2), (exponents + EXPONENT_BIAS).to(torch.uint8)


def _num_groups(name: str, inputs: int) -> int:
    if inputs % MXFP4_GROUP:
        raise StartupError(f"{name} has {inputs} inputs, but mxfp4 needs a multiple of {MXFP4_GROUP}")
    return inputs // MXFP4_GROUP
