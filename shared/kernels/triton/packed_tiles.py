# mypy: allow-untyped-defs
"""What the matmuls of quantized matrices share: which rows a program takes, and how it writes its result.

As in `matmul`, the weight is the left operand. A gated tile has 8 rows of the gate, then the 8 that those multiply,
and so on. The tensor cores give rows that are 8 apart to one thread, which can then apply the gate by itself.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.packed import INPUT_BLOCK
from kvrelay.shared.kernels.reference.decoder import linear
from kvrelay.shared.kernels.triton.elementwise import activate, gate
from kvrelay.shared.kernels.triton.launch import GpuTraits

_SPARE_BYTES = 4 << 10  # Shared memory that is left for all but the pipeline's stages.
_MOST_PARTS = 4  # Their reader has to add them up.


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    parts: int = 1  # Split-K: the inputs are divided among so many programs.
    prefetched: int = 0  # So many of its inputs' weights a program brings into the L2 cache while it waits.


@triton.jit
def tile_rows(tile, outputs, GATED: tl.constexpr, BLOCK_N: tl.constexpr, STEP: tl.constexpr = 1):
    """Every STEP-th of the tile's rows. A gated weight has twice `outputs`. The last tile wraps around."""
    index = tl.arange(0, BLOCK_N // STEP) * STEP
    if GATED:
        return (tile * (BLOCK_N // 2) + index // 16 * 8 + index % 8) % outputs + index // 8 % 2 * outputs
    else:
        return (tile * BLOCK_N + index) % outputs


@triton.jit
def store_tile(out, result, bias, rows, tile, m, part, tokens, outputs, ACTIVATION: tl.constexpr):
    """Adds the bias to a [rows, tokens] result, applies the gate if there is one, and writes it to its part."""
    BLOCK_N: tl.constexpr = result.shape[0]
    BLOCK_M: tl.constexpr = result.shape[1]
    if bias is not None:
        result += tl.load(bias + rows, part == 0, other=0.0).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        gates, values = result.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(0, 2, 3, 1).split()
        final = (activate(gates, ACTIVATION) * values).reshape(BLOCK_N // 2, BLOCK_M)
    else:
        final = result
    n = tile * final.shape[0] + tl.arange(0, final.shape[0])[:, None]
    tl.store(
        out + (part * tokens + m[None, :]).to(tl.int64) * outputs + n, final, (m[None, :] < tokens) & (n < outputs)
    )


def can_unpack(gpu: GpuTraits) -> bool:
    """Triton does not use the tensor cores of cards before Ampere, which are those with so little shared memory."""
    return gpu.shared_bytes > 64 << 10


def multiply_floats(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> Tensor:
    """For a weight that has just been dequantized. The kernels of `matmul` would prefetch it too early."""
    parts = linear(x, weight, bias)
    return parts if activation is None else gate(parts, activation, x.dtype)


def fit_tiling(best: Tiling, rows: int, inputs: int, tokens: int, input_bytes: float, gpu: GpuTraits) -> Tiling:
    """Fits a tiling to a matrix and a card. `input_bytes` is what a stage holds for each input.

    `best.parts` is how many programs an SM should have. The inputs are split as far as that allows.
    """
    step = best.inputs
    while inputs % step or (step > INPUT_BLOCK and 2 * step * input_bytes > gpu.shared_bytes - _SPARE_BYTES):
        step //= 2
    programs, parts = triton.cdiv(rows, best.outputs) * triton.cdiv(tokens, best.tokens), 1
    while programs * parts * 2 <= best.parts * gpu.num_sms and inputs % (parts * 2 * step) == 0 and parts < _MOST_PARTS:
        parts *= 2
    stages = min(best.stages, int((gpu.shared_bytes - _SPARE_BYTES) // (step * input_bytes)))
    return best._replace(inputs=step, stages=stages, parts=parts)


def empty_result(x: Tensor, rows: int, gated: bool, parts: int) -> Tensor:
    if gated:
        return x.new_empty(len(x), rows // 2)
    return x.new_empty(parts, len(x), rows, dtype=torch.float32 if parts > 1 else x.dtype)


def tile_grid(tiling: Tiling, rows: int, tokens: int) -> tuple[int, int, int]:
    """Programs that read the same weights are neighbours."""
    return triton.cdiv(tokens, tiling.tokens), tiling.parts, triton.cdiv(rows, tiling.outputs)
