"""Matmuls by quantized matrices in plain torch. They dequantize a few rows at a time, and multiply in floats."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.packed import Fp8Matrix, Int4Matrix, unpack_int4
from kvrelay.shared.kernels.reference.attention import FP8_MAX
from kvrelay.shared.kernels.reference.decoder import gate

SMALLEST_SCALE = 1e-30  # A token of zeros gets this.
_WEIGHTS_AT_ONCE = 1 << 19  # In float32 they stay in a CPU's cache.


def has_fp8_units(device: torch.device) -> bool:
    return False


def fp8_linear(x: Tensor, matrix: Fp8Matrix, bias: Tensor | None, activation: Activation | None) -> Tensor:
    inputs = round_to_fp8(x, matrix.group, matrix.input_scale) if matrix.rounds_inputs else x
    parts = _multiply(inputs, lambda rows: dequantize_fp8(matrix, x.shape[1], rows), len(matrix.values), bias)
    return parts.to(x.dtype) if activation is None else gate(parts, activation, x.dtype)


def int4_linear(x: Tensor, matrix: Int4Matrix, bias: Tensor | None, activation: Activation | None) -> Tensor:
    parts = _multiply(x, lambda rows: dequantize_int4(matrix, x.shape[1], rows), matrix.words.shape[1], bias)
    return parts if activation is None else gate(parts, activation, x.dtype)


def round_to_fp8(x: Tensor, group_size: int, input_scale: Tensor | None) -> Tensor:
    """What activations are worth once they are fp8, in float32. A `group_size` of 0 stands for all inputs."""
    group_size = group_size or x.shape[1]
    grouped = F.pad(x.float(), (0, -x.shape[1] % group_size)).unflatten(1, (-1, group_size))
    scales = input_scale
    if scales is None:
        scales = (grouped.abs().amax(-1, keepdim=True) / FP8_MAX).clamp_(min=SMALLEST_SCALE)
    rounded = (grouped * (1 / scales)).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return (rounded.float() * scales).flatten(1)[:, : x.shape[1]]


def dequantize_fp8(matrix: Fp8Matrix, inputs: int, rows: slice = slice(None)) -> Tensor:
    """float32 [rows, inputs]."""
    # Moved into a float16, the bits are worth 1/256 of their value. torch's own conversion is ten times as slow.
    bits = matrix.values[rows, :inputs].view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    scales = matrix.scales.repeat_interleave(matrix.scale_rows, 1)[:, : len(matrix.values)][:, rows].T * 256
    if matrix.group:
        scales = scales.repeat_interleave(matrix.group_size, 1)[:, :inputs]
    return bits.view(torch.float16).float().mul_(scales)


def dequantize_int4(matrix: Int4Matrix, inputs: int, rows: slice = slice(None)) -> Tensor:
    """[rows, inputs], in the dtype of the scales."""
    codes = unpack_int4(matrix.words[:, rows])[:, :inputs].to(matrix.scales.dtype)
    scales, zeros = matrix.scales[:, rows].permute(2, 1, 0)
    if matrix.groups is not None:
        groups = matrix.groups[:inputs]
        return codes.sub_(zeros.index_select(1, groups)).mul_(scales.index_select(1, groups))
    grouped = F.pad(codes, (0, -inputs % matrix.group_size)).unflatten(1, (-1, matrix.group_size))
    return grouped.sub_(zeros[..., None]).mul_(scales[..., None]).flatten(1)[:, :inputs]


def _multiply(x: Tensor, dequantize: Callable[[slice], Tensor], outputs: int, bias: Tensor | None) -> Tensor:
    step = max(1, _WEIGHTS_AT_ONCE // x.shape[1])
    columns = [F.linear(x, dequantize(slice(first, first + step)).to(x.dtype)) for first in range(0, outputs, step)]
    result = torch.cat(columns, 1)
    return (result if bias is None else result.add_(bias))[None]
