# mypy: allow-untyped-defs
"""Triton kernels for the work between the matmuls. The reference says what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation, AttentionArgs, Batch, LayerKv, Update
from kvrelay.shared.kernels.reference.attention import FP8_MAX
from kvrelay.shared.kernels.triton.launch import await_inputs, launch

_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def load_total(parts, token, tokens, columns, mask, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    """Sums these columns of one token over [PARTS, tokens, WIDTH], in float32."""
    total = tl.load(parts + token * WIDTH + columns, mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + (part * tokens + token) * WIDTH + columns, mask, other=0.0).to(tl.float32)
    return total


@triton.jit
def load_rotated(
    parts, rotation, token, tokens, first_column, pairs, mask,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The first and the second members of the pairs that begin at that column, turned by the token's angles."""
    low = first_column + (2 * pairs if INTERLEAVED else pairs)
    first = load_total(parts, token, tokens, low, mask, WIDTH, PARTS)
    second = load_total(parts, token, tokens, low + (1 if INTERLEAVED else PAIRS), mask, WIDTH, PARTS)
    cos = tl.load(rotation + token * 2 * PAIRS + pairs, mask, other=0.0)
    sin = tl.load(rotation + token * 2 * PAIRS + PAIRS + pairs, mask, other=0.0)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _embed(
    out, table, token_ids, rows, last_tokens, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token_id = tl.load(token_ids + token)
    if token_id < 0:
        token_id = tl.load(last_tokens + tl.load(rows + token))
    x = tl.load(table + token_id.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, x.to(tl.float32) * scale, columns < WIDTH)


def embed(table: Tensor, scale: float, batch: Batch) -> Tensor:
    tokens, width = len(batch.token_ids), table.shape[1]
    out = table.new_empty(tokens, width)
    # A step's first kernel is not chained, so all later ones find the plan and the page table complete.
    arguments = (table, batch.token_ids, batch.rows, batch.last_tokens, scale, width, triton.next_power_of_2(width))
    launch(_embed, (tokens,), out, *arguments, chained=False)
    return out


@triton.jit
def _rotations(out, positions, frequencies, amplitude, HALF: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    angles = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + columns, columns < HALF, other=0.0)
    cos, sin = tl.cos(angles) * amplitude, tl.sin(angles) * amplitude
    await_inputs(CHAINED)
    tl.store(out + token * 2 * HALF + columns, cos, columns < HALF)
    tl.store(out + token * 2 * HALF + HALF + columns, sin, columns < HALF)


def rotations(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    tokens, half = len(positions), len(frequencies)
    out = frequencies.new_empty(tokens, 2, half)
    launch(
        _rotations, (tokens,), out, positions, frequencies, amplitude, half, triton.next_power_of_2(half), num_warps=2
    )
    return out


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y).
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    out, parts, tokens,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    gates = load_total(parts, token, tokens, columns, columns < WIDTH, 2 * WIDTH, PARTS)
    values = load_total(parts, token, tokens, WIDTH + columns, columns < WIDTH, 2 * WIDTH, PARTS)
    tl.store(out + token * WIDTH + columns, activate(gates, ACTIVATION) * values, columns < WIDTH)


def gate(parts: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    tokens, width, block = parts.shape[1], parts.shape[2] // 2, 2048
    out = parts.new_empty(tokens, width, dtype=dtype)
    launch(_gate, (tokens * triton.cdiv(width, block),), out, parts, tokens, width, len(parts), str(activation), block)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    out, residual, parts, parts_norm, parts_scale, total_scale, weight, eps, tokens,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gain = tl.load(weight + columns, mask)
    await_inputs(CHAINED)
    x = tl.load(residual + token * WIDTH + columns, mask, other=0.0).to(tl.float32)
    if parts is not None:
        update = load_total(parts, token, tokens, columns, mask, WIDTH, PARTS)
        if parts_norm is not None:
            update *= tl.rsqrt(tl.sum(update * update) / WIDTH + eps) * tl.load(parts_norm + columns, mask, other=0.0)
        x += update * parts_scale
        if total_scale is not None:
            x *= tl.load(total_scale)
        tl.store(residual + token * WIDTH + columns, x, mask)
    tl.store(out + token * WIDTH + columns, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, mask)


def add_norm(residual: Tensor, update: Update | None, weight: Tensor, eps: float) -> Tensor:
    parts, parts_norm, scale, total_scale = update or (None, None, 1.0, None)
    tokens, width = residual.shape
    out, block = torch.empty_like(residual), triton.next_power_of_2(width)
    num_parts = 0 if parts is None else len(parts)
    arguments = (residual, parts, parts_norm, scale, total_scale, weight, eps, tokens, width, num_parts, block)
    launch(_add_norm, (tokens,), out, *arguments, num_warps=min(16, max(1, block // 256)))
    return out


@triton.jit(do_not_specialize=["tokens", "layer"])
def _rotate_and_store(
    q, parts, rotation, q_norm, k_norm, kv, page_table, rows, positions, eps, k_scale, v_scale, tokens, layer,
    TABLE_WIDTH: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, LAYERS: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, GATES: tl.constexpr, NORMS_VALUES: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One token's Q, K and V heads lie in a row. A program takes some of them, each as two halves.

    The halves begin with the first and the second members of the `PAIRS` that turn, and share the other dimensions.
    """
    HALF: tl.constexpr = DIM // 2
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    blocks: tl.constexpr = (ALL + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (tl.program_id(0) // blocks).to(tl.int64)
    heads = tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    inside, turns = columns < HALF, columns < PAIRS
    low, high = columns, columns + HALF
    if PAIRS < HALF:
        low, high = columns + tl.where(turns, 0, PAIRS), columns + tl.where(turns, PAIRS, HALF)
    mask, is_q, is_v = (heads < ALL) & inside, heads < HEADS, heads >= HEADS + KV_HEADS
    row, position = tl.load(rows + token), tl.load(positions + token)
    page = tl.load(page_table + row * TABLE_WIDTH + position // PAGE, row >= 0, other=0).to(tl.int64)
    if q_norm is not None:
        first_gain = tl.where(is_q, tl.load(q_norm + low, inside), tl.load(k_norm + low, inside))
        second_gain = tl.where(is_q, tl.load(q_norm + high, inside), tl.load(k_norm + high, inside))
    sources = (heads + tl.minimum(heads, GATES)) * DIM if GATES else heads * DIM

    await_inputs(CHAINED)
    first = load_total(parts, token, tokens, sources + low, mask, (ALL + GATES) * DIM, PARTS)
    second = load_total(parts, token, tokens, sources + high, mask, (ALL + GATES) * DIM, PARTS)
    if rotation is not None:
        cos = tl.load(rotation + token * 2 * PAIRS + columns, turns, other=1.0)
        sin = tl.load(rotation + token * 2 * PAIRS + PAIRS + columns, turns, other=0.0)
    if q_norm is not None:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / DIM + eps)
        first = tl.where(is_v, first * inverse if NORMS_VALUES else first, first * inverse * first_gain)
        second = tl.where(is_v, second * inverse if NORMS_VALUES else second, second * inverse * second_gain)
    if rotation is not None:
        first, second = (
            tl.where(is_v, first, first * cos - second * sin),
            tl.where(is_v, second, second * cos + first * sin),
        )

    target = q + (token * HEADS + heads) * DIM
    tl.store(target + low, first, mask & is_q)
    tl.store(target + high, second, mask & is_q)
    if kv.dtype.element_ty == tl.float8e4nv:
        scale = tl.where(is_v, v_scale, k_scale)
        first = tl.clamp(first / scale, -_FP8_MAX, _FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
        second = tl.clamp(second / scale, -_FP8_MAX, _FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    kv_heads = heads - tl.where(is_v, HEADS + KV_HEADS, HEADS)
    plane = ((page * KV_HEADS + kv_heads) * LAYERS + layer) * 2 + is_v.to(tl.int32)
    target = kv + (plane * PAGE + position % PAGE) * DIM
    mask &= (heads >= HEADS) & (row >= 0)
    tl.store(target + low, first, mask)
    tl.store(target + high, second, mask)


def rotate_and_store(
    parts: Tensor, rotation: Tensor | None, args: AttentionArgs, kv: LayerKv, batch: Batch, dtype: torch.dtype
) -> Tensor:
    tokens, all_heads, block_heads = parts.shape[1], parts.shape[2] // kv.head_dim, 16
    kv_heads = kv.num_heads if args.has_kv else 0
    gates = (all_heads - 2 * kv_heads) // 2 if args.has_gates else 0
    all_heads -= gates
    pairs = 0 if rotation is None else rotation.shape[2]
    q = parts.new_empty(tokens, all_heads - 2 * kv_heads, kv.head_dim, dtype=dtype)
    launch(
        _rotate_and_store, (tokens * triton.cdiv(all_heads, block_heads),),
        q, parts, rotation, args.q_norm, args.k_norm, kv.slabs, kv.page_table, batch.rows, batch.positions,
        args.norm_eps, *args.fp8_scales, tokens, kv.layer,
        kv.page_table.shape[1], q.shape[1], kv_heads, kv.num_layers, kv.page_size, kv.head_dim, pairs, gates,
        args.norms_values, len(parts), block_heads, triton.next_power_of_2(kv.head_dim // 2),
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["tokens"])
def _gate_heads(
    out, attended, parts, tokens,
    WIDTH: tl.constexpr, PARTS_WIDTH: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    await_inputs(CHAINED)
    gates = load_total(parts, token, tokens, columns + (columns // DIM + 1) * DIM, mask, PARTS_WIDTH, PARTS)
    values = tl.load(attended + token * WIDTH + columns, mask).to(tl.float32)
    tl.store(out + token * WIDTH + columns, values * tl.sigmoid(gates), mask)


def gate_heads(attended: Tensor, parts: Tensor, head_dim: int) -> Tensor:
    (tokens, width), block = attended.shape, 1024
    out = torch.empty_like(attended)
    arguments = (attended, parts, tokens, width, parts.shape[2], head_dim, len(parts), block)
    launch(_gate_heads, (tokens, triton.cdiv(width, block)), out, *arguments)
    return out
