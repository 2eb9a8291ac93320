# mypy: allow-untyped-defs
"""Dense matmuls without split-K: each result is one accumulator, to which the inputs are added first to last.

Hopper's tensor cores add 16 inputs at a time and round alike under every tiling, so there the tiling may follow the
number of tokens. Other cards use one tiling for all steps.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.triton.elementwise import activate
from kvrelay.shared.kernels.triton.gated_matmul import fusing_pays, gated_matmul
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch, prefetch

_TILES_TOGETHER = tl.constexpr(8)  # So many tiles of tokens run side by side, to share the weights in L2.
_TMA_ALIGNMENT = 8  # The tensor memory accelerator (TMA) needs rows of a multiple of 16 bytes.


class Tiling(NamedTuple):
    tokens: int
    rows: int  # A program takes so many rows of the weight. In a gated matmul, half of them are the gate's.
    inputs: int
    stages: int
    warps: int = 4
    tma: bool = False  # It is for `_multiply_tiles`, and otherwise for `_stream_weights`.


_FIXED_TILING = Tiling(tokens=64, rows=64, inputs=64, stages=3)
# The next three are by the most tokens that they are for.
_STREAMING_TILINGS = {
    16: Tiling(tokens=16, rows=64, inputs=256, stages=3),
    32: Tiling(tokens=32, rows=64, inputs=128, stages=5),
    64: Tiling(tokens=64, rows=64, inputs=128, stages=6),
}
_NARROW_TILINGS = _STREAMING_TILINGS | {  # With few outputs and no split-K, only fewer rows make enough programs.
    16: Tiling(tokens=16, rows=16, inputs=512, stages=4, warps=2),
    32: Tiling(tokens=32, rows=32, inputs=256, stages=5),
}
_GATED_TILINGS = {
    16: Tiling(tokens=16, rows=128, inputs=256, stages=3),
    32: Tiling(tokens=32, rows=128, inputs=128, stages=5),
    64: Tiling(tokens=64, rows=128, inputs=64, stages=6),
    128: Tiling(tokens=128, rows=256, inputs=64, stages=4, warps=8),
}
_TMA_TILINGS = (
    Tiling(tokens=128, rows=256, inputs=64, stages=4, warps=8, tma=True),
    Tiling(tokens=128, rows=128, inputs=64, stages=6, warps=8, tma=True),
    Tiling(tokens=64, rows=128, inputs=128, stages=4, tma=True),
    Tiling(tokens=64, rows=64, inputs=128, stages=6, tma=True),
)
_ROUTER_TILING = Tiling(tokens=32, rows=32, inputs=128, stages=4)


def rounds_alike_in_any_tiling(device: torch.device) -> bool:
    """True of Hopper, where it was measured. Triton's interpreter takes Hopper's paths."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) == (9, 0)


@triton.jit
def _load_inputs(pointers, exists, RAGGED: tl.constexpr):
    if RAGGED:
        return tl.load(pointers, exists, other=0.0)
    else:
        return tl.load(pointers)


