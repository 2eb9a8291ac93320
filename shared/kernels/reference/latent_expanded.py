"""Latent attention for a long span, by torch's fused attention over keys and values made for the occasion."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvrelay.shared.kernels.batch import EXPANDED_KEYS, LatentArgs, LayerKv
from kvrelay.shared.kernels.latent_spans import LatentInput, LatentQueries, Span
from kvrelay.shared.kernels.reference.attention import rotate
from kvrelay.shared.kernels.reference.decoder import sum_parts
from kvrelay.shared.kernels.step_input import StepInput

_CPU_QUERIES = 256  # On the CPU torch makes the whole mask, so a span attends in parts.
# Not cuDNN, which would compile a kernel for each new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def with_long_spans(short: StepInput) -> StepInput:
    """The input of `attend_in_both_forms`, from that of the kernel for the latent space."""
    importlib.import_module("torch.nn.attention.bias")  # This takes a second, which no step should wait for.
    return LatentInput(short)


def attend_in_both_forms(
    attend_short: Callable[[Tensor, Tensor, Any, LatentArgs, LayerKv], Tensor],
    attend_long: Callable[[Tensor, Tensor, Tensor, Span, LatentArgs, LayerKv], None],
    parts: Tensor,
    rotation: Tensor,
    queries: LatentQueries,
    args: LatentArgs,
    kv: LayerKv,
) -> Tensor:
    if queries.short is None:
        out = args.up.new_empty(parts.shape[1], len(args.up) * (args.up.shape[1] - args.key_dim))
    else:
        out = attend_short(parts, rotation, queries.short, args, kv)
    for span in queries.long:
        attend_long(out, parts, rotation, span, args, kv)
    return out


def expand(span: Span, args: LatentArgs, kv: LayerKv) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields some heads at a time, their K and V as [keys, heads, size], and the rotated K that all heads share."""
    num_keys, (num_heads, _, latent_dim) = span.start + span.count, args.up.shape
    pages = kv.page_table[span.row, : -(-num_keys // kv.page_size)]
    stored = kv.slabs[pages, 0, kv.layer, 0].flatten(0, 1)[:num_keys].to(args.up.dtype)
    if args.kv_scale(kv) != 1:
        stored *= args.kv_scale(kv)
    latents, rotated_keys = stored.tensor_split([latent_dim], 1)
    step = max(1, num_heads * EXPANDED_KEYS // num_keys)
    for heads in (slice(first, first + step) for first in range(0, num_heads, step)):
        up = args.up[heads]
        yield heads, F.linear(latents, up.flatten(0, 1)).unflatten(1, up.shape[:2]), rotated_keys


def attend_expanded(out: Tensor, parts: Tensor, rotation: Tensor, span: Span, args: LatentArgs, kv: LayerKv) -> None:
    """Fills the span's tokens of `out`, which is [tokens, heads × a value's size]. `parts` holds all tokens' Q."""
    tokens = slice(span.offset, span.offset + span.count)
    q = torch.cat(rotate_queries(parts[:, tokens], rotation[tokens], args), -1)
    results = out[tokens].unflatten(1, (len(args.up), -1))
    for heads, expanded, rotated_keys in expand(span, args, kv):
        k, v = expanded.tensor_split([args.key_dim], 2)
        k = torch.cat((k, rotated_keys[:, None].expand(-1, k.shape[1], -1)), -1)
        _attend(results[:, heads], q[:, heads], k, v, args.scale)


def rotate_queries(parts: Tensor, rotation: Tensor, args: LatentArgs) -> tuple[Tensor, Tensor]:
    """The dimensions of Q that do not turn, and those that do. Both are [tokens, heads, size]."""
    q = sum_parts(parts).to(args.up.dtype).unflatten(1, (len(args.up), -1))
    return q[..., : args.key_dim], rotate_pairs(q[..., args.key_dim :], rotation, args)


def rotate_pairs(x: Tensor, rotation: Tensor, args: LatentArgs) -> Tensor:
    first, second = (x[..., 0::2], x[..., 1::2]) if args.interleaved else x.chunk(2, -1)
    return rotate(first, second, rotation).to(x.dtype)


def _attend(out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
    """All are [tokens, heads, size], and the last query sees all keys."""
    from torch.nn.attention.bias import causal_lower_right  # Other models are spared the import.

    size = max(q.shape[2], v.shape[2])  # The fused kernels want one size for all three.
    q, k, v = (F.pad(x, (0, size - x.shape[2])) if x.shape[2] < size else x for x in (q, k, v))
    step = len(q) if q.is_cuda else _CPU_QUERIES
    with sdpa_kernel(_BACKENDS):
        for first in range(0, len(q), step):
            queries = q[first : first + step]
            num_keys = len(k) - len(q) + first + len(queries)
            mask = causal_lower_right(len(queries), num_keys)
            queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, k[:num_keys], v[:num_keys]))
            result = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            out[first : first + step] = result[0, ..., : out.shape[2]].transpose(0, 1)
