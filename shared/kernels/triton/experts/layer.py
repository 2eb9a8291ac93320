# mypy: allow-untyped-defs
"""Runs a layer's experts, under the names and signatures of `reference.experts`.

Two matmuls run over tiles of pairs that share an expert. The grids and buffers depend only on the number of tokens, and
the programs of unused tiles end at once. So the host never learns the routing, and a step can replay in a CUDA graph.
Every result has one writer, and the sum over a token's experts is left to the next kernel, so results are repeatable.

The fewer the tokens, the fewer the kernels. Many tokens are routed, and their pairs grouped into tiles. With a few,
each program finds its own tile. With one, each program routes it too.
"""

from types import ModuleType
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.dense import DenseMatrices
from kvrelay.shared.kernels.expert_formats.fp8 import Fp8Matrices
from kvrelay.shared.kernels.expert_formats.int4 import Int4Matrices
from kvrelay.shared.kernels.expert_formats.matrices import ExpertWeights, Matrices
from kvrelay.shared.kernels.expert_formats.mxfp4 import Mxfp4Matrices
from kvrelay.shared.kernels.routing import RouterArgs
from kvrelay.shared.kernels.triton.elementwise import activate
from kvrelay.shared.kernels.triton.experts import dense, fp8, int4, mxfp4
from kvrelay.shared.kernels.triton.experts.grouping import NO_PAIR, PairTiles, find_tile, group
from kvrelay.shared.kernels.triton.experts.routing import NO_EXPERT, Choice, choice_for, choose, route
from kvrelay.shared.kernels.triton.experts.tiling import FEW_TOKENS, MatmulTiling, Tilings, choose_tile_size
from kvrelay.shared.kernels.triton.experts.usage import count_step, count_tile
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch

# Each module has three tables of tilings, `operands` for the host, and `multiply` for the device. That gives rows `n`
# of an expert's matrix times rows `x_rows` of the activations, as float32 [rows, pairs]. In small tiles the weights are
# the left operand, since tensor cores want 64 rows of that but only 8 columns of the right one.
_FORMATS: dict[type[Matrices], ModuleType] = {
    DenseMatrices: dense,
    Fp8Matrices: fp8,
    Int4Matrices: int4,
    Mxfp4Matrices: mxfp4,
}
_TILES_TOGETHER = tl.constexpr(8)  # Neighbouring tiles run side by side, to share their expert's weights in L2.
_AMPERE_SHARED_BYTES = 99 << 10  # Every later card has at least this.
_BYTES_PER_PAIR = 64  # Ids, weights and tiles take this.
_TILE_TABLE_BYTES = 2 << 20  # Each expert has a spare tile. This is room for 2,000 experts.


class Plan(NamedTuple):
    """Where a step's programs find their pairs. Its size decides which of the optional fields it has."""

    tokens: int
    rows: Tensor | None
    num_tiles: int
    tile_size: int
    choice: Choice | None = None
    expert_ids: Tensor | None = None
    weights: Tensor | None = None
    tiles: PairTiles | None = None


