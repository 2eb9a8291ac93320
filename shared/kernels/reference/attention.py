"""RoPE, the KV write and paged attention in plain torch."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.kernels.batch import AttentionArgs, Batch, Bound, LayerKv, PrefixSharing
from kvrelay.shared.kernels.reference.decoder import rms_norm, sum_parts
from kvrelay.shared.kernels.spans import NO_PREFIXES, Prefixes, Spans, ranges
from kvrelay.shared.kernels.step_input import HostInput, HostStep, StepInput

FP8_MAX = 448.0
_BUNDLE_KEYS = 2048  # Single tokens attend together until their gathered KV outgrows the CPU's cache.
_BUNDLE_QUERIES = 512  # A longer span attends in parts, each only to the keys that it can see.
_MAX_SCORES = 1 << 24  # Where torch has no fused attention for a layer, so many scores are held at a time.
_SHARING = PrefixSharing(min_length=256, max_groups=64, min_saved_per_group=2048)


def rotations(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    angles = positions[:, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1) * amplitude


def rotate(first: Tensor, second: Tensor, rotation: Tensor) -> Tensor:
    """Turns the pairs of [tokens, heads, pairs]. The result has all their first members, then all their second."""
    cos, sin = rotation[:, :1], rotation[:, 1:]
    return torch.cat(((first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)), -1)


def rotate_and_store(
    parts: Tensor, rotation: Tensor | None, args: AttentionArgs, kv: LayerKv, batch: Batch, dtype: torch.dtype
) -> Tensor:
    qkv = sum_parts(parts).to(dtype).unflatten(1, (-1, kv.head_dim))
    if args.has_gates:
        qkv = torch.cat((qkv[:, : -2 * kv.num_heads : 2], qkv[:, -2 * kv.num_heads :]), 1)
    kv_heads = kv.num_heads if args.has_kv else 0
    heads = qkv.shape[1] - 2 * kv_heads
    qk, v = qkv.tensor_split([heads + kv_heads], 1)
    if args.q_norm is not None and args.k_norm is not None:
        for vectors, weight in ((qk[:, :heads], args.q_norm), (qk[:, heads:], args.k_norm)):
            vectors.copy_(rms_norm(vectors, weight, args.norm_eps))
    if args.norms_values:
        v.copy_(F.rms_norm(v.float(), (kv.head_dim,), eps=args.norm_eps))
    if rotation is not None:
        turning = qk[..., : 2 * rotation.shape[2]]
        first, second = turning.chunk(2, -1)
        turning.copy_(rotate(first, second, rotation))
    if not args.has_kv:
        return qkv

    new = qkv[:, heads:].unflatten(1, (2, kv.num_heads))
    if kv.is_fp8:
        scales = torch.tensor(args.fp8_scales, device=new.device)[:, None, None]
        new = (new / scales).clamp_(-FP8_MAX, FP8_MAX).to(kv.slabs.dtype)
    slabs = kv.page_table[batch.rows, batch.positions // kv.page_size]
    kv.slabs[slabs, :, kv.layer, :, batch.positions % kv.page_size] = new.transpose(1, 2)
    return qkv[:, :heads]


def gate_heads(attended: Tensor, parts: Tensor, head_dim: int) -> Tensor:
    gates = sum_parts(parts)[:, : 2 * attended.shape[1]].unflatten(1, (-1, 2, head_dim))[:, :, 1]
    return attended * gates.flatten(1).sigmoid().to(attended.dtype)


class Bundle(NamedTuple):
    """Sequences that attend in one call, with the same number of queries each."""

    tokens: Tensor  # [sequences, queries], the last query first
    vectors: Tensor  # [2, sequences, KV heads, keys]: a slab's first K and V, in the pool seen as [-1, head size]
    # [sequences, 1, queries, keys], added to the scores. It is None where a lone query sees every key.
    mask: Tensor | None


class _Group(NamedTuple):
    """Single tokens that attend to a shared prefix as the queries of one sequence, and to the rest each on its own."""

    prefix: Bundle
    suffixes: list[Bundle]


BundleSize = Callable[[np.ndarray], int]
"""Given how many keys each single token sees, the most first, it says how many of the tokens form the next bundle."""


def _fitting_the_cache(num_keys: np.ndarray) -> int:
    return max(1, _BUNDLE_KEYS // num_keys[0])


class Queries:
    """Which keys each query attends to. It is worked out once a step for each page table, whose layers share it."""

    def __init__(self, spans: Spans, prefixes: Prefixes = NO_PREFIXES) -> None:
        self._spans = spans
        self._prefixes = prefixes
        self._shared = np.zeros_like(spans.starts)  # How many leading keys each span leaves to its group.
        if len(prefixes.counts):
            self._shared[ranges(prefixes.offsets, prefixes.counts)] = prefixes.lengths.repeat(prefixes.counts)
        self._by_table: dict[int, list[Bundle]] = {}
        self._groups_by_table: dict[int, list[_Group]] = {}
        self.derived: dict[int, Any] = {}  # Other kernels keep here what they make of a page table's bundles.

    def bundles(
        self, window: int, kv: LayerKv, dtype: torch.dtype, size: BundleSize = _fitting_the_cache
    ) -> list[Bundle]:
        """Those of all tokens that are in no group. The first call for a page table settles their `size`."""
        if (table := kv.page_table.data_ptr()) not in self._by_table:
            self._by_table[table] = [self._bundle(*each, window, kv, dtype) for each in self._members(window, size)]
        return self._by_table[table]

    def groups(self, kv: LayerKv) -> list[_Group]:
        if (table := kv.page_table.data_ptr()) not in self._groups_by_table:
            self._groups_by_table[table] = [self._group(*each, kv) for each in zip(*self._prefixes, strict=True)]
        return self._groups_by_table[table]

    def _group(self, offset: int, count: int, length: int, kv: LayerKv) -> _Group:
        device = kv.slabs.device
        tokens, keys = torch.arange(offset, offset + count, device=device), torch.arange(length, device=device)
        row = torch.as_tensor(self._spans.rows[offset, None, None], device=device)
        members = self._bundle_singles(np.arange(offset, offset + count), window=0, size=_fitting_the_cache)
        return _Group(
            prefix=Bundle(tokens[None], key_vectors(row, keys[None], kv), mask=None),
            suffixes=[self._bundle(*each, 0, kv, torch.float32) for each in members],
        )

    def _members(self, window: int, size: BundleSize) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each bundle's spans, and which of their tokens it covers."""
        counts = self._spans.counts
        for span in np.flatnonzero(counts > 1):
            for first in range(0, counts[span], _BUNDLE_QUERIES):
                yield np.array([span]), np.arange(min(first + _BUNDLE_QUERIES, counts[span]) - 1, first - 1, -1)
        yield from self._bundle_singles(np.flatnonzero((counts == 1) & (self._shared == 0)), window, size)

    def _bundle_singles(
        self, singles: np.ndarray, window: int, size: BundleSize
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        singles = singles[np.argsort(-self._spans.starts[singles])]
        while len(singles):
            num_keys = self._spans.starts[singles] + 1 - self._shared[singles]
            count = size(num_keys.clip(max=window) if window else num_keys)
            yield singles[:count], np.arange(1)
            singles = singles[count:]

    def _bundle(self, spans: np.ndarray, steps: np.ndarray, window: int, kv: LayerKv, dtype: torch.dtype) -> Bundle:
        device = kv.slabs.device
        rows, starts, _, offsets = (torch.as_tensor(column[spans, None], device=device) for column in self._spans)
        within = torch.as_tensor(steps, device=device)
        queries = starts + within
        if window:
            first = (queries[:, -1:] - window + 1).clamp(min=0)
        else:
            first = torch.as_tensor(self._shared[spans, None], device=device)
        last = queries[:, :1]
        keys = first + torch.arange(int((last - first).max()) + 1, device=device)
        mask = _mask(last - first, len(steps), keys.shape[1], window, dtype)

        keys = keys.minimum(last)  # Shorter sequences repeat their last key, since what lies past it may be NaN.
        return Bundle(offsets + within, key_vectors(rows, keys, kv), mask)


def key_vectors(rows: Tensor, keys: Tensor, kv: LayerKv) -> Tensor:
    """A bundle's vectors, for `rows` [sequences, 1] and `keys` [sequences, keys]."""
    slab_vectors, head_vectors = (kv.slabs.stride(dim) // kv.head_dim for dim in (0, 1))
    vectors = kv.page_table[rows, keys // kv.page_size].long() * slab_vectors + keys % kv.page_size
    vectors = vectors[:, None] + torch.arange(kv.num_heads, device=keys.device)[:, None] * head_vectors
    return torch.stack((vectors, vectors + kv.page_size))


def _mask(farthest: Tensor, num_queries: int, num_keys: int, window: int, dtype: torch.dtype) -> Tensor | None:
    """`farthest` [sequences, 1] is the distance from each sequence's last query to its first key.

    With the last query first, each row is the one before it moved by a key. So the rows are views of one line, where a
    whole mask deep into a long prompt would take hundreds of megabytes.
    """
    distance = farthest - torch.arange(num_queries + num_keys - 1, device=farthest.device)
    is_hidden = (distance < 0) | (distance >= window) if window else distance < 0
    if not is_hidden.any():
        return None
    line = torch.zeros_like(distance, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
    return line.unfold(1, num_keys, 1)[:, None]


def attention_input(group: int, dtype: torch.dtype, kv: LayerKv, max_rows: int, window: int | None = None) -> StepInput:
    sharing = _SHARING if window == 0 else None

    def bind(step: HostStep) -> Bound:
        prefixes = step.prefixes if sharing else NO_PREFIXES
        return Bound(Queries(step.spans, prefixes), Queries(step.wanted, prefixes))

    return HostInput(bind, sharing)


def attend(q: Tensor, queries: Queries, args: AttentionArgs, kv: LayerKv) -> Tensor:
    k_scale, v_scale = args.kv_scales(kv)
    scale = args.scale * k_scale
    out = q.new_empty(q.shape)
    for bundle in queries.bundles(args.window, kv, q.dtype):
        attend_as_bundle(out, q, bundle, scale, args, kv)
    for group in queries.groups(kv):
        attend_as_group(out, q, group, scale, args, kv)
    return out.flatten(1) if v_scale == 1 else out.flatten(1) * v_scale


def _gather(indices: Tensor, kv: LayerKv) -> Tensor:
    vectors = kv.slabs.view(-1, kv.head_dim)[kv.layer * 2 * kv.page_size :]
    return vectors.index_select(0, indices.view(-1)).view(*indices.shape, kv.head_dim)


def attend_as_bundle(out: Tensor, q: Tensor, bundle: Bundle, scale: float, args: AttentionArgs, kv: LayerKv) -> None:
    tokens, indices, mask = bundle
    k, v = _gather(indices, kv).to(q.dtype)
    own = q[tokens]  # [sequences, queries, heads, head size]
    if args.sinks is not None or args.score_cap:
        attended, _ = _attend_unfused(own.float() * scale, k.float(), v.float(), mask, args.score_cap, args.sinks)
        out[tokens] = attended.to(q.dtype)
    else:
        out[tokens] = attend_fused(own, k, v, mask, scale)


def attend_as_group(out: Tensor, q: Tensor, group: _Group, scale: float, args: AttentionArgs, kv: LayerKv) -> None:
    """Each token's result is the mean of those for the prefix and for its suffix, weighted by their masses."""

    def attend_to(bundle: Bundle, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        k, v = _gather(bundle.vectors, kv).float()
        return _attend_unfused(q[bundle.tokens].float() * scale, k, v, bundle.mask, args.score_cap, sinks)

    shared, shared_log_mass = attend_to(group.prefix, args.sinks)
    for suffix in group.suffixes:
        own, own_log_mass = attend_to(suffix, None)
        members = suffix.tokens - group.prefix.tokens[0, 0]
        weight = (shared_log_mass[0, members] - own_log_mass).sigmoid()
        out[suffix.tokens] = own.lerp(shared[0, members], weight).to(out.dtype)


def attend_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """`q` and the result are [sequences, queries, heads, size], and `k` and `v` [sequences, KV heads, keys, size]."""
    if q.shape[1] == 1:  # The heads that share a KV head act as its queries, so that it is read once.
        shared = q.view(len(q), k.shape[1], -1, q.shape[3])
        return F.scaled_dot_product_attention(shared, k, v, mask, scale=scale).reshape(q.shape)
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)


def _attend_unfused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, score_cap: float, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of its scores. `q` is already scaled: [sequences, queries, heads, head size]."""
    sequences, queries, heads, _ = q.shape
    step = max(1, _MAX_SCORES // (sequences * heads * k.shape[2]))
    results, log_masses = [], []
    for first in range(0, queries, step):
        grouped = q[:, first : first + step].unflatten(2, (k.shape[1], -1))
        scores = torch.einsum("sqhgd,shkd->shgqk", grouped, k)
        if score_cap:
            scores = scores.div_(score_cap).tanh_().mul_(score_cap)
        if mask is not None:
            scores += mask[:, :, None, first : first + step]
        log_mass = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            log_mass = log_mass.logaddexp(sinks.view(k.shape[1], -1, 1, 1))
        results.append(torch.einsum("shgqk,shkd->sqhgd", scores.sub_(log_mass).exp_(), v).flatten(2, 3))
        log_masses.append(log_mass.flatten(1, 2).transpose(1, 2))
    return torch.cat(results, 1), torch.cat(log_masses, 1)
