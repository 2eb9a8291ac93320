# mypy: allow-untyped-defs
"""The delta net over spans of several tokens, a chunk at a time.

Within a chunk, token i adds k[i] ⊗ u[i] to the matrix S, where u = U − W·S, and its output is Q·S + A·u. U, W, Q and A
do not depend on S. So `_prepare` works them out for all chunks at once, `_scan` walks each span with four matmuls a
chunk, and `_finish` norms the outputs. Between the kernels, a token has a *record* for each head: its rows of W, Q, the
decayed keys, U and A.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.batch import DeltaArgs, LayerState
from kvrelay.shared.kernels.state_steps import CHUNK_TOKENS, StateSteps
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
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch

_CHUNK, _LOG2_CHUNK = tl.constexpr(CHUNK_TOKENS), tl.constexpr(CHUNK_TOKENS.bit_length() - 1)
_SCAN_VALUES = 64  # A program of `_scan` takes so many of the matrix's columns.
_PREPARE_WARPS, _SCAN_STAGES = 8, 3


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _convolve(
    inputs, conv, history, has_history, first, count, span_first, tokens,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr,
    PARTS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """A chunk's q, k or v, activated: [tokens, channels]. It is zero beyond `count`."""
    rows, channels = tl.arange(0, _CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (channels < SIZE)
    result = tl.zeros((_CHUNK, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        token = first + rows + tap - (TAPS - 1)
        x = load_input(inputs, token, tokens, channels, inside & (token >= span_first), WIDTH, PARTS, DTYPE)
        result += x * tl.load(conv + tap * CHANNELS + channels, channels < SIZE, other=0.0)
    if has_history and first - span_first < TAPS - 1:
        for early_tap in range(TAPS - 1):
            in_history = first - span_first + rows + early_tap
            kept = tl.load(history + in_history * CHANNELS + channels, inside & (in_history < TAPS - 1), other=0.0)
            result += kept * tl.load(conv + early_tap * CHANNELS + channels, channels < SIZE, other=0.0)
    return result * tl.sigmoid(result)


@triton.jit
def _invert(lower, DTYPE: tl.constexpr):
    """The inverse of I + `lower`, which is strictly lower triangular.

    It starts from the inverses of the diagonal's 2 × 2 blocks, and each round joins neighbouring blocks. Summing the
    powers of `lower` would take no fewer matmuls, and would cancel catastrophically where keys are alike.
    """
    # The entries are about 1 at most, so they fit float16, which is more precise than bfloat16.
    OPERAND: tl.constexpr = tl.float32 if tl.float32 == DTYPE else tl.float16
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for level in range(1, _LOG2_CHUNK):
        between_blocks = tl.where((rows ^ columns) >> level == 1, -lower, 0.0).to(OPERAND)
        blocks = inverse.to(OPERAND)
        inverse = _dot(_dot(blocks, between_blocks).to(OPERAND), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    records, decays, qkvz, ba, spans, chunks, states, columns, conv, decay_rate, dt_bias, tokens,
    BA_WIDTH: tl.constexpr, BA_PARTS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr,
    PARTS: tl.constexpr, ALIGNMENT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program writes the records of one head of one chunk, and how much of S is left after the chunk."""
    CHANNELS: tl.constexpr = 2 * K + V
    DTYPE: tl.constexpr = records.dtype.element_ty
    head = tl.program_id(0) % HEADS
    first, count, _, span = load_row(chunks, tl.program_id(0) // HEADS)
    await_inputs(CHAINED, BRIEF=False)
    if first < 0:
        return
    _, _, source, span_first = load_row(spans, span)
    q_at, k_at, v_at, _ = load_columns(columns, head, ALIGNMENT)
    conv, history = conv + head * TAPS * CHANNELS, find_cell(states, source, head, K, V, TAPS) + K * V
    index = tl.arange(0, _CHUNK)
    rows, keys, values = index[:, None], tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    records += ((first + rows).to(tl.int64) * HEADS + head) * (3 * K + V + _CHUNK)
    is_key, is_value = (rows < count) & (keys < K), (rows < count) & (values < V)

    beta, log_decay = load_gates(
        ba, columns, decay_rate, dt_bias, head, first + index, tokens, index < count, BA_WIDTH, BA_PARTS, DTYPE
    )
    since_start, whole = tl.cumsum(log_decay), tl.sum(log_decay)
    tl.store(decays + tl.program_id(0), tl.exp(whole))

    k = _convolve(
        qkvz + k_at, conv + K, history + K, source >= 0, first, count, span_first, tokens,
        K, BLOCK_K, CHANNELS, TAPS, WIDTH, PARTS, DTYPE,
    )  # fmt: skip
    k = unit(k)
    tl.store(records + 2 * K + keys, k * tl.exp(whole - since_start)[:, None], is_key)
    k = k.to(DTYPE)
    q = _convolve(
        qkvz + q_at, conv, history, source >= 0, first, count, span_first, tokens,
        K, BLOCK_K, CHANNELS, TAPS, WIDTH, PARTS, DTYPE,
    )  # fmt: skip
    q = unit(q) * K**-0.5
    tl.store(records + K + keys, q * tl.exp(since_start)[:, None], is_key)

    # How much is left at each token of what an earlier one added.
    between = tl.exp(tl.where(rows >= index[None, :], since_start[:, None] - since_start[None, :], -float("inf")))
    tl.store(records + 3 * K + V + index[None, :], _dot(q.to(DTYPE), k.trans()) * between, rows < count)
    lower = tl.where(rows > index[None, :], _dot(k, k.trans()) * between * beta[:, None], 0.0)
    solver = _invert(lower, DTYPE) * beta[None, :]
    tl.store(records + keys, _dot((solver * tl.exp(since_start)[None, :]).to(DTYPE), k), is_key)
    solver = solver.to(DTYPE)
    v = _convolve(
        qkvz + v_at, conv + 2 * K, history + 2 * K, source >= 0, first, count, span_first, tokens,
        V, BLOCK_V, CHANNELS, TAPS, WIDTH, PARTS, DTYPE,
    )  # fmt: skip
    tl.store(records + 3 * K + values, _dot(solver, v.to(DTYPE)), is_value)


@triton.jit
def _scan(
    out, records, decays, spans, chunks, states,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program walks one span, with BLOCK_V columns of one head's matrix.

    All is transposed, so that the matrix and u are left operands, which the tensor cores take from registers.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    head = tl.program_id(1)
    first_chunk, num_chunks, source, _ = load_row(spans, tl.program_id(2))
    await_inputs(CHAINED, BRIEF=False)
    if first_chunk < 0:
        return
    index, keys = tl.arange(0, _CHUNK), tl.arange(0, BLOCK_K)[None, :]
    values = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    in_matrix, inside = keys * V + values, (keys < K) & (values < V)
    matrix = tl.load(find_cell(states, source, head, K, V, TAPS) + in_matrix, inside & (source >= 0), other=0.0)
    tl.assume(num_chunks > 0)  # Otherwise ptxas has each matmul wait for the one before it.
    for chunk in tl.range(first_chunk, first_chunk + num_chunks, num_stages=STAGES):
        first, count, target, _ = load_row(chunks, chunk)
        token_heads, is_token = (first + index).to(tl.int64) * HEADS + head, index < count
        record = records + token_heads * (3 * K + V + _CHUNK)
        is_key, is_value = is_token[:, None] & (keys < K), is_token[None, :] & (values < V)
        w = tl.load(record[:, None] + keys, is_key, other=0.0)
        q = tl.load(record[:, None] + K + keys, is_key, other=0.0)
        k = tl.load(record[:, None] + 2 * K + keys, is_key, other=0.0)
        u = tl.load(record[None, :] + 3 * K + values, is_value, other=0.0)
        attention = tl.load(record[:, None] + 3 * K + V + index[None, :], is_token[:, None], other=0.0)

        before = matrix.to(DTYPE)
        u = (u - _dot(before, w.trans())).to(DTYPE)
        result = _dot(u, attention.trans(), _dot(before, q.trans()))
        matrix = _dot(u, k, matrix * tl.load(decays + chunk * HEADS + head))
        tl.store(out + token_heads[None, :] * V + values, result, is_value)
        if target >= 0:
            tl.store(find_cell(states, target, head, K, V, TAPS) + in_matrix, matrix, inside)


@triton.jit
def _keep_inputs(
    qkvz, span_row, chunks, states, columns, head, tokens,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
    ALIGNMENT: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Writes the convolution's last inputs to each of a span's targets."""
    CHANNELS: tl.constexpr = 2 * K + V
    first_chunk, num_chunks, source, span_first = span_row
    q_at, k_at, v_at, _ = load_columns(columns, head, ALIGNMENT)
    taps, channels = tl.arange(0, BLOCK_TAPS)[:, None], tl.arange(0, BLOCK_CHANNELS)[None, :]
    in_qkvz = channels + tl.where(channels < K, q_at, tl.where(channels < 2 * K, k_at - K, v_at - 2 * K))
    in_cell, inside = K * V + taps * CHANNELS + channels, (taps < TAPS - 1) & (channels < CHANNELS)
    history = tl.load(find_cell(states, source, head, K, V, TAPS) + in_cell, inside & (source >= 0), other=0.0)
    tl.debug_barrier()  # A target may be the source, so all threads must have read before any writes.
    for chunk in range(first_chunk, first_chunk + num_chunks):
        first, count, target, _ = load_row(chunks, chunk)
        if target >= 0:
            token = first + count - (TAPS - 1) + taps
            inputs = load_input(qkvz, token, tokens, in_qkvz, inside & (token >= span_first), WIDTH, PARTS, DTYPE)
            for tap in tl.static_range(1, TAPS - 1):  # So early in a span, some are still the source's.
                earlier = tl.sum(tl.where(taps == tap, history, 0.0), 0, keep_dims=True)
                inputs = tl.where(token == span_first - (TAPS - 1) + tap, earlier, inputs)
            tl.store(find_cell(states, target, head, K, V, TAPS) + in_cell, inputs, inside)


@triton.jit(do_not_specialize=["tokens"])
def _finish(
    out, qkvz, spans, chunks, states, columns, norm, eps, tokens,
    BLOCK_TAPS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_V: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr,
    PARTS: tl.constexpr, ALIGNMENT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program norms one head of one chunk, in place. That of a span's first chunk also keeps the span's inputs."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    head = tl.program_id(0) % HEADS
    first, count, _, span = load_row(chunks, tl.program_id(0) // HEADS)
    await_inputs(CHAINED, BRIEF=False)
    if first < 0:
        return
    rows, values = tl.arange(0, _CHUNK)[:, None], tl.arange(0, BLOCK_V)[None, :]
    inside = (rows < count) & (values < V)
    _, _, _, z_at = load_columns(columns, head, ALIGNMENT)
    z = load_input(qkvz, first + rows, tokens, z_at + values, inside, WIDTH, PARTS, DTYPE)
    out += ((first + rows).to(tl.int64) * HEADS + head) * V + values
    x = tl.load(out, inside, other=0.0).to(tl.float32)
    tl.store(out, gated_norm(x, z, tl.load(norm + values, values < V, other=0.0), eps, V), inside)

    span_row = load_row(spans, span)
    _, _, _, span_first = span_row
    if first == span_first:
        _keep_inputs(
            qkvz, span_row, chunks, states, columns, head, tokens,
            K, V, TAPS, WIDTH, PARTS, ALIGNMENT, BLOCK_TAPS, BLOCK_CHANNELS, DTYPE,
        )  # fmt: skip


def run_spans(out: Tensor, qkvz: Tensor, ba: Tensor, steps: StateSteps, args: DeltaArgs, state: LayerState) -> None:
    tokens, (num_heads, num_taps, num_channels) = len(out), args.conv.shape
    block_k, block_v = padded(args.key_dim), padded(args.value_dim)
    spans, chunks, states, sizes = steps.spans, steps.chunks, states_of(state), head_sizes(qkvz, args)
    record_size = 3 * args.key_dim + args.value_dim + CHUNK_TOKENS
    records = out.new_empty(tokens, num_heads, record_size)
    decays = out.new_empty(len(chunks), num_heads, dtype=torch.float32)
    launch(
        _prepare, (len(chunks) * num_heads,),
        records, decays, qkvz, ba, spans, chunks, states, args.columns, args.conv, args.decay_rate, args.dt_bias,
        tokens, ba.shape[2], len(ba), block_k, block_v, num_warps=_PREPARE_WARPS, num_stages=1, **sizes,
    )  # fmt: skip
    scan_values, stage_bytes = min(block_v, _SCAN_VALUES), CHUNK_TOKENS * record_size * out.element_size()
    stages = max(1, min(_SCAN_STAGES, gpu_traits(out.device).shared_bytes // stage_bytes))
    launch(
        _scan, (triton.cdiv(args.value_dim, scan_values), num_heads, len(spans)),
        out, records, decays, spans, chunks, states, num_heads, args.key_dim, args.value_dim, num_taps, block_k,
        scan_values, stages,
    )  # fmt: skip
    launch(
        _finish, (len(chunks) * num_heads,),
        out, qkvz, spans, chunks, states, args.columns, args.norm, args.norm_eps, tokens,
        triton.next_power_of_2(num_taps), triton.next_power_of_2(num_channels), block_v, num_warps=8, **sizes,
    )  # fmt: skip
