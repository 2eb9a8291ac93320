"""Experts in the model's dtype."""

import torch
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.matrices import Matrices, StackShape


class DenseMatrices(Matrices):
    def __init__(self, shape: StackShape, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(shape)
        self.values = torch.empty(shape, device=device, dtype=dtype)

    def store(self, experts: slice, rows: slice, weights: Tensor) -> None:
        self.values[experts, rows] = weights

    def dequantized(self, expert: int) -> Tensor:
        return self.values[expert]
