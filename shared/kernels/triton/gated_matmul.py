# mypy: allow-untyped-defs
"""A gated MLP's first matmul for many tokens, with the activation in its epilogue.

cuBLAS would write both halves of the result for another kernel to read again, which takes a tenth as long as the
matmul itself. It needs the tensor memory accelerator (TMA). `--deterministic` uses it too, so it must not split K.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.triton.elementwise import activate
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch

# The fastest of a sweep on an H100, at its power limit.
_TILE_TOKENS, _TILE_OUTPUTS, _TILE_INPUTS, _STAGES, _WARPS = 128, 128, 64, 3, 8
_BAND = 16  # So many tiles of tokens run side by side, to share the weights in the L2 cache.
# With fewer tokens or tiles, the SMs that idle in the last round cost more than the fusion saves.
_LEAST_TOKENS, _LEAST_TILES_PER_SM = 1024, 6
_TMA_ALIGNMENT = 8  # Rows must be multiples of 16 bytes.


@triton.jit(do_not_specialize=["tokens"])
def _project_gated(
    out, out_tiles, x_tiles, weight_tiles, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program stays on its SM and takes tile after tile. One product gives a tile's gates and values side by side."""
    tiles_m, tiles_n = tl.cdiv(tokens, BLOCK_M), tl.cdiv(OUTPUTS, BLOCK_N)
    await_inputs(CHAINED, BRIEF=False)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        band_start = tile // (BAND * tiles_n) * BAND
        height, in_band = tl.minimum(tiles_m - band_start, BAND), tile % (BAND * tiles_n)
        m, n = (band_start + in_band % height) * BLOCK_M, in_band // height * BLOCK_N
        both = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for k in range(0, INPUTS, BLOCK_K):
            both = tl.dot(x_tiles.load([m, k]), weight_tiles.load([0, n, k]).reshape(2 * BLOCK_N, BLOCK_K).T, both)
        gates, values = both.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        out_tiles.store([m, n], (activate(gates, ACTIVATION) * values).to(out.dtype.element_ty))


def fusing_pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `gated_matmul` applies, and beats cuBLAS. The tokens count only through their next power of two."""
    gpu, tokens, outputs = gpu_traits(x.device), triton.next_power_of_2(len(x)), len(weight) // 2
    if not gpu.hopper or x.dtype == torch.float32 or outputs % _TMA_ALIGNMENT or x.shape[1] % _TMA_ALIGNMENT:
        return False
    return tokens >= _LEAST_TOKENS and _num_tiles(tokens, outputs) >= _LEAST_TILES_PER_SM * gpu.num_sms


def gated_matmul(x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    """`gated_linear` without a bias."""
    (tokens, inputs), outputs = x.shape, len(weight) // 2
    out = x.new_empty(tokens, outputs)
    launch(
        _project_gated, (min(_num_tiles(tokens, outputs), gpu_traits(x.device).num_sms),),
        out, TensorDescriptor.from_tensor(out, [_TILE_TOKENS, _TILE_OUTPUTS]),
        TensorDescriptor.from_tensor(x.contiguous(), [_TILE_TOKENS, _TILE_INPUTS]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _TILE_OUTPUTS, _TILE_INPUTS]),
        tokens, outputs, inputs, str(activation), _TILE_TOKENS, _TILE_OUTPUTS, _TILE_INPUTS, _BAND,
        num_warps=_WARPS, num_stages=_STAGES,
    )  # fmt: skip
    return out


def _num_tiles(tokens: int, outputs: int) -> int:
    return triton.cdiv(tokens, _TILE_TOKENS) * triton.cdiv(outputs, _TILE_OUTPUTS)
