# mypy: allow-untyped-defs
"""Matmuls by int4 matrices. Small steps unpack the weights in registers, and large ones dequantize them for cuBLAS."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.packed import INPUT_BLOCK, Int4Matrix
from kvrelay.shared.kernels.reference import quantized as reference
from kvrelay.shared.kernels.triton.elementwise import gate
from kvrelay.shared.kernels.triton.launch import (
    GpuTraits,
    await_inputs,
    gpu_traits,
    launch,
    prefetch,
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

# By the next power of two of the tokens: for plain projections, and for gated ones. Larger steps go to cuBLAS.
_WIDE = Tiling(256, 128, 128, stages=3, warps=8)
_TILINGS = {
    8: (Tiling(8, 64, 256, 4, parts=3, prefetched=256), Tiling(8, 32, 256, 4, warps=2, prefetched=512)),
    16: (Tiling(16, 64, 256, 3, parts=3, prefetched=256), Tiling(16, 64, 256, 3, prefetched=256)),
    32: (Tiling(32, 128, 256, 3, warps=8, prefetched=256), Tiling(32, 128, 256, 3, prefetched=256)),
    64: (Tiling(64, 128, 256, 3, warps=8, prefetched=256), Tiling(64, 128, 128, 4, prefetched=256)),
    128: (Tiling(128, 128, 128, 4, warps=8), Tiling(128, 128, 128, 3)),
    256: (_WIDE, _WIDE),
    512: (_WIDE, _WIDE),
    1024: (_WIDE, _WIDE),
}
_MOST_TOKENS_ELSEWHERE = 256  # Other cards than Hopper take the tiling of 64 tokens up to here.


def _unpacking(kind: str, one: int, base: int) -> tl.constexpr:
    """PTX that makes 8 weights of a word ($8), given its scale and zero point ($9). It works on pairs.

    Setting a code as the low bits of a power of two, 128 in bfloat16 or 1024 in float16, adds it to that number.
    All arithmetic is fused multiply-adds, which are all that Ampere has for pairs of bfloat16.
    """
    lines = [
        ".reg .b32 pair, scale, zero, base, one, minus_one, nothing;",
        f"mov.b32 one, {one * 0x10001};",
        "or.b32 minus_one, one, 0x80008000;",
        "mov.b32 nothing, 0x80008000;",
        f"mov.b32 base, {base * 0x10001};",
        "prmt.b32 scale, $9, 0, 0x1010;",
        "prmt.b32 zero, $9, 0, 0x3232;",
        f"fma.rn.{kind}x2 zero, zero, one, base;",
    ]
    for nibble in range(4):
        lines += [
            f"shr.u32 pair, $8, {4 * nibble};",
            "lop3.b32 pair, pair, 0x000f000f, base, 0xea;",
            f"fma.rn.{kind}x2 pair, zero, minus_one, pair;",
            f"fma.rn.{kind}x2 pair, pair, scale, nothing;",
            f"mov.b32 {{${2 * nibble}, ${2 * nibble + 1}}}, pair;",
        ]
    return tl.constexpr("{" + " ".join(lines) + "}")


_UNPACK_BFLOAT16, _UNPACK_FLOAT16 = _unpacking("bf16", 0x3F80, 0x4300), _unpacking("f16", 0x3C00, 0x6400)


@triton.jit
def _weight(words, scales, shift: tl.constexpr, DTYPE: tl.constexpr):
    scale = scales.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    zero = (scales >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return (((words >> shift & 15).to(tl.float32) - zero) * scale).to(DTYPE)


@triton.jit
def _unpack(words, scales, DTYPE: tl.constexpr, ASSEMBLY: tl.constexpr):
    """[rows, blocks, t, w] words to [rows, inputs] weights; see `pack_int4`. No value leaves its thread."""
    if ASSEMBLY:
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            _UNPACK_BFLOAT16 if tl.bfloat16 == DTYPE else _UNPACK_FLOAT16,
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, scales],
            dtype=(tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16),
            is_pure=True, pack=1,
        )  # fmt: skip
    else:
        a, b = _weight(words, scales, 0, DTYPE), _weight(words, scales, 16, DTYPE)
        c, d = _weight(words, scales, 4, DTYPE), _weight(words, scales, 20, DTYPE)
        e, f = _weight(words, scales, 8, DTYPE), _weight(words, scales, 24, DTYPE)
        g, h = _weight(words, scales, 12, DTYPE), _weight(words, scales, 28, DTYPE)
    # The new dimensions are the half, and the low and the high bit of the nibble.
    weights = tl.join(tl.join(tl.join(a, b), tl.join(c, d)), tl.join(tl.join(e, f), tl.join(g, h)))
    return weights.permute(0, 1, 3, 6, 5, 2, 4).reshape(words.shape[0], words.shape[1] * 128).to(DTYPE, bitcast=True)


@triton.jit
def _load_weights(
    words, scales, rows, num_rows, first, last_group,
    GROUP: tl.constexpr, BLOCKS: tl.constexpr, DTYPE: tl.constexpr, ASSEMBLY: tl.constexpr,
):  # fmt: skip
    """The weights of these rows, in BLOCKS blocks of inputs from `first`. All of a word's inputs are in one group."""
    BLOCK_N: tl.constexpr = rows.shape[0]
    blocks, rows = first + tl.arange(0, BLOCKS)[None, :, None], rows[:, None, None]
    packed = tl.load(words + (blocks * num_rows + rows) * 16 + tl.arange(0, 16), eviction_policy="evict_first")
    if GROUP % 128 == 0:
        groups = blocks // (GROUP // 128)
    else:
        groups = tl.minimum((blocks * 4 + tl.arange(0, 4)) // (GROUP // 32), last_group)
    own_scales = tl.load(scales + groups * num_rows + rows)[:, :, None, :]
    return _unpack(packed.reshape(BLOCK_N, BLOCKS, 4, 4), own_scales, DTYPE, ASSEMBLY)


@triton.jit
def _by_fours(tile):
    """Reorders each 16 inputs so that a thread's two pairs are neighbours, as Triton wants them without wgmma.

    Both operands are reordered alike, so the product stays the same, and no value moves.
    """
    rows: tl.constexpr = tile.shape[0]
    inputs: tl.constexpr = tile.shape[1]
    return tile.reshape(rows, inputs // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, inputs)


@triton.jit(do_not_specialize=["tokens", "share", "last_group", "prefetched"])
def _project_int4(
    out, x, words, scales, bias, tokens, outputs, num_rows, inputs, share, last_group, prefetched,
    ACTIVATION: tl.constexpr, GROUP: tl.constexpr, RAGGED: tl.constexpr, ASSEMBLY: tl.constexpr,
    FOUR_A_THREAD: tl.constexpr, PREFETCHES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program multiplies BLOCK_N rows by BLOCK_M tokens, over one part's `share` of the blocks of inputs."""
    part, tile = tl.program_id(1), tl.program_id(2)
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tile_rows(tile, outputs, ACTIVATION is not None, BLOCK_N)
    if CHAINED and PREFETCHES:
        runs = tile_rows(tile, outputs, ACTIVATION is not None, BLOCK_N, STEP=8)[None, :]
        for first in range(0, prefetched, 16):
            ahead = first + tl.arange(0, 16)[:, None]
            early = part * share + tl.minimum(ahead, prefetched - 1)
            prefetch_runs(words + (early * num_rows + runs) * 16, tl.where(ahead < prefetched, 8 * 64, 0))
            prefetch(scales + early * 128 // GROUP * num_rows + runs)
        gdc_wait()
    else:
        await_inputs(CHAINED, BRIEF=False)

    result = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    tl.assume(share > 0)  # If the loop might not run, ptxas waits for each matmul before it issues the next.
    for done in range(0, share, BLOCK_K // 128):
        if CHAINED and PREFETCHES:
            release_near_end((share - done) * 128)
        block = part * share + done
        k = block * 128 + tl.arange(0, BLOCK_K)[:, None]
        mask = (m[None, :] < tokens) & (k < inputs) if RAGGED else m[None, :] < tokens
        xs = tl.load(x + m[None, :] * inputs + k, mask, other=0.0)
        weights = _load_weights(
            words, scales, rows, num_rows, block, last_group, GROUP, BLOCK_K // 128, x.dtype.element_ty, ASSEMBLY
        )
        if FOUR_A_THREAD:
            weights, xs = _by_fours(weights), _by_fours(xs.T).T
        result = tl.dot(weights, xs, result)
    store_tile(out, result, bias, rows, tile, m, part, tokens, outputs, ACTIVATION)


@triton.jit
def _dequantize_int4(
    out, words, scales, groups, num_rows, inputs, GROUP: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr
):
    block, rows = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k, inside = block * 128 + tl.arange(0, 128)[None, :], rows < num_rows
    packed = tl.load(words + (block * num_rows + rows) * 16 + tl.arange(0, 16)[None, :], inside)
    # A thread gets the 8 inputs of one nibble of 4 words, which it can write at once.
    packed = packed.reshape(BLOCK_N, 4, 4).permute(0, 2, 1)[:, :, None, :, None]
    shifts = 4 * tl.arange(0, 4)[:, None, None] + 16 * tl.arange(0, 2)[None, None, :]
    codes = (packed >> shifts[None, None, :, :, :]).reshape(BLOCK_N, 128)
    if groups is not None:
        own_scales = tl.load(scales + tl.load(groups + k) * num_rows + rows, inside)
    elif GROUP % 128 == 0:
        own_scales = tl.load(scales + block // (GROUP // 128) * num_rows + rows, inside)
    else:
        own_scales = tl.load(scales + k // GROUP * num_rows + rows, inside & (k < inputs))
    weights = _weight(codes, own_scales, 0, out.dtype.element_ty)
    await_inputs(CHAINED, BRIEF=False)
    tl.store(out + rows.to(tl.int64) * inputs + k, weights, inside & (k < inputs))


def int4_linear(x: Tensor, matrix: Int4Matrix, bias: Tensor | None, activation: Activation | None) -> Tensor:
    if x.dtype == torch.float32:
        return reference.int4_linear(x, matrix, bias, activation)
    blocks, rows, _ = matrix.words.shape
    gpu, tokens = gpu_traits(x.device), max(8, triton.next_power_of_2(len(x)))
    is_small = tokens <= (max(_TILINGS) if gpu.hopper else _MOST_TOKENS_ELSEWHERE)
    if is_small and can_unpack(gpu) and matrix.groups is None and _group(matrix) % 32 == 0:
        tiling = _tiling(tokens, rows, blocks * INPUT_BLOCK, activation is not None, gpu)
        if activation is not None and tiling.parts > 1:
            return gate(project(x, matrix, bias, None, tiling), activation, x.dtype)
        return project(x, matrix, bias, activation, tiling)
    return multiply_floats(x, dequantize(matrix, x.shape[1]), bias, activation)


@functools.cache
def _tiling(tokens: int, rows: int, inputs: int, gated: bool, gpu: GpuTraits) -> Tiling:
    best = _TILINGS[tokens if gpu.hopper else min(tokens, 64)][gated]
    if not gpu.hopper:  # There, a second four warps would unpack the same rows again.
        best = best._replace(warps=min(best.warps, 4))
    return fit_tiling(best, rows, inputs, tokens, 2 * best.tokens + 0.625 * best.outputs, gpu)


def project(
    x: Tensor,
    matrix: Int4Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    tiling: Tiling,
) -> Tensor:
    (tokens, inputs), (blocks, rows, _) = x.shape, matrix.words.shape
    out = empty_result(x, rows, activation is not None, tiling.parts)
    share = blocks // tiling.parts
    prefetched = min(tiling.prefetched // INPUT_BLOCK, share) if out.shape[-1] % 8 == 0 else 0
    launch(
        _project_int4, tile_grid(tiling, rows, tokens),
        out, x.contiguous(), matrix.words, matrix.scales.view(torch.int32), bias,
        tokens, out.shape[-1], rows, inputs, share, len(matrix.scales) - 1, prefetched,
        activation and str(activation), _group(matrix), inputs % INPUT_BLOCK > 0, x.is_cuda,
        not gpu_traits(x.device).hopper or tiling.tokens < 16, prefetched > 0,
        tiling.tokens, tiling.outputs, tiling.inputs, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


def dequantize(matrix: Int4Matrix, inputs: int) -> Tensor:
    blocks, rows, _ = matrix.words.shape
    out, block_rows = matrix.scales.new_empty(rows, inputs), 32
    arguments = (matrix.words, matrix.scales.view(torch.int32), matrix.groups, rows, inputs, _group(matrix), block_rows)
    launch(_dequantize_int4, (blocks, triton.cdiv(rows, block_rows)), out, *arguments)
    return out


def _group(matrix: Int4Matrix) -> int:
    """The group size. One group covers the padding too, and is one constant for matrices of any width."""
    return matrix.group_size if len(matrix.scales) > 1 else 1 << 30
