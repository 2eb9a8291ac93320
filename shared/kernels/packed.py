"""Quantized matrices as they stay in memory, for Triton's kernels and the reference alike."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

INPUT_BLOCK = 128
"""A matrix's inputs are padded to a multiple of this."""

WORDS_PER_BLOCK = INPUT_BLOCK // 8


class Fp8Matrix(NamedTuple):
    values: Tensor  # uint8 [outputs, padded inputs]: the bits of e4m3 numbers. The padding is 0.
    scales: Tensor  # float32 [groups, outputs / scale_rows]
    group_size: int  # So many neighbouring inputs share a scale.
    scale_rows: int  # So many neighbouring outputs share a scale.
    rounds_inputs: bool  # Activations are rounded to fp8 too, with a scale for each token and group.
    input_scale: Tensor | None  # float32 [1]. If given, it is the scale of all activations.

    @property
    def group(self) -> int:
        """The group size, or 0 if all inputs are one group."""
        return self.group_size if len(self.scales) > 1 else 0


class Int4Matrix(NamedTuple):
    words: Tensor  # int32 [blocks of inputs, outputs, WORDS_PER_BLOCK]; see `pack_int4`.
    scales: Tensor  # [groups, outputs, 2], in the activations' dtype: each scale, and its zero point.
    group_size: int  # So many neighbouring inputs are a group, unless `groups` is given.
    groups: Tensor | None  # int32 [padded inputs]: each input's group.


def padded_inputs(inputs: int) -> int:
    return inputs + -inputs % INPUT_BLOCK


def pack_int4(codes: Tensor) -> Tensor:
    """uint8 [outputs, inputs] to `Int4Matrix.words`.

    Input 32 w + 8 i + 2 t + h of a block is in word 4 t + w, in nibble i of half h. Tensor cores give the inputs 2 t
    and 2 t + 1 of every 8 to thread t of 4. So a thread reads 16 bytes in a row, and unpacks them two at a time.
    """
    codes = F.pad(codes, (0, -codes.shape[1] % INPUT_BLOCK))
    output, block, w, i, t, h = range(6)
    nibbles = codes.view(len(codes), -1, 4, 4, 4, 2).permute(block, output, t, w, h, i)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().flatten(2).view(torch.int32)


def unpack_int4(words: Tensor) -> Tensor:
    """The inverse of `pack_int4`, with the padding."""
    pairs = words.contiguous().view(torch.uint8)
    block, output, t, w, h, i = range(6)
    nibbles = torch.stack((pairs & 15, pairs >> 4), -1).view(*words.shape[:2], 4, 4, 2, 4)
    return nibbles.permute(output, block, w, i, t, h).flatten(1)
