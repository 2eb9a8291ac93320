"""Checks of each Triton kernel against the reference. They run in Triton's interpreter, and again on a GPU."""

import dataclasses

import numpy as np
import pytest
import torch
import triton

from kvrelay.shared.kernels.batch import PADDING_ROW, AttentionArgs, Batch, LayerKv, Update
from kvrelay.shared.kernels.reference import kernels as reference
from kvrelay.shared.kernels.reference.attention import Queries
from kvrelay.shared.kernels.spans import NO_PREFIXES, Prefixes, Spans, ranges
from kvrelay.shared.kernels.tiles import Tiles, count_split, cut_both
from kvrelay.shared.kernels.triton import kernels as cuda
from kvrelay.shared.kernels.triton.attention import persistent_shape, tile_shapes

FP8 = torch.float8_e4m3fn
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_close(found, expected, tolerance):
    """Row by row, so that one wrong token cannot hide among many right ones. NaN never passes."""
    found, expected = found.float().flatten(1), expected.float().flatten(1)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def randn(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype)


def make_batch(device, spans, kv_heads, page_size, head_dim, kv_dtype, spare_pages=3, window=0, parts=2):
    """A batch of (start, count) spans. The KV that they can see is random, at the pool's end, and all else is NaN."""
    torch.manual_seed(0)
    starts, counts = np.array(spans).T
    spans = Spans(np.arange(len(counts))[::-1].copy(), starts, counts, counts.cumsum() - counts)
    needed = -(-(starts + counts) // page_size)
    shape = (needed.sum() + spare_pages, kv_heads, 2, parts, page_size, head_dim)
    kv = torch.full(shape, torch.nan, dtype=kv_dtype, device=device)
    table = torch.zeros(len(counts), needed.max() + 1, dtype=torch.int32, device=device)
    pages = (torch.randperm(needed.sum()) + spare_pages).to(device).split(needed.tolist())
    for row, start, length, own in zip(spans.rows, starts, starts + counts, pages, strict=True):
        table[row, : len(own)] = own
        at = torch.arange(max(0, start - window + 1) if window else 0, length, device=device)
        kv[own[at // page_size], :, 1, :, at % page_size] = randn(device, kv_dtype, len(at), kv_heads, parts, head_dim)
    columns = (np.arange(counts.sum()) % 7 - 1, ranges(starts, counts), spans.rows.repeat(counts))
    tensors = [torch.tensor(column, dtype=torch.int32, device=device) for column in columns]
    last_tokens = torch.arange(len(counts), dtype=torch.int32, device=device) + 7
    named = dict(zip(("token_ids", "positions", "rows"), tensors, strict=True))
    return spans, Batch(**named, outputs=None, last_tokens=last_tokens, kv=[LayerKv(kv, table, 1)], inputs={})


def share_prefixes(spans, kv, groups):
    """Gives each group of (first span, spans, tokens) its first member's leading pages."""
    for first, count, length in groups:
        rows, pages = spans.rows[first : first + count].tolist(), length // kv.page_size
        kv.page_table[rows, :pages] = kv.page_table[rows[0], :pages].clone()
    return Prefixes(*np.array(groups).T) if groups else NO_PREFIXES


def make_tiles(device, spans, shapes, prefixes=NO_PREFIXES):
    """The `queries` of those spans, in these two shapes of tile."""
    queries = []
    for shape, used in zip(shapes, cut_both(spans, prefixes, *shapes), strict=True):
        tiles = np.pad(used, ((0, 1), (0, 0)))  # with an unused tile, as in a graph
        queries.append(Tiles(shape, torch.from_numpy(tiles).to(device), count_split(tiles)))
    return queries


def check_embed_and_rotations(device, dtype):
    _, batch = make_batch(device, [(4000, 9), (0, 1), (17, 8)], 1, 64, 16, dtype)
    table = randn(device, dtype, 12, 96)
    assert_close(cuda.embed(table, 3.0, batch), reference.embed(table, 3.0, batch), TOLERANCE[dtype])
    arguments = (batch.positions * 30, torch.logspace(0, -5, 40, device=device), 1.2)
    assert_close(cuda.rotations(*arguments), reference.rotations(*arguments), 1e-5)


def check_add_norm(device, dtype, num_parts, normed):
    torch.manual_seed(0)
    parts = randn(device, torch.float32, num_parts, 5, 576) if num_parts else None
    weight, parts_norm = randn(device, torch.float32, 2, 576)
    residual = randn(device, dtype, 5, 576)
    expected_residual = residual.float().clone()
    arguments = (Update(parts, parts_norm if normed else None, 0.7) if num_parts else None, weight, 0.01)
    assert_close(
        cuda.add_norm(residual, *arguments), reference.add_norm(expected_residual, *arguments), TOLERANCE[dtype]
    )
    assert_close(residual, expected_residual, TOLERANCE[dtype])


def check_projections(device, dtype, tokens, outputs, inputs, activation, biased):
    torch.manual_seed(0)
    x, weight = randn(device, dtype, tokens, inputs), randn(device, dtype, outputs, inputs) / inputs**0.5
    bias = randn(device, dtype, outputs) if biased else None
    exact = reference.linear(x.float(), weight.float(), bias.float() if biased else None)
    parts = cuda.linear(x, weight, bias)
    assert_close(parts.sum(0), exact[0], TOLERANCE[dtype])
    expected = reference.gate(exact, activation, torch.float32)
    assert_close(cuda.gate(parts, activation, dtype), expected, TOLERANCE[dtype])
    assert_close(cuda.gated_linear(x, weight, bias, activation), expected, TOLERANCE[dtype])


def check_rotate_and_store(device, dtype, kv_dtype, head_dim, normed, spare_pages=3, *, pairs=None, gated=False):
    """`pairs` of each head are rotated: by default, all."""
    _, batch = make_batch(device, [(14, 5), (0, 1), (40, 2)], 3, 16, head_dim, kv_dtype, spare_pages)
    parts = randn(device, torch.float32, 2, 8, ((30 if gated else 15) + 2 * 3) * head_dim)
    rotation = None if pairs == 0 else randn(device, torch.float32, 8, 2, pairs or head_dim // 2)
    q_norm, k_norm = randn(device, torch.float32, 2, head_dim) if normed else (None, None)
    scales = 0.5, 0.005  # V saturates in fp8
    args = AttentionArgs(scale=1.0, q_norm=q_norm, k_norm=k_norm, norm_eps=0.01, has_gates=gated, fp8_scales=scales)
    [kv] = batch.kv
    real_kv = LayerKv(kv.slabs.clone(), kv.page_table, kv.layer)
    real = dataclasses.replace(batch, rows=batch.rows[:-1].clone(), positions=batch.positions[:-1])
    batch.rows[-1] = PADDING_ROW
    found = cuda.rotate_and_store(parts, rotation, args, kv, batch, dtype)
    if gated:
        arguments = (found.flatten(1), parts, head_dim)
        assert_close(cuda.gate_heads(*arguments), reference.gate_heads(*arguments), TOLERANCE[dtype])
    real_rotation = None if rotation is None else rotation[:-1]
    expected = reference.rotate_and_store(parts[:, :-1], real_rotation, args, real_kv, real, dtype)
    assert_close(found[:-1], expected, TOLERANCE[dtype])
    assert kv.slabs[:3].float().isnan().all()
    found, expected = (each.slabs[spare_pages:].float() for each in (kv, real_kv))
    assert torch.equal(found.isnan(), expected.isnan())
    assert_close(found.nan_to_num(), expected.nan_to_num(), 0.05 if kv_dtype == FP8 else TOLERANCE[dtype])


def check_attention(
    device, dtype, spans, *, kv_dtype=None, group=4, head_dim=32, page_size=64, window=0, spare_pages=3, sinks=False,
    score_cap=0.0, groups=(),
):  # fmt: skip
    """Checks each kernel that serves the case. Returns how many tiles the general one split."""
    spans, batch = make_batch(device, spans, 2, page_size, head_dim, kv_dtype or dtype, spare_pages, window)
    [kv] = batch.kv
    q = randn(device, dtype, len(batch.rows), 2 * group, head_dim)
    sinks = 3 * randn(device, torch.float32, 2 * group) if sinks else None
    args = AttentionArgs(
        scale=2 * head_dim**-0.5, window=window, sinks=sinks, score_cap=score_cap, fp8_scales=(0.5, 3.0)
    )
    prefixes = share_prefixes(spans, kv, groups)
    expected = reference.attend(q.float(), Queries(spans), args, kv)
    for first, count, length in groups:  # Only a group's first member may lead to its prefix.
        kv.page_table[spans.rows[first + 1 : first + count].tolist(), : length // 128 * 128 // page_size] = 0
    if groups:
        assert_close(reference.attend(q.float(), Queries(spans, prefixes), args, kv), expected, 1e-5)
    single, span = tile_shapes(group, dtype, kv, window)
    persistent = None if window else persistent_shape(span, group, dtype, kv)
    for shape in (persistent, span) if persistent else (span,):
        queries = make_tiles(device, spans, (single, shape), prefixes)
        found = cuda.attend(q, queries, args, kv)
        assert_close(found, expected, TOLERANCE[dtype])
        found.fill_(torch.nan)  # The next result may get this memory.
    return [tiles.num_split for tiles in queries]


RAGGED = [(0, 1), (63, 1), (64, 1), (200, 1), (0, 70), (130, 37), (62, 3)]
ATTENTION_CASES = {
    "plain": {},
    "small pages": {"page_size": 4},
    "large pages": {"page_size": 256},
    "window": {"window": 100},
    "long window": {"window": 1024, "group": 2, "head_dim": 256},
    "tiny window": {"window": 5, "page_size": 16},
    "odd sizes": {"group": 7, "head_dim": 80},
    "no groups": {"group": 1, "head_dim": 256},
    "largest heads": {"group": 8, "head_dim": 512},
    "one token a tile": {"group": 40},
    "fp8": {"kv_dtype": FP8},
    "sinks": {"sinks": True, "window": 128, "group": 8, "head_dim": 64},
    "sinks without a window": {"sinks": True, "group": 8, "head_dim": 64},
    "capped scores": {"score_cap": 2.0, "kv_dtype": FP8},
}
# Decoding tokens in two groups and in none, and a prompt. One suffix is only the token itself.
GROUPED = [(384, 1), (520, 1), (5, 1), (200, 1), (192, 1), (60, 9)]
GROUPS = [(0, 2, 384), (3, 2, 192)]
SHARING_CASES = ["plain", "small pages", "odd sizes", "fp8", "capped scores", "sinks without a window"]


def forbid_compiling_and_waiting(stepper, monkeypatch):
    """From now on, a step fails the test if it compiles a kernel or waits for the GPU."""
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: pytest.fail(f"compiled {call['repr']}"))
    run = stepper.forward.run

    def run_without_waiting(plan):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(stepper.forward, "run", run_without_waiting)
