"""Chooses the `Linear` that a projection's formats call for."""

from collections.abc import Hashable
from itertools import groupby

import torch
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import Batch
from kvrelay.shared.kernels.reference.decoder import sum_parts
from kvrelay.shared.models.projection import Projection
from kvrelay.shared.models.quantization.formats import Format, Fp8Format, Int4Format
from kvrelay.shared.models.weights.fp8_linear import Fp8Linear
from kvrelay.shared.models.weights.int4_linear import Int4Linear
from kvrelay.shared.models.weights.int4_reader import read_input_groups
from kvrelay.shared.models.weights.linear import DenseLinear, Linear, StoredLinear
from kvrelay.shared.models.weights.site import WeightSite


class JoinedLinear(Linear):
    """A projection whose segments cannot be one matmul, as when a skip list names only one of Q, K and V."""

    def __init__(self, linears: list[StoredLinear]) -> None:
        super().__init__(linears[0].kernels)
        self._linears = linears

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return torch.cat([sum_parts(linear(x, batch)).to(x.dtype) for linear in self._linears], 1)[None]

    def dequantized(self) -> Tensor:
        return torch.cat([linear.dequantized() for linear in self._linears])

    def scratch_bytes(self, num_tokens: int) -> int:
        results = sum(num_tokens * linear.shard.outputs * linear.dtype.itemsize for linear in self._linears)
        return results + max(linear.scratch_bytes(num_tokens) for linear in self._linears)


def build_linear(projection: Projection, weights: WeightSite) -> Linear:
    """Neighbouring segments are fused where they have the same format and the same order of inputs."""

    def layout(segment: str) -> tuple[Format | None, Hashable]:
        weight_format, groups = weights.format_of(segment), None
        if isinstance(weight_format, Int4Format) and weight_format.act_order:
            groups = read_input_groups(weights.checkpoint, weights.prefix + segment, weight_format, projection.inputs)
        return weight_format, None if groups is None else groups.numpy().tobytes()

    linears = []
    for (weight_format, _), names in groupby(projection.segments, layout):
        fused = projection._replace(segments={name: projection.segments[name] for name in names})
        linears.append(_stored_linear(fused, weights, weight_format))
        weights.on_load(linears[-1].load)
    return linears[0] if len(linears) == 1 else JoinedLinear(linears)


def _stored_linear(projection: Projection, weights: WeightSite, weight_format: Format | None) -> StoredLinear:
    if weight_format is None:
        return DenseLinear(projection, weights)
    if isinstance(weight_format, Fp8Format):
        return Fp8Linear(projection, weights, weight_format)
    if isinstance(weight_format, Int4Format):
        return Int4Linear(projection, weights, weight_format)
    raise StartupError(
        f"{weights.prefix}{next(iter(projection.segments))} is {weight_format}, which only experts can be"
    )
