# mypy: allow-untyped-defs
"""One token of the delta net: the convolution, the recurrence and the norm. Its cost is moving the state."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.batch import DeltaArgs, LayerState
from kvrelay.shared.kernels.triton.delta_net.common import (
    find_cell,
    gated_norm,
    head_sizes,
    load_columns,
    load_gates,
    load_input,
    load_row,
    padded,
    states_of,
    unit,
)
from kvrelay.shared.kernels.triton.launch import await_inputs, launch, prefetch

_VALUES_PER_WARP = 4096  # A warp holds so much of the matrix in its registers.
_TOKENS_AHEAD = 4  # A program prefetches its head's state of so much later a token. Further ahead, L2 drops it again.


@triton.jit
def _load_taps(
    conv, history, has_history, SIZE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The weights and the earlier inputs of a q, k or v, as [taps, channels]. The last tap has no input yet."""
    taps, channels = tl.arange(0, BLOCK_TAPS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = taps * CHANNELS + channels, channels < SIZE
    weights = tl.load(conv + at, inside & (taps < TAPS), other=0.0)
    return weights, tl.load(history + at, inside & (taps < TAPS - 1) & has_history, other=0.0)


@triton.jit
def _convolve(weights, earlier, latest, TAPS: tl.constexpr):
    """Returns the activated result, and the inputs of all taps."""
    inputs = tl.where(tl.arange(0, weights.shape[0])[:, None] == TAPS - 1, latest[None, :], earlier)
    result = tl.sum(inputs * weights, 0)
    return result * tl.sigmoid(result), inputs


@triton.jit
def _store_taps(history, inputs, SIZE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """Keeps all inputs but the oldest."""
    taps, channels = tl.arange(0, inputs.shape[0])[:, None], tl.arange(0, inputs.shape[1])[None, :]
    tl.store(history + (taps - 1) * CHANNELS + channels, inputs, (channels < SIZE) & (taps > 0) & (taps < TAPS))


@triton.jit(do_not_specialize=["tokens"])
def _delta_step(
    out, qkvz, ba, singles, states, columns, conv, decay_rate, dt_bias, norm, eps, tokens,
    BA_WIDTH: tl.constexpr, BA_PARTS: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ALIGNMENT: tl.constexpr, AHEAD: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one token."""
    CHANNELS: tl.constexpr = 2 * K + V
    DTYPE: tl.constexpr = out.dtype.element_ty
    head = tl.program_id(0) % HEADS
    token, source, target, _ = load_row(singles, tl.program_id(0) // HEADS)
    if token < 0:
        await_inputs(CHAINED)
        return

    # No kernel of this step has written to the source, so it is read while the projections still run.
    keys, values = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    in_matrix, inside = keys[:, None] * V + values[None, :], (keys[:, None] < K) & (values[None, :] < V)
    old, new = find_cell(states, source, head, K, V, TAPS), find_cell(states, target, head, K, V, TAPS)
    has_old = source >= 0
    matrix = tl.load(old + in_matrix, inside & has_old, other=0.0, eviction_policy="evict_first")
    conv, history = conv + head * TAPS * CHANNELS, old + K * V
    q_weights, q_inputs = _load_taps(conv, history, has_old, K, CHANNELS, TAPS, BLOCK_TAPS, BLOCK_K)
    k_weights, k_inputs = _load_taps(conv + K, history + K, has_old, K, CHANNELS, TAPS, BLOCK_TAPS, BLOCK_K)
    v_weights, v_inputs = _load_taps(conv + 2 * K, history + 2 * K, has_old, V, CHANNELS, TAPS, BLOCK_TAPS, BLOCK_V)
    q_at, k_at, v_at, z_at = load_columns(columns, head, ALIGNMENT)
    gain = tl.load(norm + values, values < V, other=0.0)
    later = tl.program_id(0) + AHEAD * HEADS
    if CHAINED and later < tl.num_programs(0):
        # An SM has registers for only two matrices, too few to keep the memory busy. So the next is fetched into L2.
        _, later_source, _, _ = load_row(singles, later // HEADS)
        later_cell = find_cell(states, later_source, head, K, V, TAPS)
        prefetch(later_cell + tl.minimum(tl.arange(0, BLOCK_K * BLOCK_V // 32) * 32, K * V))
        prefetch(later_cell + K * V + tl.minimum(tl.arange(0, 128) * 32, (TAPS - 1) * CHANNELS - 1))
    await_inputs(CHAINED)

    q = load_input(qkvz, token, tokens, q_at + keys, keys < K, WIDTH, PARTS, DTYPE)
    k = load_input(qkvz, token, tokens, k_at + keys, keys < K, WIDTH, PARTS, DTYPE)
    v = load_input(qkvz, token, tokens, v_at + values, values < V, WIDTH, PARTS, DTYPE)
    z = load_input(qkvz, token, tokens, z_at + values, values < V, WIDTH, PARTS, DTYPE)
    beta, log_decay = load_gates(
        ba, columns, decay_rate, dt_bias, head, token, tokens, token >= 0, BA_WIDTH, BA_PARTS, DTYPE
    )
    q, q_inputs = _convolve(q_weights, q_inputs, q, TAPS)
    k, k_inputs = _convolve(k_weights, k_inputs, k, TAPS)
    v, v_inputs = _convolve(v_weights, v_inputs, v, TAPS)
    q, k = unit(q)[:, None] * K**-0.5, unit(k)[:, None]

    matrix *= tl.exp(log_decay)
    matrix += k * (beta * (v - tl.sum(matrix * k, 0)))[None, :]
    tl.debug_barrier()  # The target may be the source, so all threads must have read before any writes.
    if target >= 0:
        tl.store(new + in_matrix, matrix, inside, eviction_policy="evict_first")
        _store_taps(new + K * V, q_inputs, K, CHANNELS, TAPS)
        _store_taps(new + K * V + K, k_inputs, K, CHANNELS, TAPS)
        _store_taps(new + K * V + 2 * K, v_inputs, V, CHANNELS, TAPS)
    result = gated_norm(tl.sum(matrix * q, 0), z, gain, eps, V)
    tl.store(out + (token.to(tl.int64) * HEADS + head) * V + values, result, values < V)


def run_singles(out: Tensor, qkvz: Tensor, ba: Tensor, singles: Tensor, args: DeltaArgs, state: LayerState) -> None:
    block_k, block_v = padded(args.key_dim), padded(args.value_dim)
    warps = min(16, max(1, block_k * block_v // _VALUES_PER_WARP))
    # With a row for each warp, the taps get the matrix's layout. Otherwise Triton converts the matrix to theirs.
    block_taps = max(warps, triton.next_power_of_2(args.conv.shape[1]))
    launch(
        _delta_step, (len(singles) * len(args.columns),),
        out, qkvz, ba, singles, states_of(state), args.columns, args.conv, args.decay_rate, args.dt_bias, args.norm,
        args.norm_eps, len(out), ba.shape[2], len(ba), block_taps, block_k, block_v,
        num_warps=warps, AHEAD=_TOKENS_AHEAD, **head_sizes(qkvz, args),
    )  # fmt: skip
