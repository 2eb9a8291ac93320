"""RoPE and the KV write of few tokens, and the attention of single tokens."""

import warnings
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import AttentionArgs, Batch, LayerKv
from kvrelay.shared.kernels.cpu.decoder import rms_norm, suits_numpy
from kvrelay.shared.kernels.reference import attention as reference

_SIGNS = np.array([[-1], [1]], np.float32)  # A pair (a, b) turns into (a cos - b sin, b cos + a sin).
_MAX_PADDING_KEYS = 512  # Attending to so many keys costs about as much as the calls for another bundle.
_SUM = 0  # This is a mode of `torch.embedding_bag`.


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


class _Vectors(NamedTuple):
    """One layer's views of the pool. The same index finds a key's K in one and its V in the other, in any layer."""

    k: Tensor  # [head size, vectors]
    v: Tensor  # [vectors, head size]


_vectors_by_layer: WeakKeyDictionary[LayerKv, _Vectors] = WeakKeyDictionary()


def _vectors(kv: LayerKv) -> _Vectors:
    if (vectors := _vectors_by_layer.get(kv)) is None:
        pool, first = kv.slabs.view(-1, kv.head_dim), kv.layer * 2 * kv.page_size
        count = len(pool) - (2 * kv.num_layers - 1) * kv.page_size
        k, v = (pool[start : start + count] for start in (first, first + kv.page_size))
        vectors = _vectors_by_layer[kv] = _Vectors(k.T, v)
    return vectors


class _Singles:
    """A bundle of single tokens, which read K and V in place. It owns buffers that one step's layers use in turn.

    The scores are a sparse matrix with a row for each sequence and head, and a column for each vector of the pool. So
    they are a sampled matmul, the result is a weighted sum of rows, and K and V are never gathered.
    """

    def __init__(self, bundle: reference.Bundle, num_heads: int, vectors: _Vectors) -> None:
        num_sequences, kv_heads, num_keys = bundle.vectors[0].shape
        num_rows, (num_vectors, head_dim) = num_sequences * num_heads, vectors.v.shape
        self.tokens = bundle.tokens.numpy()[:, 0].astype(np.intp)
        self._mask = 0 if bundle.mask is None else bundle.mask.numpy()[:, 0]
        self._columns = bundle.vectors[0].repeat_interleave(num_heads // kv_heads, 1).view(-1)
        self._row_starts = torch.arange(0, len(self._columns) + 1, num_keys)
        # NumPy fills these two buffers, and the tensors that follow are views of them.
        self._q = np.empty((num_sequences, num_heads, head_dim), np.float32)
        self._scores = np.empty((num_sequences, num_heads, num_keys), np.float32)
        self._q_rows = torch.from_numpy(self._q).view(num_rows, head_dim)
        self._score_rows = torch.from_numpy(self._scores)
        self._flat_scores = self._score_rows.view(-1)
        # A row's columns are neither sorted nor distinct, as torch would check. Its kernel takes them one by one.
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch warns that the format is in beta.
            self._sparse_scores = torch.sparse_csr_tensor(
                self._row_starts, self._columns, self._flat_scores, (num_rows, num_vectors), check_invariants=False
            )

    def attend(self, q: np.ndarray, vectors: _Vectors, scale: float) -> np.ndarray:
        """`q` has all of the step's tokens, and the result has this bundle's: [tokens, heads, head size]."""
        self._q[:] = q[self.tokens]
        self._scores[:] = self._mask
        torch.sparse.sampled_addmm(self._sparse_scores, self._q_rows, vectors.k, alpha=scale, out=self._sparse_scores)
        torch.softmax(self._score_rows, -1, out=self._score_rows)
        attended, *_ = torch.embedding_bag(
            vectors.v,
            self._columns,
            self._row_starts,
            scale_grad_by_freq=False,
            mode=_SUM,
            sparse=False,
            per_sample_weights=self._flat_scores,
            include_last_offset=True,
        )
        return attended.numpy().reshape(self._q.shape)


def _of_similar_length(num_keys: np.ndarray) -> int:
    """A `BundleSize` for `_Singles`, which gather nothing, but pad each sequence to the longest."""
    padding = (num_keys[0] - num_keys).cumsum()
    return int(padding.searchsorted(_MAX_PADDING_KEYS, side="right"))


def attend(q: Tensor, queries: reference.Queries, args: AttentionArgs, kv: LayerKv) -> Tensor:
    if args.sinks is not None or args.score_cap or kv.slabs.dtype != torch.float32:
        return reference.attend(q, queries, args, kv)
    vectors, (num_tokens, num_heads, head_dim) = _vectors(kv), q.shape
    if (table := kv.page_table.data_ptr()) not in queries.derived:
        queries.derived[table] = [
            _Singles(bundle, num_heads, vectors) if bundle.tokens.shape[1] == 1 else bundle
            for bundle in queries.bundles(args.window, kv, q.dtype, _of_similar_length)
        ]
    out = np.empty((num_tokens, num_heads, head_dim), np.float32)
    for each in queries.derived[table]:
        if isinstance(each, _Singles):
            out[each.tokens] = each.attend(q.numpy(), vectors, args.scale)
        else:
            reference.attend_as_bundle(torch.from_numpy(out), q, each, args.scale, args, kv)
    for group in queries.groups(kv):
        reference.attend_as_group(torch.from_numpy(out), q, group, args.scale, args, kv)
    return torch.from_numpy(out.reshape(num_tokens, num_heads * head_dim))
