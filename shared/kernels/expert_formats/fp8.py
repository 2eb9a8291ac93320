"""Experts in fp8: weight = e4m3 value × the scale of its block."""

import math

import torch
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.matrices import Matrices, StackShape


class Fp8Matrices(Matrices):
    """A block has `block_outputs` × `block_inputs` weights. With scales by channel or by tensor, it is one row."""

    def __init__(
        self,
        shape: StackShape,
        device: torch.device,
        *,
        block_outputs: int,
        block_inputs: int,
        rounds_inputs: bool = False,
        has_input_scale: bool = False,
    ) -> None:
        super().__init__(shape)
        self.block_outputs, self.block_inputs = block_outputs, block_inputs
        self.rounds_inputs = rounds_inputs  # Activations become fp8 too, with a scale for each block of inputs.
        self.input_scale = torch.ones(1, device=device) if has_input_scale else None  # It stands for all those scales.
        self.values = torch.empty(shape, device=device, dtype=torch.float8_e4m3fn)
        blocks = math.ceil(shape.inputs / block_inputs), shape.outputs // block_outputs
        self.scales = torch.empty(shape.experts, *blocks, device=device)

    def store(self, experts: slice, rows: slice, values: Tensor, scales: Tensor) -> None:
        """`scales` is [experts, rows, blocks of inputs]. The rows must be whole blocks."""
        step = self.block_outputs
        self.values[experts, rows] = values
        self.scales[experts, :, rows.start // step : rows.stop // step] = scales[:, ::step].mT

    def dequantized(self, expert: int) -> Tensor:
        scales = self.scales[expert].T.repeat_interleave(self.block_outputs, 0)
        return self.values[expert].float() * scales.repeat_interleave(self.block_inputs, 1)[:, : self.shape.inputs]
