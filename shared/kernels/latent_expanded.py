"""Latent attention for a long span, with torch's fused attention over keys and values that are made for the occasion.

It serves Triton's kernels and the reference alike. Importing it takes a second, so only models that need it do.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from kvrelay.shared.kernels.batch import LayerKv
from kvrelay.shared.kernels.latent import LatentArgs
from kvrelay.shared.kernels.reference.latent import rotate_queries

_KEYS_HELD = 8192  # With a longer context than this, only some of the heads are expanded at a time.
_CPU_QUERIES = 256  # On the CPU torch makes the whole mask, so a span attends in parts.
# Not cuDNN, which would compile a kernel for each new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_expanded(
    out: Tensor, parts: Tensor, rotation: Tensor, span: tuple[int, int, int, int], args: LatentArgs, kv: LayerKv
) -> None:
    """Fills the span's tokens of `out`, which is [tokens, heads × a value's size]. `parts` holds all tokens' Q."""
    row, start, count, offset = span
    tokens, num_keys = slice(offset, offset + count), start + count
    num_heads, _, latent_dim = args.up.shape
    q = torch.cat(rotate_queries(parts[:, tokens], rotation[tokens], args), -1)
    pages = kv.page_table[row, : -(-num_keys // kv.page_size)]
    stored = kv.slabs[pages, 0, kv.layer, 0].flatten(0, 1)[:num_keys].to(out.dtype)
    if args.kv_scale(kv) != 1:
        stored *= args.kv_scale(kv)
    latents, rotated_keys = stored[:, :latent_dim], stored[:, None, latent_dim:]

    results = out[tokens].unflatten(1, (num_heads, -1))
    step = max(1, num_heads * _KEYS_HELD // num_keys)
    for heads in (slice(first, first + step) for first in range(0, num_heads, step)):
        up = args.up[heads]
        expanded = F.linear(latents, up.flatten(0, 1)).unflatten(1, up.shape[:2])
        k = torch.cat((expanded[..., : args.key_dim], rotated_keys.expand(-1, len(up), -1)), -1)
        _attend(results[:, heads], q[:, heads], k, expanded[..., args.key_dim :], args.scale)


def expanded_bytes(args: LatentArgs, head_dim: int) -> int:
    """What `attend_expanded` holds besides the queries. `head_dim` is the size of a whole head of Q."""
    num_heads, expanded_dim, latent_dim = args.up.shape
    return _KEYS_HELD * (num_heads * (expanded_dim + 2 * head_dim) + 2 * latent_dim) * args.up.element_size()


def _attend(out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
    """All are [tokens, heads, size], and the last query sees all keys."""
    size = max(q.shape[2], v.shape[2])  # The fused kernels want one size for all three.
    q, k, v = (F.pad(x, (0, size - x.shape[2])) if x.shape[2] < size else x for x in (q, k, v))
    step = len(q) if q.is_cuda else _CPU_QUERIES
    with sdpa_kernel(_BACKENDS):
        for first in range(0, len(q), step):
            queries = q[first : first + step]
            num_keys = len(k) - len(q) + first + len(queries)
            by_head = (x.transpose(0, 1)[None] for x in (queries, k[:num_keys], v[:num_keys]))
            result = F.scaled_dot_product_attention(*by_head, causal_lower_right(len(queries), num_keys), scale=scale)
            out[first : first + step] = result[0, ..., : out.shape[2]].transpose(0, 1)
