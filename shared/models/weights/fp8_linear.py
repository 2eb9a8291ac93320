"""A projection whose weights stay in fp8."""

import math

import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation, Batch
from kvrelay.shared.kernels.packed import Fp8Matrix, padded_inputs
from kvrelay.shared.kernels.reference.quantized import dequantize_fp8
from kvrelay.shared.models.projection import Projection
from kvrelay.shared.models.quantization.formats import FP8_BLOCK, Fp8Format, Rounding, Scaling
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.fp8_reader import fp8_group_size, read_fp8
from kvrelay.shared.models.weights.linear import StoredLinear
from kvrelay.shared.models.weights.site import WeightSite


class Fp8Linear(StoredLinear):
    """Owns the shard's values and scales. Each segment keeps its own scales, so fusing them rounds nothing again."""

    def __init__(self, projection: Projection, weights: WeightSite, weight_format: Fp8Format) -> None:
        super().__init__(projection, weights)
        self._format, shard = weight_format, self.shard
        group_size = fp8_group_size(weight_format, projection.inputs, shard.columns)
        num_groups = math.ceil(shard.inputs / group_size)
        has_whole_blocks = all(rows.start % FP8_BLOCK == rows.stop % FP8_BLOCK == 0 for _, rows in shard.pieces)
        scale_rows = FP8_BLOCK if weight_format.scaling is Scaling.BLOCK and num_groups > 1 and has_whole_blocks else 1
        rounding = weight_format.activations if self.kernels.has_fp8_units(self.device) else Rounding.NONE
        self.matrix = Fp8Matrix(
            values=weights.empty(shard.outputs, padded_inputs(shard.inputs), dtype=torch.uint8).zero_(),
            scales=weights.empty(num_groups, shard.outputs // scale_rows, dtype=torch.float32),
            group_size=group_size,
            scale_rows=scale_rows,
            rounds_inputs=rounding is not Rounding.NONE,
            input_scale=weights.empty(1, dtype=torch.float32) if rounding is Rounding.STATIC else None,
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.fp8_linear(x, self.matrix, self.bias, None)

    def gated(self, x: Tensor, activation: Activation, batch: Batch) -> Tensor:
        return self.kernels.fp8_linear(x, self.matrix, self.bias, activation)

    def dequantized(self) -> Tensor:
        return dequantize_fp8(self.matrix, self.shard.inputs).to(self.dtype)

    def scratch_bytes(self, num_tokens: int) -> int:
        """Room for the rounded activations, or else for the dequantized shard, which a large step on a GPU makes."""
        if self.matrix.rounds_inputs:
            return num_tokens * (self.matrix.values.shape[1] + 4 * len(self.matrix.scales))
        return self.matrix.values.numel() * self.dtype.itemsize if self.kernels.IS_COMPILED else 0

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        matrix, step, input_scales = self.matrix, self.matrix.scale_rows, []
        for module, shape, rows, target in self._chunks():
            weight = read_fp8(
                checkpoint, f"{module}.weight", self._format, shape, (rows, self.shard.columns), self.device
            )
            matrix.values[target, : self.shard.inputs] = weight.values.view(torch.uint8)
            matrix.scales[:, target.start // step : target.stop // step] = weight.scales[::step].T
            input_scales.append(weight.input_scale or 0.0)
        if matrix.input_scale is not None:
            matrix.input_scale.fill_(max(input_scales))  # The segments take the same activations, and none may clip.
