# mypy: allow-untyped-defs
"""Dense matmuls. With few tokens the work is to stream the weights, which a chained kernel can begin early."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.reference import decoder as reference
from kvrelay.shared.kernels.triton.elementwise import activate, gate
from kvrelay.shared.kernels.triton.gated_matmul import fusing_pays, gated_matmul
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch, prefetch

# cuBLAS is fastest on these sizes with split-K in two parts, by a sweep on an H200. Without it, its large tiles leave
# half of the SMs idle, and its small ones load each operand too often.
_SPLIT_K_TOKENS = range(129, 257)
_SPLIT_K_OUTPUTS = range(4096, 8193)
_LEAST_SPLIT_K_INPUTS = 4096


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int
    parts: int = 1  # Split-K: the inputs are divided among so many programs, where the outputs alone make too few.
    warps: int = 4


@triton.jit
def _load_weights(pointers, columns, share, RAGGED: tl.constexpr):
    if RAGGED:
        return tl.load(pointers, columns[None, :] < share, other=0.0, eviction_policy="evict_first")
    else:
        return tl.load(pointers, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["tokens"])
def _project(
    out, x, weight, bias, tokens, outputs, inputs, share,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program multiplies BLOCK_N rows of the weight by all tokens, over one part's `share` of the inputs."""
    part = tl.program_id(0)
    m, n = tl.arange(0, BLOCK_M)[None, :], tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = tl.arange(0, BLOCK_K)
    rows = weight + n * inputs + part * share
    if CHAINED:
        lines = rows + tl.arange(0, 4)[None, :] * 64
        prefetch(lines)
        if ACTIVATION is not None:
            prefetch(lines + outputs * inputs)
    await_inputs(CHAINED, BRIEF=False)

    # The weight is the left operand: the tensor cores want 64 rows of that, but only 8 columns of the right one.
    result, values = tl.zeros((BLOCK_N, BLOCK_M), tl.float32), tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for column in range(0, share, BLOCK_K):
        own = column + k
        wanted = (m < tokens) & (own[:, None] < share) if RAGGED else m < tokens
        xs = tl.load(x + m * inputs + part * share + column + k[:, None], wanted, other=0.0)
        at = rows + column + k[None, :]
        result = tl.dot(_load_weights(at, own, share, RAGGED), xs, result)
        if ACTIVATION is not None:
            values = tl.dot(_load_weights(at + outputs * inputs, own, share, RAGGED), xs, values)
    if bias is not None:
        result += tl.load(bias + n, part == 0, other=0.0)
        if ACTIVATION is not None:
            values += tl.load(bias + outputs + n)
    if ACTIVATION is not None:
        result = activate(result, ACTIVATION) * values
    tl.store(out + (part * tokens + m) * outputs + n, result, m < tokens)


@functools.cache
def _tiling(tokens: int, outputs: int, inputs: int, gated: bool, num_sms: int) -> Tiling | None:
    """The fastest of a sweep on an H100. Long runs of a row stream best, as far as shared memory allows."""
    if tokens > 128 or outputs % (128 if gated else 64) or inputs % 64 or inputs < 256:
        return None
    if tokens > 32 and (outputs % 128 or inputs % 256):  # Odd sizes pay only while the weights are all that matters.
        return None
    run, stages = {16: (256, 3), 128: (128, 4)}.get(tokens, (128, 5))
    if gated:
        is_wide = outputs // 64 > num_sms
        if tokens == 128:
            return Tiling(tokens, outputs=128, inputs=64, warps=8, stages=4) if is_wide else None
        if tokens == 64:
            return Tiling(tokens, outputs=64, inputs=64, stages=6)
        return Tiling(tokens, outputs=64 if is_wide else 32, inputs=run, stages=stages)
    parts = 1
    while outputs // 64 * parts * 2 <= num_sms and inputs % (parts * 512) == 0 and parts < 4:
        parts *= 2
    return Tiling(tokens, outputs=64, inputs=run, stages=stages, parts=parts)


def _choose(x: Tensor, outputs: int, gated: bool) -> Tiling | None:
    """Returns None where cuBLAS is the better choice. The tokens count only through their next power of two."""
    gpu = gpu_traits(x.device)
    if not gpu.hopper or x.dtype == torch.float32:
        return None
    return _tiling(max(16, triton.next_power_of_2(len(x))), outputs, x.shape[1], gated, gpu.num_sms)


def _run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, tiling: Tiling) -> Tensor:
    (tokens, inputs), outputs = x.shape, out.shape[-1]
    launch(
        _project, (tiling.parts, outputs // tiling.outputs),
        out, x, weight, bias, tokens, outputs, inputs, inputs // tiling.parts,
        activation, tiling.tokens, tiling.outputs, tiling.inputs, inputs % tiling.inputs > 0,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


def _split_k_pays(x: Tensor, weight: Tensor) -> bool:
    """The parts keep the dtype of `x`. In float16, one could overflow where their sum does not."""
    (tokens, inputs), outputs = x.shape, len(weight)
    if tokens not in _SPLIT_K_TOKENS or not gpu_traits(x.device).hopper or x.dtype != torch.bfloat16:
        return False
    return outputs in _SPLIT_K_OUTPUTS and inputs >= _LEAST_SPLIT_K_INPUTS and inputs % 128 == 0


def _split_k_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A batched matmul over the two halves of the inputs, which copies neither operand."""
    return torch.bmm(x.unflatten(1, (2, -1)).transpose(0, 1), weight.unflatten(1, (2, -1)).permute(1, 2, 0))


def pack(weight: Tensor) -> Tensor:
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and _split_k_pays(x, weight):
        return _split_k_linear(x, weight)
    tiling = _choose(x, len(weight), gated=False)
    if tiling is None:
        return reference.linear(x, weight, bias)
    return _run(x.new_empty(tiling.parts, len(x), len(weight), dtype=torch.float32), x, weight, bias, None, tiling)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    if bias is None and fusing_pays(x, weight):
        return gated_matmul(x, weight, activation)
    tiling = _choose(x, len(weight) // 2, gated=True)
    if tiling is None:
        return gate(linear(x, weight, bias), activation, x.dtype)
    return _run(x.new_empty(len(x), len(weight) // 2), x, weight, bias, str(activation), tiling)
