"""RoPE and the KV write of few tokens, and attention for steps that only decode."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.kernels.batch import AttentionArgs, Batch, LayerKv
from kvrelay.shared.kernels.cpu.decoder import rms_norm, suits_numpy
from kvrelay.shared.kernels.reference import attention as reference

_SIGNS = np.array([[-1], [1]], np.float32)  # A pair (a, b) turns into (a cos - b sin, b cos + a sin).


def rotate_and_store(
    parts: Tensor, rotation: Tensor | None, args: AttentionArgs, kv: LayerKv, batch: Batch, dtype: torch.dtype
) -> Tensor:
    is_plain = args.has_kv and not (args.has_gates or args.norms_values)
    if rotation is None or not (is_plain and kv.slabs.dtype == torch.float32 and suits_numpy(parts)):
        return reference.rotate_and_store(parts, rotation, args, kv, batch, dtype)
    _, num_tokens, width = parts.shape
    qkv = parts.numpy().reshape(num_tokens, width // kv.head_dim, kv.head_dim)
    heads = qkv.shape[1] - 2 * kv.num_heads
    qk = qkv[:, : heads + kv.num_heads]
    if args.q_norm is not None and args.k_norm is not None:
        qk[:, :heads] = rms_norm(qk[:, :heads], args.q_norm, args.norm_eps)
        qk[:, heads:] = rms_norm(qk[:, heads:], args.k_norm, args.norm_eps)

    cos, signed_sin = _rotation_factors(rotation, batch)
    num_pairs = cos.shape[-1]
    pairs = qk[..., : 2 * num_pairs].reshape(*qk.shape[:2], 2, num_pairs)  # Splitting an axis always gives a view.
    np.add(pairs * cos, pairs[:, :, ::-1] * signed_sin, out=pairs)

    slabs, offsets = _destinations(kv, batch)
    new = qkv[:, heads:].reshape(num_tokens, 2, kv.num_heads, kv.head_dim)
    kv.slabs.numpy()[slabs, :, kv.layer, :, offsets] = new.swapaxes(1, 2)
    return torch.from_numpy(qkv[:, :heads])


def _rotation_factors(rotation: Tensor, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Both broadcast over [tokens, heads, 2, pairs]. Layers that have the same RoPE share them."""
    if (key := ("rotation factors", rotation)) not in batch.shared:
        cos, sin = rotation.numpy().swapaxes(0, 1)[:, :, None, None]
        batch.shared[key] = cos, sin * _SIGNS
    return batch.shared[key]


def _destinations(kv: LayerKv, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each token's slab, and its offset in the page. Layers that have the same page table share them."""
    if (key := ("destinations", kv.page_table.data_ptr())) not in batch.shared:
        pages, offsets = np.divmod(batch.positions.numpy(), kv.page_size)
        batch.shared[key] = kv.page_table.numpy()[batch.rows.numpy(), pages].astype(np.intp), offsets.astype(np.intp)
    return batch.shared[key]


def attend(q: Tensor, queries: reference.Queries, args: AttentionArgs, kv: LayerKv) -> Tensor:
    """Each sequence gathers whole pages and attends at once, while the copy is still in the cache."""
    is_plain = args.sinks is None and not args.score_cap and kv.slabs.dtype == torch.float32
    if not (is_plain and queries.are_single_tokens):
        return reference.attend(q, queries, args, kv)
    page_table, page_size = kv.page_table.numpy(), kv.page_size
    blocks = kv.slabs.numpy().reshape(-1, page_size, kv.head_dim)  # A block is one head's K or V of one page and layer.
    blocks_per_slab = 2 * kv.num_layers * kv.num_heads
    within_slab = np.arange(blocks_per_slab).reshape(kv.num_heads, kv.num_layers, 2)[:, kv.layer].T[:, :, None]
    # The heads that share a KV head act as its queries, so that it is read once.
    grouped = q.numpy().reshape(len(q), 1, kv.num_heads, -1, kv.head_dim)
    out = np.empty(grouped.shape, np.float32)

    def attend_one(row: int, position: int, query: np.ndarray) -> np.ndarray:
        """Its copy is freed before the next is made. Of two at once, glibc would give the memory back each time."""
        first_page, skipped = divmod(max(0, position + 1 - args.window) if args.window else 0, page_size)
        slabs = page_table[row, first_page : position // page_size + 1]
        gathered = blocks.take(slabs * blocks_per_slab + within_slab, 0).reshape(2, 1, kv.num_heads, -1, kv.head_dim)
        k, v = map(torch.from_numpy, gathered[..., skipped : position + 1 - first_page * page_size, :])
        return F.scaled_dot_product_attention(torch.from_numpy(query), k, v, scale=args.scale).numpy()

    for row, position, _, token in zip(*queries.ungrouped, strict=True):
        out[token] = attend_one(row, position, grouped[token])
    for group in queries.groups(kv):
        reference.attend_as_group(torch.from_numpy(out.reshape(q.shape)), q, group, args.scale, args, kv)
    return torch.from_numpy(out.reshape(len(out), -1))