@triton.jit
def _output_rows(block, OUTPUTS: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr):
    """A program's rows of the matrix. Those past the end repeat the last.

    Eight of the gate's alternate with eight of the up projection's, which puts both halves of a product in one thread.
    """
    index = tl.arange(0, BLOCK_N)
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    outputs = block * WIDTH + (index // 16 * 8 + index % 8 if GATED else index)
    if OUTPUTS % WIDTH != 0:
        outputs = tl.minimum(outputs, OUTPUTS - 1)
    return outputs + index // 8 % 2 * OUTPUTS if GATED else outputs


@triton.jit
def _gate(result, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr):
    ROWS: tl.constexpr = result.shape[0]
    PAIRS: tl.constexpr = result.shape[1]
    gates, values = result.reshape(ROWS // 16, 2, 8, PAIRS).permute(0, 2, 3, 1).reshape(ROWS // 2, PAIRS, 2).split()
    if LIMIT is None:
        return activate(gates, ACTIVATION) * values
    else:
        gates = tl.minimum(gates, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        return gates * tl.sigmoid(ALPHA * gates) * (tl.clamp(values, -LIMIT, LIMIT) + 1)


@triton.jit(do_not_specialize=["tokens", "num_tiles"], do_not_specialize_on_alignment=["rows"])
def _project_tiles(
    out, operands, bias, choice, expert_ids, pair_weights, tile_experts, tile_pairs, rows, usage,
    tokens, num_tiles,
    MULTIPLY: tl.constexpr, EXPERTS: tl.constexpr, NUM_OWN: tl.constexpr, SLOTS: tl.constexpr, MISS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
    TILE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
    STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program multiplies BLOCK_N rows of one tile's expert.

    With an activation this is the gated projection, from a row for each token to a row for each pair. Without one it
    is the down projection, from a row for each pair to weighted parts, [slots, tokens, OUTPUTS]. That starts only once
    the gated one has had its inputs, so it may route one token before it awaits its own.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    ROUTES: tl.constexpr = pair_weights is None
    EARLY: tl.constexpr = ROUTES and not GATED
    ROWS: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    BLOCKS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    program, in_tile = tl.program_id(0), tl.arange(0, TILE_SIZE)
    tile, block = program // BLOCKS, program % BLOCKS
    if TILE_SIZE >= 128:
        tile, block = tl.swizzle2d(tile, block, num_tiles, BLOCKS, _TILES_TOGETHER)
    is_real = True
    if ROUTES and rows is not None:
        is_real = tl.load(rows) >= 0
    if not EARLY:
        await_inputs(CHAINED, BRIEF=False)

    if ROUTES:
        slots = tl.arange(0, BLOCK_SLOTS)
        ids, weights = choose(choice, 0, 1, slots, tile if GATED else SLOTS, EARLY)
        expert = tl.where(is_real, tl.sum(tl.where(slots == tile, ids, 0)), NO_EXPERT)
        weight = tl.sum(tl.where(slots == tile, weights, 0.0))
        pairs = tl.where(in_tile == 0, tile, NO_PAIR)
    elif tile_experts is None:
        expert, pairs = find_tile(expert_ids, tile, tokens, EXPERTS, SLOTS, TILE_SIZE, BLOCK_SLOTS)
    else:
        expert = tl.load(tile_experts + tile)
        pairs = tl.load(tile_pairs + tile * TILE_SIZE + in_tile)

    if usage is not None:
        if program == 0:
            count_step(usage, rows, tokens, NUM_OWN, MISS)
        if (block == 0) & (expert != NO_EXPERT) & (expert < NUM_OWN):
            count_tile(usage, expert, pairs, tile, tile_experts)
    if EARLY:
        await_inputs(CHAINED, BRIEF=False)

    if expert != NO_EXPERT:
        n, x_rows = _output_rows(block, OUTPUTS, GATED, BLOCK_N), pairs // SLOTS if GATED else pairs
        result = MULTIPLY(
            operands, x_rows.to(tl.int64), tokens if GATED else tokens * SLOTS, pairs != NO_PAIR,
            expert.to(tl.int64), n, ROWS, INPUTS, BLOCK_K, STAGES,
        )  # fmt: skip
        if bias is not None:
            result += tl.load(bias + expert * ROWS + n).to(tl.float32)[:, None]
        if tile_pairs is not None:  # Loading them again spares the loop their registers.
            pairs = tl.load(tile_pairs + tile * TILE_SIZE + in_tile)
        has_pair = pairs != NO_PAIR
        if GATED:
            result, out_rows = _gate(result, ACTIVATION, LIMIT, ALPHA), pairs
        else:
            result *= weight if ROUTES else tl.load(pair_weights + pairs, has_pair, other=0.0)[None, :]
            out_rows = pairs % SLOTS * tokens + pairs // SLOTS
        outputs = block * WIDTH + tl.arange(0, WIDTH)[:, None]
        tl.store(
            out + out_rows.to(tl.int64)[None, :] * OUTPUTS + outputs, result, has_pair[None, :] & (outputs < OUTPUTS)
        )


def _tilings(matrices: Matrices, x: Tensor) -> Tilings:
    """Exact float32 matmuls cannot use the tensor cores, nor does Triton use those of cards before Ampere."""
    module, gpu = _FORMATS[type(matrices)], gpu_traits(x.device)
    if x.dtype == torch.float32 or gpu.shared_bytes < _AMPERE_SHARED_BYTES:
        return module.SCALAR_TILINGS
    return module.HOPPER_TILINGS if gpu.hopper else module.PORTABLE_TILINGS


def make_plan(logit_parts: Tensor, rows: Tensor | None, router: RouterArgs, tile_size: int) -> Plan:
    tokens, experts = logit_parts.shape[1], router.num_own + router.num_shared
    if tile_size == 1:
        return Plan(tokens, rows, router.num_slots, FEW_TOKENS, choice=choice_for(logit_parts, router))
    expert_ids, weights = route(logit_parts, rows, router)
    if tokens <= FEW_TOKENS:
        num_tiles = min(expert_ids.numel(), experts)
        return Plan(tokens, rows, num_tiles, FEW_TOKENS, expert_ids=expert_ids, weights=weights)
    tiles = group(expert_ids, experts, tile_size)
    return Plan(tokens, rows, len(tiles.experts), tile_size, weights=weights, tiles=tiles)


def project(
    out: Tensor, x: Tensor, plan: Plan, router: RouterArgs, experts: ExpertWeights, tiling: MatmulTiling, *, gated: bool
) -> Tensor:
    matrices = experts.gate_up if gated else experts.down
    module, (num_experts, num_rows, inputs) = _FORMATS[type(matrices)], matrices.shape
    tile_experts, tile_pairs = plan.tiles or (None, None)
    limit, alpha = experts.clamp if gated and experts.clamp else (None, None)
    usage = None if gated else router.usage
    rows = None if usage is None and plan.choice is None else plan.rows  # With and without are two compiled kernels.
    launch(
        _project_tiles, (plan.num_tiles * triton.cdiv(num_rows, tiling.rows),),
        out, module.operands(x, matrices), matrices.bias,
        plan.choice, plan.expert_ids, plan.weights, tile_experts, tile_pairs, rows, usage,
        plan.tokens, plan.num_tiles,
        module.multiply, num_experts, router.num_own, router.num_slots, 1 - router.top_k / router.num_experts,
        out.shape[-1], inputs, str(experts.activation) if gated else None, limit, alpha,
        plan.tile_size, tiling.rows, tiling.inputs, triton.next_power_of_2(router.num_slots), tiling.stages,
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip
    return out


def run_experts(
    x: Tensor, logit_parts: Tensor, rows: Tensor | None, router: RouterArgs, experts: ExpertWeights
) -> Tensor:
    """Returns one part for each of a token's slots, in the dtype of x. All arguments must be contiguous."""
    tokens, (_, hidden, inner) = len(x), experts.down.shape
    # Nothing is written for the pairs of another rank's experts.
    parts = (x.new_empty if router.part is None else x.new_zeros)(router.num_slots, tokens, hidden)
    if not tokens:
        return parts
    gate_up, down = _tilings(experts.gate_up, x), _tilings(experts.down, x)
    tile_size = choose_tile_size(gate_up, down, triton.next_power_of_2(tokens), router)
    plan = make_plan(logit_parts, rows, router, tile_size)
    gated = x.new_empty(tokens * router.num_slots, inner)
    project(gated, x, plan, router, experts, gate_up.by_size[tile_size].gate_up, gated=True)
    return project(parts, gated, plan, router, experts, down.by_size[tile_size].down, gated=False)


def experts_scratch_bytes(tokens: int, itemsize: int, router: RouterArgs, experts: ExpertWeights) -> int:
    _, hidden, inner = experts.down.shape
    pairs = tokens * router.num_slots
    logits = 4 * (tokens + 8192) * (router.num_experts + 16)  # Those of a small step are in many parts.
    rounded = 2 * max(tokens * hidden, pairs * max(inner, 128)) if isinstance(experts.down, Fp8Matrices) else 0
    return logits + rounded + pairs * ((inner + hidden) * itemsize + _BYTES_PER_PAIR) + _TILE_TABLE_BYTES
