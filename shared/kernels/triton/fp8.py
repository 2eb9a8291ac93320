# mypy: allow-untyped-defs
"""Matmuls by fp8 matrices: on fp8 units with rounded activations, or else with the weights widened in registers."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.packed import INPUT_BLOCK, Fp8Matrix, padded_inputs
from kvrelay.shared.kernels.reference import quantized as reference
from kvrelay.shared.kernels.reference.attention import FP8_MAX
from kvrelay.shared.kernels.triton.elementwise import activate, gate
from kvrelay.shared.kernels.triton.launch import (
    GpuTraits,
    await_inputs,
    gpu_traits,
    launch,
    prefetch_runs,
    release_near_end,
)
from kvrelay.shared.kernels.triton.packed_tiles import (
    Tiling,
    can_unpack,
    empty_result,
    fit_tiling,
    multiply_floats,
    store_tile,
    tile_grid,
    tile_rows,
)

_FP8 = torch.float8_e4m3fn
_FP8_MAX, _SMALLEST_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(reference.SMALLEST_SCALE)
# By the next power of two of the tokens: for plain projections, and for gated ones.
_TILINGS = {
    16: (Tiling(16, 64, 256, 4, parts=2, prefetched=512), Tiling(16, 128, 256, 3, prefetched=512)),
    32: (Tiling(32, 64, 256, 4, parts=2, prefetched=512), Tiling(32, 64, 256, 4, prefetched=512)),
    64: (Tiling(64, 64, 256, 4, prefetched=1024), Tiling(64, 64, 128, 5, prefetched=512)),
    128: (Tiling(128, 64, 256, 4, prefetched=1024), Tiling(128, 128, 128, 3, prefetched=1024)),
    256: (Tiling(128, 128, 128, 6, warps=8, prefetched=256), Tiling(256, 128, 128, 4, warps=8, prefetched=256)),
}
_BAND = 16
_SMALLEST_GROUP = 32  # The tensor cores take so many inputs at a time.


@triton.jit(do_not_specialize=["tokens"])
def _round_inputs(
    out, scales, x, fixed_scale, tokens,
    INPUTS: tl.constexpr, PADDED: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program rounds GROUPS groups of one token."""
    token, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    await_inputs(CHAINED)
    values = tl.load(x + token * INPUTS + columns, columns < INPUTS, other=0.0).to(tl.float32)
    if fixed_scale is None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) / _FP8_MAX, _SMALLEST_SCALE)
    else:
        scale = tl.load(fixed_scale + groups * 0)
    rounded = tl.clamp(values * (1 / scale), -_FP8_MAX, _FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + token * PADDED + columns, rounded.to(tl.float8e4nv), columns < PADDED)
    tl.store(scales + groups * tokens + token, scale, groups * GROUP < PADDED)


def _widening(shift: int, finish: str = "") -> tl.constexpr:
    """PTX that moves the bits of four e4m3 numbers ($2) into two pairs of a wider type."""
    lines = [".reg .b32 pair, rest, factor, nothing;", "mov.b32 factor, 0x77807780;", "mov.b32 nothing, 0x80008000;"]
    for result, bytes_ in (("$0", "0x1404"), ("$1", "0x3424")):
        lines += [
            f"prmt.b32 pair, $2, 0, {bytes_};",
            "and.b32 rest, pair, 0x7f007f00;",
            f"shr.u32 rest, rest, {shift};",
            f"lop3.b32 {result}, pair, 0x80008000, rest, 0xea;",
            finish.format(result),
        ]
    return tl.constexpr("{" + " ".join(lines) + "}")


# The exponent of bfloat16 has a larger bias, which a factor of 2 ** 112 makes up for.
_WIDEN_FLOAT16, _WIDEN_BFLOAT16 = _widening(1), _widening(4, "fma.rn.bf16x2 {0}, {0}, factor, nothing;")


@triton.jit
def widen(values, DTYPE: tl.constexpr, ASSEMBLY: tl.constexpr):
    """The bits of e4m3 numbers to 1/256 of their value. It needs no fp8 unit."""
    if ASSEMBLY:
        code: tl.constexpr = _WIDEN_FLOAT16 if tl.float16 == DTYPE else _WIDEN_BFLOAT16
        bits = tl.inline_asm_elementwise(code, "=&r,=&r,r", [values], dtype=tl.int16, is_pure=True, pack=4)
        return bits.to(DTYPE, bitcast=True)
    else:
        bits = values.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        return bits.to(tl.float16, bitcast=True).to(DTYPE)


