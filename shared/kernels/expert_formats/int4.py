"""Experts in int4: weight = (code - zero point) × scale, with a scale and a zero point for each group of inputs."""

import math

import torch
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.matrices import Matrices, StackShape
from kvrelay.shared.kernels.expert_formats.nibbles import by_half_word, by_input, empty_words


class Int4Matrices(Matrices):
    """Code i of a half word is its nibble i.

    A group's zero point takes the lowest four bits of its float32 scale. They are free if the scale had 16 bits.
    """

    def __init__(self, shape: StackShape, device: torch.device, *, group_size: int, act_order: bool = False) -> None:
        super().__init__(shape)
        self.group_size = group_size
        self.values = empty_words(shape, device)
        self.groups = self.values.new_empty(shape.experts, math.ceil(shape.inputs / group_size), shape.outputs)
        # With act-order, the codes are sorted by group, and this says which input each column of them multiplies.
        self.order = self.values.new_empty(shape.experts, shape.inputs) if act_order else None

    def store(self, experts: slice, rows: slice, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """`codes` is uint8 [experts, rows, inputs]. `scales` (float32) and `zeros` are [experts, rows, groups]."""
        first, second, third, fourth = by_half_word(codes)
        self.values.view(torch.int16)[experts, :, rows] = first | second << 4 | third << 8 | fourth << 12
        self.groups[experts, :, rows] = (scales.view(torch.int32) & ~15 | zeros).mT

    def dequantized(self, expert: int) -> Tensor:
        halves, inputs = self.values[expert].view(torch.int16), self.shape.inputs
        codes = by_input(torch.stack([halves >> shift & 15 for shift in (0, 4, 8, 12)]), inputs)
        groups = self.groups[expert].T.repeat_interleave(self.group_size, 1)[:, :inputs]
        weight = (codes - (groups & 15)) * (groups & ~15).view(torch.float32)
        return weight if self.order is None else weight[:, self.order[expert].argsort()]
