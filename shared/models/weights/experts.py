"""Reads a projection of a layer's experts into the matrices of its format, a piece at a time."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.expert_formats.dense import DenseMatrices
from kvrelay.shared.kernels.expert_formats.fp8 import Fp8Matrices
from kvrelay.shared.kernels.expert_formats.int4 import Int4Matrices
from kvrelay.shared.kernels.expert_formats.matrices import Matrices, StackShape
from kvrelay.shared.kernels.expert_formats.mxfp4 import Mxfp4Matrices
from kvrelay.shared.models.expert_projection import ExpertPiece, ExpertProjection
from kvrelay.shared.models.quantization.formats import FP8_BLOCK, Fp8Format, Int4Format, Mxfp4Format, Rounding, Scaling
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.fp8_reader import read_fp8
from kvrelay.shared.models.weights.int4_reader import read_int4
from kvrelay.shared.models.weights.mxfp4_reader import quantize_mxfp4, read_mxfp4
from kvrelay.shared.models.weights.site import WeightSite


class _Reader(ABC):
    """Makes the matrices, and fills them in place on each load."""

    matrices: Matrices

    def __init__(self, projection: ExpertProjection, site: WeightSite) -> None:
        self._projection, self._device = projection, site.device
        self._pieces = [piece._replace(name=site.prefix + piece.name) for piece in projection.pieces]
        self._shape = StackShape(projection.experts, projection.outputs, projection.inputs)

    def load(self, checkpoint: Checkpoint) -> None:
        bias = self.matrices.bias
        for piece in self._pieces:
            self._read(checkpoint, piece)
            if bias is not None:
                bias[piece.experts, piece.rows] = checkpoint.read(piece.bias_name, piece.shape[:-1], piece.region[:-1])
        if bias is not None and not self._projection.adds_bias:
            bias.zero_()

    @abstractmethod
    def _read(self, checkpoint: Checkpoint, piece: ExpertPiece) -> None: ...

    def _floats(self, checkpoint: Checkpoint, piece: ExpertPiece) -> Tensor:
        read = checkpoint.read_transposed if piece.is_transposed else checkpoint.read
        return read(piece.weight_name, piece.shape, piece.region).to(self._device)


class _DenseReader(_Reader):
    matrices: DenseMatrices

    def __init__(self, projection: ExpertProjection, site: WeightSite) -> None:
        super().__init__(projection, site)
        self.matrices = DenseMatrices(self._shape, site.device, site.dtype)

    def _read(self, checkpoint: Checkpoint, piece: ExpertPiece) -> None:
        self.matrices.store(piece.experts, piece.rows, self._floats(checkpoint, piece))


class _Fp8Reader(_Reader):
    """With static activations, all experts take the largest of their input scales, since they share their inputs."""

    matrices: Fp8Matrices

    def __init__(self, projection: ExpertProjection, site: WeightSite, weight_format: Fp8Format) -> None:
        super().__init__(projection, site)
        self._format, self._input_scale = weight_format, 0.0
        by_block = weight_format.scaling is Scaling.BLOCK
        rounding = weight_format.activations if site.kernels.has_fp8_units(site.device) else Rounding.NONE
        edges = [edge for piece in projection.pieces for edge in (piece.rows.stop, piece.region[-2].start)]
        self.matrices = Fp8Matrices(
            self._shape,
            site.device,
            block_outputs=math.gcd(FP8_BLOCK, *edges) if by_block else 1,
            block_inputs=FP8_BLOCK if by_block else projection.inputs,
            rounds_inputs=rounding is not Rounding.NONE,
            has_input_scale=rounding is Rounding.STATIC,
        )

    def load(self, checkpoint: Checkpoint) -> None:
        self._input_scale = 0.0
        super().load(checkpoint)
        if self.matrices.input_scale is not None:
            self.matrices.input_scale.fill_(self._input_scale)

    def _read(self, checkpoint: Checkpoint, piece: ExpertPiece) -> None:
        if piece.is_interleaved and not self._format.at_load:
            raise StartupError(f"{piece.name} is {self._format}, but gpt-oss's experts must be floats or mxfp4")
        weight = read_fp8(
            checkpoint,
            piece.weight_name,
            self._format,
            piece.shape,
            piece.region,
            self._device,
            is_transposed=piece.is_transposed,
        )
        self._input_scale = max(self._input_scale, weight.input_scale or 0.0)
        scales = weight.scales if piece.is_stack else weight.scales[None]
        self.matrices.store(piece.experts, piece.rows, weight.values, scales)


class _Int4Reader(_Reader):
    matrices: Int4Matrices

    def __init__(self, projection: ExpertProjection, site: WeightSite, weight_format: Int4Format) -> None:
        super().__init__(projection, site)
        self._format, group_size = weight_format, weight_format.group_size or projection.inputs
        self.matrices = Int4Matrices(self._shape, site.device, group_size=group_size, act_order=weight_format.act_order)

    def _read(self, checkpoint: Checkpoint, piece: ExpertPiece) -> None:
        if piece.is_stack:
            raise StartupError(f"{piece.name} is {self._format}, which needs separate tensors for each expert")
        (outputs, inputs), (rows, columns) = piece.shape, piece.region
        weight = read_int4(checkpoint, piece.name, self._format, (outputs, inputs), (rows, columns), self._device)
        if self.matrices.order is not None:
            weight, order = weight.sorted_by_group()
            own_order = self.matrices.order[piece.experts.start]
            if piece.rows.start == 0:
                own_order.copy_(order)
            elif not torch.equal(own_order, order.int()):
                raise StartupError(f"{piece.name} orders its inputs otherwise than the expert's gate does")
        self.matrices.store(piece.experts, piece.rows, weight.codes[None], weight.scales[None], weight.zeros[None])


class _Mxfp4Reader(_Reader):
    matrices: Mxfp4Matrices

    def __init__(self, projection: ExpertProjection, site: WeightSite) -> None:
        super().__init__(projection, site)
        self.matrices = Mxfp4Matrices(self._shape, site.device)

    def _read(self, checkpoint: Checkpoint, piece: ExpertPiece) -> None:
        if not piece.is_stack:
            raise StartupError(f"{piece.name} is mxfp4, which is supported only for stacked experts, as in gpt-oss")
        if checkpoint.is_dummy:
            codes, exponents = quantize_mxfp4(self._floats(checkpoint, piece._replace(is_transposed=False)), piece.name)
        else:
            codes, exponents = read_mxfp4(checkpoint, piece.name, piece.shape, piece.region, self._device)
        self.matrices.store(piece.experts, piece.rows, codes, exponents)


def build_matrices(projection: ExpertProjection, site: WeightSite) -> Matrices:
    """Empty matrices, which the site's loads will fill."""
    reader: _Reader
    match projection.format:
        case Fp8Format() as weight_format:
            reader = _Fp8Reader(projection, site, weight_format)
        case Int4Format() as weight_format:
            reader = _Int4Reader(projection, site, weight_format)
        case Mxfp4Format():
            reader = _Mxfp4Reader(projection, site)
        case None:
            reader = _DenseReader(projection, site)
    if projection.bias:
        reader.matrices.bias = site.empty(projection.experts, projection.outputs)
    site.on_load(reader.load)
    return reader.matrices
