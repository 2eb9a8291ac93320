"""Experts in int4: weight = (code - zero point) × scale, with a scale and a zero point for each group of inputs."""

import math

import torch
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.matrices import Matrices, StackShape
from kvrelay.shared.kernels.expert_formats.nibbles import empty_words, pack_words
from kvrelay.shared.kernels.packed import unpack_int4


class Int4Matrices(Matrices):
    """A group's zero point takes the lowest four bits of its float32 scale. A 16-bit scale leaves them free."""

    def __init__(self, shape: StackShape, device: torch.device, *, group_size: int, act_order: bool = False) -> None:
        super().__init__(shape)
        self.group_size = group_size
        self.values = empty_words(shape, device)
        self.groups = self.values.new_empty(shape.experts, math.ceil(shape.inputs / group_size), shape.outputs)
        # With act-order, the codes are sorted by group, and this says which input each column of them multiplies.
        self.order = self.values.new_empty(shape.experts, shape.inputs) if act_order else None

    def store(self, experts: slice, rows: slice, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """`codes` is uint8 [experts, rows, inputs]. `scales` (float32) and `zeros` are [experts, rows, groups]."""
        self.values[experts, :, rows] = pack_words(codes)
        self.groups[experts, :, rows] = (scales.view(torch.int32) & ~15 | zeros).mT

    def dequantized(self, expert: int) -> Tensor:
        inputs = self.shape.inputs
        codes = unpack_int4(self.values[expert])[:, :inputs]
        groups = self.groups[expert].T.repeat_interleave(self.group_size, 1)[:, :inputs]
        weight = (codes - (groups & 15)) * (groups & ~15).view(torch.float32)
        return weight if self.order is None else weight[:, self.order[expert].argsort()]
