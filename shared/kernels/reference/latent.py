"""Latent attention (MLA) in plain torch, in the latent space."""

import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Batch, LatentArgs, LayerKv
from kvrelay.shared.kernels.latent_spans import LatentQueries
from kvrelay.shared.kernels.reference.attention import FP8_MAX, Queries, attend_fused, attention_input
from kvrelay.shared.kernels.reference.decoder import rms_norm, sum_parts
from kvrelay.shared.kernels.reference.latent_expanded import (
    attend_expanded,
    attend_in_both_forms,
    rotate_pairs,
    rotate_queries,
    with_long_spans,
)
from kvrelay.shared.kernels.step_input import StepInput


def store_latents(parts: Tensor, rotation: Tensor, args: LatentArgs, kv: LayerKv, batch: Batch) -> Tensor:
    down = sum_parts(parts).to(args.up.dtype)
    queries, latents, keys = down.tensor_split([-kv.head_dim, -2 * rotation.shape[2]], 1)
    latents = rms_norm(latents, args.latent_norm, args.norm_eps)
    new = torch.cat((latents, rotate_pairs(keys[:, None], rotation, args)[:, 0]), 1)
    if kv.is_fp8:
        new = (new.float() / args.fp8_scale).clamp_(-FP8_MAX, FP8_MAX).to(kv.slabs.dtype)
    slabs = kv.page_table[batch.rows, batch.positions // kv.page_size]
    kv.slabs[slabs, 0, kv.layer, 0, batch.positions % kv.page_size] = new
    return queries if args.query_norm is None else rms_norm(queries, args.query_norm, args.norm_eps)


def latent_input(num_heads: int, dtype: torch.dtype, kv: LayerKv, max_rows: int) -> StepInput:
    return with_long_spans(attention_input(num_heads, dtype, kv, max_rows))


def attend_short(parts: Tensor, rotation: Tensor, queries: Queries, args: LatentArgs, kv: LayerKv) -> Tensor:
    key_up, value_up = args.up.tensor_split([args.key_dim], 1)
    still, turned = rotate_queries(parts, rotation, args)
    q = torch.cat((torch.einsum("thk,hkl->thl", still, key_up), turned), -1)
    vectors, kv_scale = kv.slabs.view(-1, kv.head_dim)[kv.layer * kv.page_size :], args.kv_scale(kv)
    attended = torch.zeros_like(q)
    for tokens, indices, mask in queries.bundles(0, kv, q.dtype):
        stored = vectors.index_select(0, indices[0].view(-1)).view(*indices.shape[1:], kv.head_dim).to(q.dtype)
        attended[tokens] = attend_fused(q[tokens], stored, stored, mask, args.scale * kv_scale)
    return torch.einsum("thl,hvl->thv", attended[..., : value_up.shape[2]] * kv_scale, value_up).flatten(1)


def attend_latents(parts: Tensor, rotation: Tensor, queries: LatentQueries, args: LatentArgs, kv: LayerKv) -> Tensor:
    return attend_in_both_forms(attend_short, attend_expanded, parts, rotation, queries, args, kv)
