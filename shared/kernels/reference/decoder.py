"""The decoder's operations in plain torch. They serve the CPU, and define what the Triton kernels must compute.

A projection's result is "parts", [parts, tokens, width], whose sum is the product: a kernel that splits its inner
dimension leaves the sum to the kernel that reads it next. Such parts are float32. Here there is always one part.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.kernels.batch import Attention, Batch, Spans

FP8_MAX = 448.0
# torch's float32 products go to MKL, which on AMD processors shuns AVX-512 and leaves thin products to one thread.
_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_ONEDNN_WEIGHTS = 1 << 17  # for fewer, its calls cost more than they save
_GROUP_KEYS = 2048  # single tokens attend together until their gathered KV outgrows the processor's cache
_GROUP_QUERIES = 512  # bounds a span's mask


def embed(table: Tensor, scale: float, batch: Batch) -> Tensor:
    token_ids = torch.where(batch.token_ids < 0, batch.last_tokens[batch.rows], batch.token_ids)
    return table[token_ids] * scale


def rotations(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    """Cos and sin of each token's angles: float32 [tokens, 2, head size / 2]."""
    angles = positions[:, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1) * amplitude


def pack(weight: Tensor) -> Tensor:
    """The weight in the layout that `linear` is fastest with, which may be of no use to anything else."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16) if _suits_onednn(weight) else weight


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and _HAS_ONEDNN and weight.dtype == torch.float32 and weight.numel() >= _ONEDNN_WEIGHTS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _suits_onednn(weight) and len(x):
        # It compiles and keeps a kernel for each shape, so padding keeps the shapes few.
        padding = -len(x) % (1 if len(x) <= 2 else 4 if len(x) <= 16 else 16 if len(x) <= 64 else 32)
        padded = F.pad(x, (0, 0, 0, padding)) if padding else x
        return torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")[None, : len(x)]
    return F.linear(x, weight, bias)[None]


def gate(parts: Tensor, activation: str, dtype: torch.dtype) -> Tensor:
    """The activation of each row's first half, times its second half."""
    gates, values = _total(parts).to(dtype).chunk(2, -1)
    return (F.silu(gates) if activation == "silu" else F.gelu(gates, approximate="tanh")).mul_(values)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return gate(linear(x, weight, bias), activation, x.dtype)


