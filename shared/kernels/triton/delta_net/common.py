# mypy: allow-untyped-defs
"""What the recurrent and the chunked kernels share: finding a head's inputs and its cell, its gates, and its norm."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.batch import DeltaArgs, LayerState
from kvrelay.shared.kernels.reference.delta_net import L2_EPS
from kvrelay.shared.kernels.state_steps import COLUMNS
from kvrelay.shared.kernels.triton.elementwise import load_total

_L2_EPS, _COLUMNS = tl.constexpr(L2_EPS), tl.constexpr(COLUMNS)


def padded(size: int) -> int:
    """The size of a block that holds so many values, and that `dot` takes."""
    return max(16, triton.next_power_of_2(size))


def head_sizes(qkvz: Tensor, args: DeltaArgs) -> dict[str, Any]:
    """The constants that say how a layer's heads lie in `qkvz`."""
    common = math.gcd(args.key_dim, args.value_dim)
    return {
        "HEADS": len(args.columns),
        "K": args.key_dim,
        "V": args.value_dim,
        "TAPS": args.conv.shape[1],
        "WIDTH": qkvz.shape[2],
        "PARTS": len(qkvz),
        "ALIGNMENT": common & -common,  # This power of two divides every column at which a q, k, v or z begins.
    }


def states_of(state: LayerState) -> tuple[Tensor, Tensor, Tensor, int, int, int]:
    """A layer's states as one argument of a kernel, which `find_cell` takes."""
    cells = state.cells
    return cells, state.table, state.cell_numbers, cells.stride(0), state.table.shape[1], cells.shape[1]


@triton.jit
def load_row(table, row):
    """The four fields of a row of one of the `StateSteps`."""
    fields = table + row * _COLUMNS
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def load_columns(columns, head, ALIGNMENT: tl.constexpr):
    """Where the head's q, k, v and z begin in `qkvz`."""
    fields = columns + head * 6
    q_at, k_at = tl.multiple_of(tl.load(fields), ALIGNMENT), tl.multiple_of(tl.load(fields + 1), ALIGNMENT)
    v_at, z_at = tl.multiple_of(tl.load(fields + 2), ALIGNMENT), tl.multiple_of(tl.load(fields + 3), ALIGNMENT)
    return q_at, k_at, v_at, z_at


@triton.jit
def find_cell(states, state, head, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr):
    """The address of the head's cell in a state. For NO_STATE it is an address that must not be used."""
    cells, table, cell_numbers, slab_stride, slabs_per_state, cells_per_slab = states
    number = tl.load(cell_numbers + head)
    slab = tl.load(table + state * slabs_per_state + number // cells_per_slab, state >= 0, other=0)
    return cells + slab.to(tl.int64) * slab_stride + number % cells_per_slab * (K * V + (TAPS - 1) * (2 * K + V))


@triton.jit
def load_input(parts, token, tokens, columns, mask, WIDTH: tl.constexpr, PARTS: tl.constexpr, DTYPE: tl.constexpr):
    """A projection's result in float32, rounded to the model's dtype however many parts its matmul made."""
    return load_total(parts, token.to(tl.int64), tokens, columns, mask, WIDTH, PARTS).to(DTYPE).to(tl.float32)


@triton.jit
def load_gates(
    ba, columns, decay_rate, dt_bias, head, token, tokens, mask,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """β and the logarithm of the decay. Both are 0 outside the mask, where a token then changes nothing."""
    b = load_input(ba, token, tokens, tl.load(columns + head * 6 + 4), mask, WIDTH, PARTS, DTYPE)
    a = load_input(ba, token, tokens, tl.load(columns + head * 6 + 5), mask, WIDTH, PARTS, DTYPE)
    a += tl.load(dt_bias + head)
    small = tl.exp(-tl.abs(a))  # log(1 + small) would round it away.
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
    return tl.where(mask, tl.sigmoid(b), 0.0), tl.where(mask, tl.load(decay_rate + head) * softplus, 0.0)


@triton.jit
def unit(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPS)


@triton.jit
def gated_norm(x, z, weight, eps, V: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / V + eps) * weight * z * tl.sigmoid(z)
