"""Checks of latent attention's Triton kernels against the reference, in the interpreter and on a GPU."""

import dataclasses

import torch

from kvrelay.shared.kernels.batch import PADDING_ROW, LatentArgs, LayerKv
from kvrelay.shared.kernels.latent_spans import LatentQueries, Span
from kvrelay.shared.kernels.reference import kernels as reference
from kvrelay.shared.kernels.reference.attention import Queries
from kvrelay.shared.kernels.triton import kernels as cuda
from kvrelay.shared.kernels.triton.latent import tile_shapes
from tests.support.kernels import FP8, TOLERANCE, assert_close, make_batch, make_tiles, randn


@dataclasses.dataclass(frozen=True)
class Sizes:
    heads: int = 5
    query: int = 24
    latent: int = 48
    key: int = 24
    rope: int = 12
    value: int = 20
    interleaved: bool = True
    page: int = 64
    kv_dtype: torch.dtype | None = None


GLM = Sizes(heads=20, query=768, latent=512, key=192, rope=64, value=256)
DEEPSEEK = Sizes(heads=16, query=1536, latent=512, key=128, rope=64, value=128)  # as one of eight ranks has it


def make_layer(device, dtype, spans, sizes):
    spans, batch = make_batch(device, spans, 1, sizes.page, sizes.latent + sizes.rope, sizes.kv_dtype or dtype, parts=1)
    args = LatentArgs(
        scale=2 * (sizes.key + sizes.rope) ** -0.5,
        up=randn(device, dtype, sizes.heads, sizes.key + sizes.value, sizes.latent) / sizes.latent**0.5,
        key_dim=sizes.key,
        interleaved=sizes.interleaved,
        query_norm=randn(device, torch.float32, sizes.query) if sizes.query else None,
        latent_norm=randn(device, torch.float32, sizes.latent),
        norm_eps=0.01,
        fp8_scale=0.5,
    )
    return spans, batch, args, reference.rotations(batch.positions, torch.rand(sizes.rope // 2, device=device), 1.0)


def check_store(device, dtype, sizes):
    _, batch, args, rotation = make_layer(device, dtype, [(62, 5), (0, 1), (40, 2)], sizes)
    parts = randn(device, torch.float32, 2, 8, sizes.query + sizes.latent + sizes.rope)
    kv = batch.kv[0]
    real_kv = LayerKv(kv.slabs.clone(), kv.page_table, kv.layer)
    real = dataclasses.replace(batch, rows=batch.rows[:-1].clone(), positions=batch.positions[:-1])
    batch.rows[-1] = PADDING_ROW
    found = cuda.store_latents(parts, rotation, args, kv, batch)
    expected = reference.store_latents(parts[:, :-1], rotation[:-1], args, real_kv, real)
    if sizes.query:
        assert_close(found[:-1], expected, TOLERANCE[dtype])
    found, expected = (each.slabs.float().flatten(1) for each in (kv, real_kv))
    assert torch.equal(found.isnan(), expected.isnan())
    found, expected = (each.nan_to_num().view(1, -1) for each in (found, expected))
    assert_close(found, expected, 0.03 if sizes.kv_dtype == FP8 else TOLERANCE[dtype])


def check_attention(device, dtype, spans, sizes):
    """Checks both forms, and returns how many tiles were split. Q is rounded twice, so the tolerance is doubled."""
    spans, batch, args, rotation = make_layer(device, dtype, spans, sizes)
    kv = batch.kv[0]
    parts = randn(device, torch.float32, 2, len(rotation), sizes.heads * (sizes.key + sizes.rope)) * 0.7
    exact = dataclasses.replace(args, up=args.up.float())
    expected = reference.attend_latents(parts, rotation, LatentQueries(Queries(spans), []), exact, kv)
    queries = make_tiles(device, spans, tile_shapes(sizes.heads, dtype, kv))
    found = cuda.attend_latents(parts, rotation, LatentQueries(queries, []), args, kv)
    assert_close(found, expected, 2 * TOLERANCE[dtype])

    all_long = LatentQueries(None, list(map(Span, *(column.tolist() for column in spans))))
    found = cuda.attend_latents(parts, rotation, all_long, args, kv)
    assert_close(found, expected, 2 * TOLERANCE[dtype])
    return [tiles.num_split for tiles in queries]