@triton.jit(do_not_specialize=["tokens", "last_group", "prefetched"])
def _project_fp8(
    out, x, x_scales, values, scales, bias, tokens, outputs, inputs, padded, share, scales_width, last_group,
    prefetched, ACTIVATION: tl.constexpr, GROUP: tl.constexpr, SCALE_ROWS: tl.constexpr, RAGGED: tl.constexpr,
    ASSEMBLY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program multiplies BLOCK_N rows by BLOCK_M tokens, over one part's `share` of the inputs.

    Without `x_scales`, the activations are not rounded. A GROUP of 0 stands for all inputs.
    """
    part, tile = tl.program_id(1), tl.program_id(2)
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tile_rows(tile, outputs, ACTIVATION is not None, BLOCK_N)
    starts = values + rows[:, None].to(tl.int64) * padded + part * share
    row_scales = tl.load(scales + rows // SCALE_ROWS)
    if CHAINED:
        prefetch_runs(starts + tl.arange(0, 2)[None, :] * (prefetched // 2), prefetched // 2)
        gdc_wait()
    if x_scales is None:
        token_scales = tl.full((BLOCK_M,), 256, tl.float32)  # It makes up for `widen`.
    elif GROUP:
        token_scales = tl.full((BLOCK_M,), 1, tl.float32)
    else:
        token_scales = tl.load(x_scales + m, m < tokens, other=0.0)

    result = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    tl.assume(share > 0)  # If the loop might not run, ptxas waits for each matmul before it issues the next.
    for column in tl.range(0, share, BLOCK_K, num_stages=STAGES):  # This pipelines the scales too.
        if CHAINED:
            release_near_end(share - column)
        k = part * share + column + tl.arange(0, BLOCK_K)[:, None]
        mask = (m[None, :] < tokens) & (k < inputs) if RAGGED else m[None, :] < tokens
        xs = tl.load(x + m[None, :] * inputs + k, mask, other=0.0)
        weights = tl.load(starts + column + tl.arange(0, BLOCK_K)[None, :], eviction_policy="evict_first")
        if x_scales is None:
            weights = widen(weights, x.dtype.element_ty, ASSEMBLY)
        if GROUP:
            group = tl.minimum((part * share + column) // GROUP, last_group)
            product = tl.dot(weights, xs)
            if x_scales is not None:
                product *= tl.load(x_scales + group * tokens + m, m < tokens, other=0.0)[None, :]
            result += product * tl.load(scales + group * scales_width + rows // SCALE_ROWS)[:, None]
        else:
            result = tl.dot(weights, xs, result)
    if not GROUP:
        result *= row_scales[:, None]
    result *= token_scales[None, :]
    store_tile(out, result, bias, rows, tile, m, part, tokens, outputs, ACTIVATION)


@triton.jit
def _scale_columns(result, scales, bias, rows, inside, BY_BLOCK: tl.constexpr):
    if not BY_BLOCK:
        result *= tl.load(scales + rows, inside, other=0.0)[None, :]
    if bias is not None:
        result += tl.load(bias + rows, inside, other=0.0).to(tl.float32)[None, :]
    return result


@triton.jit(do_not_specialize=["tokens"])
def _project_fp8_large(
    out, x, x_scales, values, scales, bias, tokens, outputs, inputs, scales_width,
    ACTIVATION: tl.constexpr, BY_BLOCK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BAND: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """For steps that are bound by arithmetic. `x` and `values` are TMA descriptors.

    Programs go through a band of BAND tiles of tokens at a time, so that those running together share their operands.
    """
    tiles_n = tl.cdiv(outputs, BLOCK_N)
    band, within = tl.program_id(0) // (BAND * tiles_n), tl.program_id(0) % (BAND * tiles_n)
    height = tl.minimum(tl.cdiv(tokens, BLOCK_M) - band * BAND, BAND)
    first_m, first_n = (band * BAND + within % height) * BLOCK_M, within // height * BLOCK_N
    m, n = first_m + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N)
    await_inputs(CHAINED, BRIEF=False)

    result, second = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block in tl.range(inputs // 128, num_stages=STAGES):
        xs, weights = x.load([first_m, block * 128]), values.load([first_n, block * 128])
        if BY_BLOCK:
            scale = tl.load(scales + block * scales_width + first_n // 128)
            scale *= tl.load(x_scales + block * tokens + m, m < tokens, other=0.0)
            result += tl.dot(xs, weights.T) * scale[:, None]
        else:
            result = tl.dot(xs, weights.T, result)
            if ACTIVATION is not None:
                second = tl.dot(xs, values.load([outputs + first_n, block * 128]).T, second)
    if not BY_BLOCK:
        token_scales = tl.load(x_scales + m, m < tokens, other=0.0)[:, None]
        result, second = result * token_scales, second * token_scales
    result = _scale_columns(result, scales, bias, n, n < outputs, BY_BLOCK)
    if ACTIVATION is not None:
        result = activate(result, ACTIVATION) * _scale_columns(second, scales, bias, outputs + n, n < outputs, False)
    mask = (m[:, None] < tokens) & (n[None, :] < outputs)
    tl.store(out + m[:, None].to(tl.int64) * outputs + n[None, :], result, mask)


@triton.jit
def _dequantize_fp8(
    out, values, scales, rows, inputs, padded, scales_width,
    GROUP: tl.constexpr, SCALE_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    inside = (n < rows) & (k < inputs)
    weights = widen(tl.load(values + n * padded + k, n < rows), tl.float16, ASSEMBLY=False).to(tl.float32) * 256
    if GROUP:
        weights *= tl.load(scales + k // GROUP * scales_width + n // SCALE_ROWS, inside)
    else:
        weights *= tl.load(scales + n, n < rows)
    await_inputs(CHAINED, BRIEF=False)
    tl.store(out + n * inputs + k, weights, inside)


def has_fp8_units(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def fp8_linear(x: Tensor, matrix: Fp8Matrix, bias: Tensor | None, activation: Activation | None) -> Tensor:
    (rows, inputs), group = matrix.values.shape, matrix.group
    if x.dtype == torch.float32:
        return reference.fp8_linear(x, matrix, bias, activation)
    gpu, tokens = gpu_traits(x.device), max(16, triton.next_power_of_2(len(x)))
    if not can_unpack(gpu) or 0 < group < _SMALLEST_GROUP or not (matrix.rounds_inputs or tokens in _TILINGS):
        if matrix.rounds_inputs:
            x = reference.round_to_fp8(x, group, matrix.input_scale).to(x.dtype)
        return multiply_floats(x, dequantize(matrix, x.shape[1], x.dtype), bias, activation)
    has_whole_blocks = group == matrix.scale_rows == INPUT_BLOCK
    is_large = tokens not in _TILINGS and gpu.hopper and (has_whole_blocks or not group)
    if is_large and group and activation:  # Two results and their products would not fit in the registers.
        return gate(fp8_linear(x, matrix, bias, None), activation, x.dtype)
    rounded, x_scales = round_inputs(x, group, matrix.input_scale) if matrix.rounds_inputs else (x.contiguous(), None)
    gated = activation is not None
    if is_large and x_scales is not None:
        tiling = _large_tiling(tokens, rows, gated, group > 0, gpu)
        return project_large(empty_result(x, rows, gated, 1), rounded, x_scales, matrix, bias, activation, tiling)
    tiling = _tiling(tokens, rows, inputs, gated, group, rounded.element_size(), gpu)
    return project(empty_result(x, rows, gated, tiling.parts), rounded, x_scales, matrix, bias, activation, tiling)


@functools.cache
def _tiling(tokens: int, rows: int, inputs: int, gated: bool, group: int, itemsize: int, gpu: GpuTraits) -> Tiling:
    most_tokens = 256 if gpu.hopper else 128
    if itemsize > 1:  # Activations that are not rounded take twice the shared memory.
        most_tokens = 64
    best = _TILINGS[min(tokens, most_tokens)][gated]
    if best.warps == 4 and rows // best.outputs < gpu.num_sms:
        best = best._replace(outputs=64)  # A narrow matrix would leave SMs idle.
    if group:  # A turn of the loop takes one group.
        best = best._replace(inputs=group, stages=min(8, best.stages * best.inputs // group))
    if group and best.tokens * best.outputs > 128 * 64:  # Each product needs registers beside the result.
        best = best._replace(tokens=min(best.tokens, 128), outputs=64, warps=4, stages=4, parts=2)
    tiling = fit_tiling(best, rows, inputs, tokens, itemsize * best.tokens + best.outputs, gpu)
    return tiling._replace(parts=1) if gated else tiling


@functools.cache
def _large_tiling(tokens: int, rows: int, gated: bool, by_block: bool, gpu: GpuTraits) -> Tiling:
    if by_block:  # Several small programs share an SM, so that one scales its product while another multiplies.
        return Tiling(64, 128, INPUT_BLOCK, stages=3)
    if gated:
        return Tiling(128, 128, INPUT_BLOCK, stages=4, warps=8)
    tiles = tokens // 128 * triton.cdiv(rows, 128)
    if tiles > gpu.num_sms * 3 // 2:
        return Tiling(128, 256, INPUT_BLOCK, stages=4, warps=8)
    return Tiling(128, 128, INPUT_BLOCK, stages=4 if tiles <= gpu.num_sms else 3, warps=8)


def dequantize(matrix: Fp8Matrix, inputs: int, dtype: torch.dtype) -> Tensor:
    (rows, padded), block_rows = matrix.values.shape, 32
    out = matrix.values.new_empty(rows, inputs, dtype=dtype)
    launch(
        _dequantize_fp8, (padded // INPUT_BLOCK, triton.cdiv(rows, block_rows)),
        out, matrix.values, matrix.scales, rows, inputs, padded, matrix.scales.shape[1],
        matrix.group, matrix.scale_rows, block_rows,
    )  # fmt: skip
    return out


def round_inputs(x: Tensor, group_size: int, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """e4m3 [tokens, padded inputs], and the scales: [groups, tokens]. A `group_size` of 0 stands for all inputs."""
    (tokens, inputs), padded = x.shape, padded_inputs(x.shape[1])
    if group_size:
        num_groups, group = padded // group_size, group_size
        at_once = min(16, triton.next_power_of_2(num_groups))
    else:
        num_groups, group, at_once = 1, triton.next_power_of_2(padded), 1
    out, scales = x.new_empty(tokens, padded, dtype=_FP8), x.new_empty(num_groups, tokens, dtype=torch.float32)
    launch(
        _round_inputs, (tokens, triton.cdiv(num_groups, at_once)),
        out, scales, x.contiguous(), input_scale, tokens, inputs, padded, at_once, group,
        num_warps=min(16, max(1, at_once * group // 512)),
    )  # fmt: skip
    return out, scales


def project(
    out: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    matrix: Fp8Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    tiling: Tiling,
) -> Tensor:
    (tokens, inputs), (rows, padded) = x.shape, matrix.values.shape
    values, share = matrix.values if x_scales is None else matrix.values.view(_FP8), padded // tiling.parts
    launch(
        _project_fp8, tile_grid(tiling, rows, tokens),
        out, x, x_scales, values, matrix.scales, bias,
        tokens, out.shape[-1], inputs, padded, share, matrix.scales.shape[1], len(matrix.scales) - 1,
        min(tiling.prefetched, share),
        activation and str(activation), matrix.group, matrix.scale_rows, inputs < padded, x.is_cuda,
        tiling.tokens, tiling.outputs, tiling.inputs, tiling.stages, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


def project_large(
    out: Tensor,
    x: Tensor,
    x_scales: Tensor,
    matrix: Fp8Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    tiling: Tiling,
) -> Tensor:
    (tokens, inputs), outputs = x.shape, out.shape[-1]
    launch(
        _project_fp8_large, (triton.cdiv(tokens, tiling.tokens) * triton.cdiv(outputs, tiling.outputs),),
        out, TensorDescriptor.from_tensor(x, [tiling.tokens, INPUT_BLOCK]), x_scales,
        TensorDescriptor.from_tensor(matrix.values.view(_FP8), [tiling.outputs, INPUT_BLOCK]), matrix.scales, bias,
        tokens, outputs, inputs, matrix.scales.shape[1],
        activation and str(activation), matrix.group > 0, tiling.tokens, tiling.outputs, _BAND, tiling.stages,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out
