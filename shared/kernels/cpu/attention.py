"""RoPE and the KV write of few tokens, and the attention of single tokens."""

import warnings
from typing import NamedTuple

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


class _Reads(NamedTuple):
    """Which vectors a bundle of single tokens reads, as a sparse matrix with a row for each sequence and head."""

    tokens: Tensor  # [sequences]
    pattern: Tensor  # It is made of the next two.
    row_starts: Tensor
    columns: Tensor  # Each row's vectors, in the order of their keys.
    mask: Tensor | None  # [sequences, 1, keys], added to the scores.


def attend(q: Tensor, queries: reference.Queries, args: AttentionArgs, kv: LayerKv) -> Tensor:
    if args.sinks is not None or args.score_cap or kv.slabs.dtype != torch.float32:
        return reference.attend(q, queries, args, kv)
    # The same index finds a key's K in the first view and its V in the second, whatever the layer.
    vectors, first = kv.slabs.view(-1, kv.head_dim), kv.layer * 2 * kv.page_size
    num_vectors = len(vectors) - (2 * kv.num_layers - 1) * kv.page_size
    k, v = (vectors[start : start + num_vectors] for start in (first, first + kv.page_size))
    if (table := kv.page_table.data_ptr()) not in queries.derived:
        queries.derived[table] = [
            _reads(bundle, q.shape[1], num_vectors) if bundle.tokens.shape[1] == 1 else bundle
            for bundle in queries.bundles(args.window, kv, q.dtype)
        ]
    out = q.new_empty(q.shape)
    for each in queries.derived[table]:
        if isinstance(each, _Reads):
            out.index_copy_(0, each.tokens, _attend_in_place(q.index_select(0, each.tokens), k, v, each, args.scale))
        else:
            reference.attend_as_bundle(out, q, each, args.scale, args, kv)
    for group in queries.groups(kv):
        reference.attend_as_group(out, q, group, args.scale, args, kv)
    return out.flatten(1)


def _attend_in_place(q: Tensor, k: Tensor, v: Tensor, reads: _Reads, scale: float) -> Tensor:
    """The scores are a sampled matmul, and the result a weighted sum of rows, so K and V are never gathered."""
    num_sequences, num_heads, head_dim = q.shape
    scores = torch.sparse.sampled_addmm(reads.pattern, q.view(-1, head_dim), k.T, alpha=scale).values()
    scores = scores.view(num_sequences, num_heads, -1)
    weights = (scores if reads.mask is None else scores.add_(reads.mask)).softmax(-1).view(-1)
    return F.embedding_bag(
        reads.columns, v, reads.row_starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    ).view(q.shape)


def _reads(bundle: reference.Bundle, num_heads: int, num_vectors: int) -> _Reads:
    num_sequences, kv_heads, num_keys = bundle.vectors[0].shape
    columns = bundle.vectors[0].repeat_interleave(num_heads // kv_heads, 1).view(-1)
    row_starts, shape = torch.arange(0, len(columns) + 1, num_keys), (num_sequences * num_heads, num_vectors)
    # A row's columns are neither sorted nor distinct, as torch would check. Its kernel takes them one by one.
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch warns that the format is in beta.
        pattern = torch.sparse_csr_tensor(row_starts, columns, torch.zeros(len(columns)), shape, check_invariants=False)
    mask = None if bundle.mask is None else bundle.mask[:, 0]
    return _Reads(bundle.tokens[:, 0].long(), pattern, row_starts, columns, mask)
