"""Checks of the quantized matmuls, for the interpreter and the GPU alike. They do not rely on any unpacking."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.packed import Fp8Matrix, Int4Matrix, pack_int4, padded_inputs
from kvrelay.shared.kernels.reference.quantized import round_to_fp8

# Of the result's norm. Hopper's fp8 units add with fewer bits than float32 has.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}
FP8_UNITS_TOLERANCE = 8e-3


class Case(NamedTuple):
    tokens: int
    rows: int
    inputs: int
    group: int = 0  # 0 stands for all inputs.
    gated: bool = False
    biased: bool = False


def random_fp8(case, device, *, rounds=True, static=False, scale_rows=1):
    """A matrix, and the weight that it stands for."""
    values = (torch.randn(case.rows, case.inputs, device=device) * 50).clamp(-448, 448).to(torch.float8_e4m3fn)
    group = case.group or case.inputs
    scales = torch.rand(-(-case.inputs // group), case.rows // scale_rows, device=device).add(0.5) / 2500
    each = scales.repeat_interleave(group, 0)[: case.inputs].repeat_interleave(scale_rows, 1)
    padded = F.pad(values.view(torch.uint8), (0, padded_inputs(case.inputs) - case.inputs))
    input_scale = torch.tensor([0.006], device=device) if static else None  # It clips the largest activations.
    return Fp8Matrix(padded, scales, group, scale_rows, rounds, input_scale), values.float() * each.T


def random_int4(case, device, dtype, *, shuffled=False):
    """A matrix, and the weight that it stands for."""
    codes = torch.randint(16, (case.rows, case.inputs), device=device, dtype=torch.uint8)
    group = case.group or case.inputs
    shape = -(-case.inputs // group), case.rows
    scales = (torch.rand(shape, device=device).add(0.5) / 300).to(dtype)
    zeros = torch.randint(16, shape, device=device).to(dtype)
    groups = (torch.randperm if shuffled else torch.arange)(case.inputs, device=device) // group
    listed = F.pad(groups.int(), (0, padded_inputs(case.inputs) - case.inputs)) if shuffled else None
    matrix = Int4Matrix(pack_int4(codes), torch.stack((scales, zeros), -1), group, listed)
    return matrix, (codes.float() - zeros[groups].T) * scales[groups].T


def check_fp8(kernels, device, dtype, case, **options):
    torch.manual_seed(0)
    matrix, weight = random_fp8(case, device, **options)
    x = _activations(case, device, dtype)
    rounded = round_to_fp8(x, case.group, matrix.input_scale) if matrix.rounds_inputs else x
    tolerance = FP8_UNITS_TOLERANCE if matrix.rounds_inputs and device == "cuda" else TOLERANCES[dtype]
    return _check(kernels.fp8_linear, x, matrix, rounded.float() @ weight.T, case, tolerance)


def check_int4(kernels, device, dtype, case, **options):
    torch.manual_seed(0)
    matrix, weight = random_int4(case, device, dtype, **options)
    x = _activations(case, device, dtype)
    return _check(kernels.int4_linear, x, matrix, x.float() @ weight.T, case, TOLERANCES[dtype])


def _activations(case, device, dtype):
    return (
        torch.randn(case.tokens, case.inputs, device=device) * torch.rand(case.tokens, 1, device=device).add(0.2)
    ).to(dtype)


def _check(multiply, x, matrix, expected, case, tolerance):
    bias = torch.randn(case.rows, device=x.device).to(x.dtype) if case.biased else None
    expected = expected if bias is None else expected + bias
    if case.gated:
        gates, values = expected.chunk(2, 1)
        found, expected = multiply(x, matrix, bias, Activation.SILU).float(), F.silu(gates) * values
    else:
        found = multiply(x, matrix, bias, None).float().sum(0)
    assert found.shape == expected.shape
    error = ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    assert error < tolerance, error
    return error