def add_norm(residual: Tensor, parts: Tensor | None, parts_norm: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Adds `parts`, normed first if `parts_norm` is given, to `residual` in place. Returns the normed residual."""
    if parts is not None:
        residual += _total(parts) if parts_norm is None else _norm(_total(parts), parts_norm, eps)
    return _norm(residual, weight, eps)


def rotate_and_store(parts: Tensor, rotation: Tensor, attention: Attention, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Norms and rotates Q and K, writes K and V to their pages, and returns Q: [tokens, heads, head size]."""
    _, kv_heads, _, _, page_size, head_dim = batch.kv.shape
    qkv = _total(parts).to(dtype).unflatten(1, (-1, head_dim))
    heads = qkv.shape[1] - 2 * kv_heads
    if attention.q_norm is not None and attention.k_norm is not None:
        for part, weight in ((qkv[:, :heads], attention.q_norm), (qkv[:, heads:-kv_heads], attention.k_norm)):
            part.copy_(_norm(part, weight, attention.norm_eps))
    qk, cos, sin = qkv[:, :-kv_heads], rotation[:, :1], rotation[:, 1:]
    first, second = qk.chunk(2, -1)
    qk.copy_(torch.cat(((first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)), -1))

    new = qkv[:, heads:].unflatten(1, (2, kv_heads))
    if batch.kv.dtype == torch.float8_e4m3fn:
        scales = torch.tensor(attention.fp8_scales, device=new.device)[:, None, None]
        new = (new / scales).clamp_(-FP8_MAX, FP8_MAX).to(batch.kv.dtype)
    pages = batch.page_table[batch.rows, batch.positions // page_size]
    batch.kv[pages, :, attention.layer, :, batch.positions % page_size] = new.transpose(1, 2)
    return qkv[:, :heads]


class _Group(NamedTuple):
    """Sequences that attend in one call, with the same number of queries each."""

    tokens: Tensor  # [sequences, queries]
    vectors: Tensor  # [2, sequences, KV heads, keys]: layer 0's K and V, in the pool seen as [-1, head size]
    mask: Tensor | None  # [sequences, 1, queries, keys]; None where a lone query sees every key


class Groups:
    """Which keys each query attends to. Worked out once a step for each window size, and reused by its layers."""

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._by_window: dict[int, list[_Group]] = {}

    def get(self, window: int, batch: Batch) -> list[_Group]:
        if window not in self._by_window:
            self._by_window[window] = [self._group(*members, window, batch) for members in self._members(window)]
        return self._by_window[window]

    def _members(self, window: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each group's spans, and which of their tokens it covers."""
        starts, counts = self._spans.starts, self._spans.counts
        for span in np.flatnonzero(counts > 1):
            for first in range(0, counts[span], _GROUP_QUERIES):
                yield np.array([span]), np.arange(first, min(first + _GROUP_QUERIES, counts[span]))
        singles = np.flatnonzero(counts == 1)
        singles = singles[np.argsort(-starts[singles])]
        while len(singles):
            keys = starts[singles[0]] + 1
            size = max(1, _GROUP_KEYS // min(keys, window or keys))
            yield singles[:size], np.arange(1)
            singles = singles[size:]

    def _group(self, spans: np.ndarray, steps: np.ndarray, window: int, batch: Batch) -> _Group:
        kv = batch.kv
        _, kv_heads, _, _, page_size, head_dim = kv.shape
        rows, starts, _, offsets = (torch.as_tensor(column[spans, None], device=kv.device) for column in self._spans)
        within = torch.as_tensor(steps, device=kv.device)
        queries = starts + within
        first = (queries[:, :1] - window + 1).clamp(min=0) if window else torch.zeros_like(starts)
        last = queries[:, -1:]
        keys = first + torch.arange(int((last - first).max()) + 1, device=kv.device)
        distance = queries[:, None, :, None].int() - keys[:, None, None, :].int()
        mask = (distance >= 0) & (distance < window) if window else distance >= 0

        keys = keys.minimum(last)  # shorter sequences repeat their last key: what lies past it may be NaN
        vectors = batch.page_table[rows, keys // page_size].long() * (kv.stride(0) // head_dim) + keys % page_size
        heads = torch.arange(kv_heads, device=kv.device)[:, None] * (kv.stride(1) // head_dim)
        vectors = vectors[:, None] + heads
        return _Group(offsets + within, torch.stack((vectors, vectors + page_size)), None if mask.all() else mask)


def attend(q: Tensor, queries: Groups, attention: Attention, batch: Batch) -> Tensor:
    """Causal attention over the pages: [tokens, heads × head size]. Tokens outside `queries` get garbage."""
    _, kv_heads, _, _, page_size, head_dim = batch.kv.shape
    vectors = batch.kv.view(-1, head_dim)[attention.layer * 2 * page_size :]
    k_scale, v_scale = attention.kv_scales(batch.kv)
    scale = attention.scale * k_scale
    out = q.new_empty(q.shape)
    for group in queries.get(attention.window, batch):
        k, v = vectors.index_select(0, group.vectors.view(-1)).view(*group.vectors.shape, head_dim).to(q.dtype)
        own = q[group.tokens]  # [sequences, queries, heads, head size]
        if own.shape[1] == 1:  # the heads that share a KV head act as its queries, so that it is read once
            shared = own.view(len(own), kv_heads, -1, head_dim)
            out[group.tokens] = F.scaled_dot_product_attention(shared, k, v, group.mask, scale=scale).reshape(own.shape)
        else:
            result = F.scaled_dot_product_attention(own.transpose(1, 2), k, v, group.mask, scale=scale, enable_gqa=True)
            out[group.tokens] = result.transpose(1, 2)
    return out.flatten(1) if v_scale == 1 else out.flatten(1) * v_scale


def _total(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)
