"""A projection whose weights stay in four bits."""

import math

import torch
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import Activation, Batch
from kvrelay.shared.kernels.packed import INPUT_BLOCK, WORDS_PER_BLOCK, Int4Matrix, pack_int4, padded_inputs
from kvrelay.shared.kernels.reference.quantized import dequantize_int4
from kvrelay.shared.models.projection import Projection
from kvrelay.shared.models.quantization.formats import Int4Format
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.int4_reader import int4_group_size, read_int4
from kvrelay.shared.models.weights.linear import StoredLinear
from kvrelay.shared.models.weights.site import WeightSite


class Int4Linear(StoredLinear):
    """Owns the shard's codes, scales and zero points. With act-order, all its segments must have the same order.

    The columns are then sorted by group, and each step's inputs likewise. A rank that has only some of the inputs has
    a different share of each group, so it keeps the checkpoint's order and looks up each input's group.
    """

    def __init__(self, projection: Projection, weights: WeightSite, weight_format: Int4Format) -> None:
        super().__init__(projection, weights)
        self._format, shard = weight_format, self.shard
        padded = padded_inputs(shard.inputs)
        group_size = int4_group_size(weight_format, projection.inputs, shard.columns)
        looks_up = weight_format.act_order and shard.inputs < projection.inputs
        sorts = weight_format.act_order and not looks_up
        num_groups = math.ceil((projection.inputs if looks_up else shard.inputs) / group_size)
        self._order = weights.empty(shard.inputs, dtype=torch.int32) if sorts else None
        self.matrix = Int4Matrix(
            words=weights.empty(padded // INPUT_BLOCK, shard.outputs, WORDS_PER_BLOCK, dtype=torch.int32),
            scales=weights.empty(num_groups, shard.outputs, 2),
            group_size=group_size,
            groups=weights.empty(padded, dtype=torch.int32).zero_() if looks_up else None,
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.int4_linear(self._sorted(x), self.matrix, self.bias, None)

    def gated(self, x: Tensor, activation: Activation, batch: Batch) -> Tensor:
        return self.kernels.int4_linear(self._sorted(x), self.matrix, self.bias, activation)

    def dequantized(self) -> Tensor:
        weight = dequantize_int4(self.matrix, self.shard.inputs)
        return weight if self._order is None else weight[:, self._order.argsort()]

    def scratch_bytes(self, num_tokens: int) -> int:
        """On a GPU, a large step dequantizes the whole shard."""
        rows = self.shard.outputs if self.kernels.IS_COMPILED else 0
        return (rows + (0 if self._order is None else num_tokens)) * self.shard.inputs * self.dtype.itemsize

    def _sorted(self, x: Tensor) -> Tensor:
        return x if self._order is None else x.index_select(1, self._order)

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        matrix, groups = self.matrix, None
        for module, shape, rows, target in self._chunks():
            weight = read_int4(checkpoint, module, self._format, shape, (rows, self.shard.columns), self.device)
            if weight.groups is not None:
                if groups is not None and not torch.equal(groups, weight.groups):
                    raise StartupError(f"{module} has another act-order than the projections that it was fused with")
                groups = weight.groups
                if matrix.groups is not None:
                    matrix.groups[: len(groups)] = groups
            if self._order is not None:
                weight, order = weight.sorted_by_group()
                self._order[:] = order
            matrix.words[:, target] = pack_int4(weight.codes)
            matrix.scales[:, target, 0], matrix.scales[:, target, 1] = weight.scales.T, weight.zeros.T