@triton.jit(do_not_specialize=["tokens"])
def _stream_weights(
    out, x, weight, bias, tokens, outputs, inputs,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """For few tokens, and for any shape. The weight is the left operand, of which tensor cores want the most rows."""
    m = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = tl.arange(0, BLOCK_K)
    rows = weight + tl.minimum(n, outputs - 1).to(tl.int64) * inputs
    if CHAINED:
        lines = rows + tl.minimum(tl.arange(0, 4)[None, :] * 64, inputs - 1)
        prefetch(lines)
        if ACTIVATION is not None:
            prefetch(lines + outputs * inputs)
    await_inputs(CHAINED, BRIEF=False)

    result, second = tl.zeros((BLOCK_N, BLOCK_M), tl.float32), tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for column in range(0, inputs, BLOCK_K):
        exists = column + k < inputs
        wanted = (m < tokens) & exists[:, None] if RAGGED else m < tokens
        xs = tl.load(x + m * inputs + column + k[:, None], wanted, other=0.0)
        at = rows + column + k[None, :]
        weights = _load_inputs(at, exists[None, :], RAGGED)
        result = tl.dot(weights.to(xs.dtype), xs, result)
        if ACTIVATION is not None:
            second = tl.dot(_load_inputs(at + outputs * inputs, exists[None, :], RAGGED), xs, second)
        elif weights.dtype != xs.dtype:  # A router's float32 weight is taken as the sum of two in half precision.
            result = tl.dot((weights - weights.to(xs.dtype)).to(xs.dtype), xs, result)
    if bias is not None:
        result += tl.load(bias + n, n < outputs)
        if ACTIVATION is not None:
            second += tl.load(bias + outputs + n, n < outputs)
    if ACTIVATION is not None:
        result = activate(result, ACTIVATION) * second
    tl.store(out + m * outputs + n, result, (m < tokens) & (n < outputs))


@triton.jit
def _locate(tile, tiles_m, tiles_n, tokens, BLOCK_M: tl.constexpr):
    """A tile's first token, and its place among the tiles of the outputs.

    The TMA is slow to load past a tensor's end. So the last tile overlaps the one before it, and writes the same bits.
    """
    band = tiles_n * _TILES_TOGETHER
    first, within = tile // band * _TILES_TOGETHER, tile % band
    together = tl.minimum(tiles_m - first, _TILES_TOGETHER)
    return tl.minimum((first + within % together) * BLOCK_M, tokens - BLOCK_M), within // together


@triton.jit(do_not_specialize=["tokens"])
def _multiply_tiles(
    out, out_tiles, x_tiles, weight_tiles, bias, tokens, outputs, inputs,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """For at least BLOCK_M tokens. A program takes tile after tile, and finishes each in two halves."""
    GATED: tl.constexpr = ACTIVATION is not None
    HALF: tl.constexpr = BLOCK_N // 2
    WIDTH: tl.constexpr = HALF if GATED else BLOCK_N
    tiles_m, tiles_n = tl.cdiv(tokens, BLOCK_M), tl.cdiv(outputs, WIDTH)
    await_inputs(CHAINED, BRIEF=False)

    # The stores count tiles for themselves, which lets the next tile's loads start before them.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        m, n = _locate(tile, tiles_m, tiles_n, tokens, BLOCK_M)
        result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for block in range(tl.cdiv(inputs, BLOCK_K)):
            xs = x_tiles.load([m, block * BLOCK_K])
            if GATED:
                weights = weight_tiles.load([0, n * WIDTH, block * BLOCK_K]).reshape(BLOCK_N, BLOCK_K)
            else:
                weights = weight_tiles.load([n * WIDTH, block * BLOCK_K])
            result = tl.dot(xs, weights.T, result)

        finished += tl.num_programs(0)
        m, n = _locate(finished, tiles_m, tiles_n, tokens, BLOCK_M)
        first, second = result.reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
        if bias is not None:
            columns = n * WIDTH + tl.arange(0, HALF)[None, :]
            first += tl.load(bias + columns, columns < outputs)
            if GATED:
                second += tl.load(bias + outputs + columns, columns < outputs)
            else:
                second += tl.load(bias + HALF + columns, HALF + columns < outputs)
        if GATED:
            out_tiles.store([m, n * WIDTH], (activate(first, ACTIVATION) * second).to(out.dtype.element_ty))
        else:
            out_tiles.store([m, n * WIDTH], first.to(out.dtype.element_ty))
            out_tiles.store([m, n * WIDTH + HALF], second.to(out.dtype.element_ty))


@functools.cache
def _choose_tiling(tokens: int, outputs: int, inputs: int, gated: bool, device: torch.device) -> Tiling:
    """`tokens` is the step's next power of two, or 16. These were the fastest of a sweep on an H100."""
    if not rounds_alike_in_any_tiling(device) or outputs % _TMA_ALIGNMENT or inputs % _TMA_ALIGNMENT:
        return _FIXED_TILING
    num_sms = gpu_traits(device).num_sms
    if gated and tokens in _GATED_TILINGS and outputs // 64 > num_sms:
        return _GATED_TILINGS[tokens]
    if tokens <= 64:
        is_narrow = not gated and outputs // 64 * 2 <= num_sms
        return (_NARROW_TILINGS if is_narrow else _STREAMING_TILINGS)[tokens]
    # The largest tiles that the step fills, and of which it has enough for most SMs.
    rows = 2 * outputs if gated else outputs
    for tiling in _TMA_TILINGS:
        if tiling.tokens < tokens and tokens // tiling.tokens * (rows // tiling.rows) >= 0.7 * num_sms:
            return tiling
    return _TMA_TILINGS[-1]


def multiply(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, tiling: Tiling
) -> Tensor:
    """Fills `out`, which is [tokens, outputs]. All tensors must be contiguous."""
    (tokens, inputs), outputs = x.shape, out.shape[1]
    if not tokens:
        return out
    width = tiling.rows // 2 if activation else tiling.rows
    grid = triton.cdiv(outputs, width), triton.cdiv(tokens, tiling.tokens)
    # The compiler might fuse a multiplication and an addition under one tiling and not under another.
    options: dict[str, Any] = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": False}
    if not tiling.tma:
        launch(
            _stream_weights, grid, out, x, weight, bias, tokens, outputs, inputs,
            activation, tiling.tokens, width, tiling.inputs, inputs % tiling.inputs > 0, **options,
        )  # fmt: skip
        return out
    if activation:
        weight_tiles = TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, width, tiling.inputs])
    else:
        weight_tiles = TensorDescriptor.from_tensor(weight, [width, tiling.inputs])
    launch(
        _multiply_tiles, (min(grid[0] * grid[1], gpu_traits(x.device).num_sms),),
        out, TensorDescriptor.from_tensor(out, [tiling.tokens, tiling.rows // 2]),
        TensorDescriptor.from_tensor(x, [tiling.tokens, tiling.inputs]), weight_tiles, bias, tokens, outputs, inputs,
        activation, tiling.tokens, tiling.rows, tiling.inputs, **options,
    )  # fmt: skip
    return out


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(weight) // 2 if activation else len(weight)
    tiling = _choose_tiling(max(16, triton.next_power_of_2(tokens)), outputs, inputs, activation is not None, x.device)
    return multiply(x.new_empty(tokens, outputs), x, weight, bias, activation, tiling)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _project(x, weight, bias, None)[None]


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    # The usual kernel for large steps is faster. It has no split-K either, and SiLU has no multiply-add to fuse.
    is_plain_silu = activation == Activation.SILU and bias is None
    if is_plain_silu and fusing_pays(x, weight) and rounds_alike_in_any_tiling(x.device):
        return gated_matmul(x, weight, activation)
    return _project(x, weight, bias, str(activation))


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    return _project(hidden, head, None, None)


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    return multiply(out, x, weight, bias, None, _ROUTER_TILING)[None]
