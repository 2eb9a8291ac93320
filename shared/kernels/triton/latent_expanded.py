# mypy: allow-untyped-defs
"""Latent attention for a long span on Hopper: causal attention over expanded keys and values, which lie in no pages.

The rotated key is read where it is, once for each head, and V keeps its own size. torch's fused attention would need
both copied into heads of one size, and it does not use Hopper's matmuls. It serves other cards and unusual sizes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.shared.kernels.batch import LatentArgs, LayerKv
from kvrelay.shared.kernels.latent_spans import Span
from kvrelay.shared.kernels.reference import latent_expanded as reference
from kvrelay.shared.kernels.triton.attention import LOG2_E
from kvrelay.shared.kernels.triton.elementwise import load_rotated, load_total
from kvrelay.shared.kernels.triton.launch import gpu_traits, launch

_BLOCK = 64  # Rotated keys have this size, and the others a multiple of it.
_WIDE = 128
_ROWS, _KEYS = 128, 64


@triton.jit
def _scan(
    total, top, mass, q, q_rest, q_rotated, positions, begin, end, keys, rest_keys, rotated_keys, values, column, scale,
    KEY_DIM: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Folds keys `begin` to `end` into a running softmax. The head's keys, and then its values, begin at `column`."""
    for first in range(begin, end, KEYS):
        scores = tl.dot(q_rotated, rotated_keys.load([first, 0]).T)
        scores = tl.dot(q, keys.load([first, column]).T, scores)
        if q.shape[1] < KEY_DIM:
            scores = tl.dot(q_rest, rest_keys.load([first, column + q.shape[1]]).T, scores)
        if MASKED:
            scores = tl.where(first + tl.arange(0, KEYS)[None, :] <= positions, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        mass, top = mass * decay + tl.sum(weights, 1), new_top
        total = tl.dot(weights.to(q.dtype), values.load([first, column + KEY_DIM]), total * decay[:, None])
    return total, top, mass


@triton.jit(do_not_specialize=["tokens", "start", "count", "offset", "first_head"])
def _attend_expanded(
    out, parts, rotation, keys, rest_keys, rotated_keys, values, scale, tokens, start, count, offset, first_head,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, PARTS: tl.constexpr,
    WIDE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS queries of one head. The span's last queries see the most keys, and so go first."""
    WIDTH: tl.constexpr = HEADS * (KEY_DIM + BLOCK)
    head, skipped = first_head + tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS
    rows = skipped + tl.arange(0, ROWS)[:, None]
    token, used, source = (offset + rows).to(tl.int64), rows < count, head * (KEY_DIM + BLOCK)
    dtype = out.dtype.element_ty
    q = load_total(parts, token, tokens, source + tl.arange(0, WIDE)[None, :], used, WIDTH, PARTS).to(dtype)
    q_rest = load_total(parts, token, tokens, source + WIDE + tl.arange(0, BLOCK)[None, :], used, WIDTH, PARTS).to(
        dtype
    )
    pairs = tl.arange(0, BLOCK // 2)[None, :]
    first, second = load_rotated(
        parts, rotation, token, tokens, source + KEY_DIM, pairs, used, WIDTH, PARTS, BLOCK // 2, INTERLEAVED
    )
    q_rotated = tl.join(first, second).permute(0, 2, 1).reshape(ROWS, BLOCK).to(dtype)

    total, mass = tl.zeros((ROWS, VALUE_DIM), tl.float32), tl.zeros((ROWS,), tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)
    column, edge = tl.program_id(0) * (KEY_DIM + VALUE_DIM), (start + skipped + 1) // KEYS * KEYS
    total, top, mass = _scan(
        total, top, mass, q, q_rest, q_rotated, start + rows, 0, edge,
        keys, rest_keys, rotated_keys, values, column, scale, KEY_DIM, KEYS, False,
    )  # fmt: skip
    total, top, mass = _scan(  # Past the last key, the tensor memory accelerator gives zeros.
        total, top, mass, q, q_rest, q_rotated, start + rows, edge, start + tl.minimum(skipped + ROWS, count),
        keys, rest_keys, rotated_keys, values, column, scale, KEY_DIM, KEYS, True,
    )  # fmt: skip
    tl.store(out + (token * HEADS + head) * VALUE_DIM + tl.arange(0, VALUE_DIM)[None, :], total / mass[:, None], used)


def attend_expanded(out: Tensor, parts: Tensor, rotation: Tensor, span: Span, args: LatentArgs, kv: LayerKv) -> None:
    num_heads, value_dim, latent_dim = len(args.up), args.up.shape[1] - args.key_dim, args.up.shape[2]
    has_usual_sizes = args.key_dim in (_WIDE, _WIDE + _BLOCK) and value_dim in (_WIDE, 2 * _WIDE)
    has_usual_page = kv.head_dim - latent_dim == _BLOCK and latent_dim % _BLOCK == 0
    if not (gpu_traits(out.device).hopper and out.dtype != torch.float32 and has_usual_sizes and has_usual_page):
        reference.attend_expanded(out, parts, rotation, span, args, kv)
        return

    def blocks(matrix: Tensor, width: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix, [_KEYS, width])

    stages = 3 if args.key_dim == value_dim == _WIDE else 2  # Shared memory holds three only of the smallest heads.
    for heads, by_head, rotated_keys in reference.expand(span, args, kv):
        expanded = by_head.flatten(1)
        launch(
            _attend_expanded, (by_head.shape[1], triton.cdiv(span.count, _ROWS)),
            out, parts, rotation, blocks(expanded, _WIDE), blocks(expanded, _BLOCK), blocks(rotated_keys, _BLOCK),
            blocks(expanded, value_dim), args.scale * LOG2_E, parts.shape[1], span.start, span.count, span.offset,
            heads.start, num_heads, args.key_dim, value_dim, args.interleaved, len(parts), _WIDE, _BLOCK, _ROWS, _KEYS,
            chained=False, num_warps=8, num_stages=stages,
        )  # fmt: skip
