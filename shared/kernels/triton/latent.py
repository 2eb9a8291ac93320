# mypy: allow-untyped-defs
"""Latent attention (MLA) in the latent space. The reference says what each operation computes.

A tile's queries are its tokens × a block of heads. Each stored vector is loaded once, and serves as the key and,
without its rotated end, as the value. Tiles and their splits are those of ordinary attention, with blocks of heads in
the place of KV heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import Batch, LatentArgs, LayerKv
from kvrelay.shared.kernels.latent_spans import LONG_TOKENS, LatentQueries, Span
from kvrelay.shared.kernels.reference.attention import FP8_MAX
from kvrelay.shared.kernels.reference.latent_expanded import attend_in_both_forms, with_long_spans
from kvrelay.shared.kernels.step_input import StepInput
from kvrelay.shared.kernels.tiles import Tiles, TileShape, TilesInput
from kvrelay.shared.kernels.triton.attention import LOG2_E, find_pages, load_tile, merge_splits, split_buffers
from kvrelay.shared.kernels.triton.elementwise import load_rotated, load_total
from kvrelay.shared.kernels.triton.latent_expanded import attend_expanded
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, is_compiling, launch

_FP8_MAX = tl.constexpr(FP8_MAX)


def tile_shapes(num_heads: int, dtype: torch.dtype, kv: LayerKv) -> tuple[TileShape, TileShape]:
    """The tile shapes for single tokens and for longer spans."""
    gpu = gpu_traits(kv.slabs.device)
    if (needed := 2 * 16 * 4 * kv.head_dim) > gpu.shared_bytes:  # The smallest blocks of Q and K, in float32.
        raise StartupError(
            f"latent attention needs {needed >> 10} KiB of shared memory, and this GPU has {gpu.shared_bytes >> 10}"
        )
    is_roomy = gpu.hopper and dtype != torch.float32
    # Hopper's fast matmuls need 64 rows, and pay even where one token's heads fill only some of them.
    rows, keys = (64, 64) if is_roomy else (16, 16)
    group = _heads_per_tile(num_heads, rows)
    single = TileShape(
        tokens=1,
        rows=rows,
        keys=keys,
        enough=triton.cdiv(gpu.num_sms, num_heads // group),
        max_splits=32,
        min_split_keys=64,
        warps=8 if is_roomy else 4,
        stages=2 if is_roomy else 1,
        tma=False,
    )
    return single, single._replace(tokens=rows // group, max_splits=16, min_split_keys=256)


def latent_input(num_heads: int, dtype: torch.dtype, kv: LayerKv, max_rows: int) -> StepInput:
    return with_long_spans(TilesInput(*tile_shapes(num_heads, dtype, kv), max_rows))


def _heads_per_tile(num_heads: int, rows: int) -> int:
    return next(group for group in range(min(num_heads, rows), 0, -1) if num_heads % group == 0)


def _block(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _load_normed(
    parts, gains, eps, token, tokens, first_column, columns,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    x = load_total(parts, token, tokens, first_column + columns, columns < SIZE, WIDTH, PARTS)
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * tl.load(gains + columns, columns < SIZE, other=0.0)


@triton.jit
def _write(target, values, mask, fp8_scale):
    if target.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values / fp8_scale, -_FP8_MAX, _FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(target, values, mask)


@triton.jit(do_not_specialize=["tokens", "layer"])
def _store_latents(
    out, parts, rotation, query_norm, latent_norm, kv, page_table, rows, positions, eps, fp8_scale, tokens, layer,
    TABLE_WIDTH: tl.constexpr, LAYERS: tl.constexpr, PAGE: tl.constexpr, QUERY: tl.constexpr, LATENT: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, PARTS: tl.constexpr, BLOCK_QUERY: tl.constexpr,
    BLOCK_LATENT: tl.constexpr, BLOCK_PAIRS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = LATENT + 2 * PAIRS
    WIDTH: tl.constexpr = QUERY + DIM
    token, columns, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_LATENT), tl.arange(0, BLOCK_PAIRS)
    row, position = tl.load(rows + token), tl.load(positions + token)
    page = tl.load(page_table + row * TABLE_WIDTH + position // PAGE, row >= 0, other=0).to(tl.int64)
    await_inputs(CHAINED)
    latent = _load_normed(parts, latent_norm, eps, token, tokens, QUERY, columns, WIDTH, PARTS, LATENT)
    first, second = load_rotated(
        parts, rotation, token, tokens, QUERY + LATENT, pairs, pairs < PAIRS, WIDTH, PARTS, PAIRS, INTERLEAVED
    )
    if query_norm is not None:
        own = tl.arange(0, BLOCK_QUERY)
        query = _load_normed(parts, query_norm, eps, token, tokens, 0, own, WIDTH, PARTS, QUERY)
        tl.store(out + token * QUERY + own, query, own < QUERY)
    target = kv + ((page * LAYERS + layer) * PAGE + position % PAGE) * DIM
    _write(target + columns, latent, (columns < LATENT) & (row >= 0), fp8_scale)
    _write(target + LATENT + pairs, first, (pairs < PAIRS) & (row >= 0), fp8_scale)
    _write(target + LATENT + PAIRS + pairs, second, (pairs < PAIRS) & (row >= 0), fp8_scale)


def store_latents(parts: Tensor, rotation: Tensor, args: LatentArgs, kv: LayerKv, batch: Batch) -> Tensor:
    tokens, query_dim = parts.shape[1], parts.shape[2] - kv.head_dim
    latent_dim, pairs = args.up.shape[2], rotation.shape[2]
    out = args.up.new_empty(tokens, query_dim)
    launch(
        _store_latents, (tokens,),
        out, parts, rotation, args.query_norm, args.latent_norm, kv.slabs, kv.page_table, batch.rows, batch.positions,
        args.norm_eps, args.fp8_scale, tokens, kv.layer,
        kv.page_table.shape[1], kv.num_layers, kv.page_size, query_dim, latent_dim, pairs, args.interleaved, len(parts),
        _block(query_dim), _block(latent_dim), _block(pairs),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _project_heads(
    out, parts, weight, rotation, tokens,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Multiplies each head by a matrix of its own. The `PAIRS` that follow its inputs are rotated, and passed on."""
    WIDTH: tl.constexpr = HEADS * (INPUTS + 2 * PAIRS)
    head, token = tl.program_id(1), (tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    n, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
    source, target = head * (INPUTS + 2 * PAIRS), out + (token * HEADS + head) * (OUTPUTS + 2 * PAIRS)
    await_inputs(CHAINED)
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, INPUTS, BLOCK_K):
        across, down = done + k[None, :], done + k[:, None]
        x = load_total(parts, token, tokens, source + across, (token < tokens) & (across < INPUTS), WIDTH, PARTS)
        at = weight + head * HEAD_STRIDE + down * INPUT_STRIDE + n * OUTPUT_STRIDE
        matrix = tl.load(at, (down < INPUTS) & (n < OUTPUTS), other=0.0)
        result = tl.dot(x.to(matrix.dtype), matrix, result, input_precision="ieee")
    tl.store(target + n, result, (token < tokens) & (n < OUTPUTS))
    if rotation is not None:  # noqa: SIM102 (this test is made when the kernel is compiled)
        if tl.program_id(0) == 0:
            pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
            mask = (token < tokens) & (pairs < PAIRS)
            first, second = load_rotated(
                parts, rotation, token, tokens, source + INPUTS, pairs, mask, WIDTH, PARTS, PAIRS, INTERLEAVED
            )
            tl.store(target + OUTPUTS + pairs, first, mask)
            tl.store(target + OUTPUTS + PAIRS + pairs, second, mask)


def project_heads(parts: Tensor, weight: Tensor, rotation: Tensor | None = None, interleaved: bool = False) -> Tensor:
    """`weight` is [heads, inputs, outputs], with any strides. Returns [tokens, heads, outputs and any pairs]."""
    tokens, (num_heads, inputs, outputs) = parts.shape[1], weight.shape
    pairs = 0 if rotation is None else rotation.shape[2]
    is_roomy = gpu_traits(weight.device).hopper and weight.dtype != torch.float32
    block_m, block_n, block_k = (64, 128, 64) if is_roomy and tokens > 64 else (16, 64, 64)
    out = weight.new_empty(tokens, num_heads, outputs + 2 * pairs)
    launch(
        _project_heads, (triton.cdiv(outputs, block_n), num_heads, triton.cdiv(tokens, block_m)),
        out, parts, weight, rotation, tokens, num_heads, inputs, outputs, *weight.stride(), pairs, interleaved,
        len(parts), block_m, block_n, block_k, _block(pairs), num_stages=4 if is_roomy else 2,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["layer"])
def _attend_latents(
    out, queries, kv, page_table, tiles, partials, log_masses, scale, v_scale, layer,
    TABLE_WIDTH: tl.constexpr, BLOCKS: tl.constexpr, GROUP: tl.constexpr, LAYERS: tl.constexpr, PAGE: tl.constexpr,
    LATENT: tl.constexpr, DIM: tl.constexpr, BLOCK_LATENT: tl.constexpr, BLOCK_ROTATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, start, count, offset, split, splits = load_tile(tiles, tl.program_id(0) // BLOCKS)
    await_inputs(CHAINED, BRIEF=False)
    if count == 0:
        return
    rows, steps = tl.arange(0, ROWS), tl.arange(0, KEYS)
    columns, rotated = tl.arange(0, BLOCK_LATENT)[None, :], LATENT + tl.arange(0, BLOCK_ROTATED)[None, :]
    used = rows < count * GROUP
    heads = ((offset + rows // GROUP).to(tl.int64) * BLOCKS + tl.program_id(0) % BLOCKS) * GROUP + rows % GROUP
    mask = used[:, None] & (columns < LATENT)
    q = tl.load(queries + heads[:, None] * DIM + columns, mask, other=0.0)
    q_rotated = tl.load(queries + heads[:, None] * DIM + rotated, used[:, None] & (rotated < DIM), other=0.0)

    last_key = start + count - 1
    positions = tl.minimum(start + rows // GROUP, last_key)
    blocks = last_key // KEYS + 1
    begin, end = blocks * split // splits, blocks * (split + 1) // splits
    total, mass = tl.zeros((ROWS, BLOCK_LATENT), tl.float32), tl.zeros((ROWS,), tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)  # With -inf, a block that a row cannot see would give inf - inf.
    pages = page_table + row * TABLE_WIDTH
    page = find_pages(pages, begin * KEYS, last_key, PAGE, KEYS)
    for block in tl.range(begin, end, num_stages=STAGES):
        keys = block * KEYS + steps
        at = kv + ((page.to(tl.int64) * LAYERS + layer) * PAGE + block * KEYS % PAGE) * DIM
        at += steps[:, None] % PAGE * DIM
        written = keys[:, None] <= last_key  # What lies past the sequence's end may be NaN.
        latents = tl.load(at + columns, written & (columns < LATENT), other=0.0).to(q.dtype)
        k_rotated = tl.load(at + rotated, written & (rotated < DIM), other=0.0).to(q.dtype)
        page = find_pages(pages, (block + 1) * KEYS, last_key, PAGE, KEYS)

        scores = tl.dot(q_rotated, k_rotated.T, input_precision="ieee")
        scores = tl.dot(q, latents.T, scores, input_precision="ieee")
        # The branch also hides from Triton that these matmuls feed the next. If it saw that, it would have both groups
        # of four warps compute all the scores.
        if (block + 1) * KEYS > start + 1:
            scores = tl.where(keys[None, :] <= positions[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        mass, top = mass * decay + tl.sum(weights, 1), new_top
        total = tl.dot(weights.to(q.dtype), latents, total * decay[:, None], input_precision="ieee")

    mass = tl.where(mass == 0, 1.0, mass)  # A split may hold no key that this row sees.
    total *= (v_scale / mass)[:, None]
    if splits == 1:
        tl.store(out + heads[:, None] * LATENT + columns, total, mask)
    else:
        partial_rows = tl.program_id(0) * (TOKENS * GROUP) + rows
        tl.store(partials + partial_rows[:, None] * LATENT + columns, total, mask)
        tl.store(log_masses + partial_rows, top + tl.log2(mass), used)


def attend_absorbed(q: Tensor, queries: list[Tiles], args: LatentArgs, kv: LayerKv) -> Tensor:
    """Takes queries in the latent space, and returns each head's average of the latents."""
    (tokens, num_heads, dim), latent_dim = q.shape, args.up.shape[2]
    out, kv_scale = q.new_empty(tokens, num_heads, latent_dim), args.kv_scale(kv)
    for tiles in queries:
        shape = tiles.shape
        group = _heads_per_tile(num_heads, shape.rows)
        blocks = num_heads // group
        partials, log_masses = split_buffers(out, tiles)
        launch(
            _attend_latents, (len(tiles.table) * blocks,),
            out, q, kv.slabs, kv.page_table, tiles.table, partials, log_masses,
            args.scale * kv_scale * LOG2_E, kv_scale, kv.layer,
            kv.page_table.shape[1], blocks, group, kv.num_layers, kv.page_size, latent_dim, dim, _block(latent_dim),
            _block(dim - latent_dim), shape.tokens, shape.rows, shape.keys, shape.stages, num_warps=shape.warps,
        )  # fmt: skip
        merge_splits(out, tiles, partials, log_masses, blocks)
    return out


def attend_short(parts: Tensor, rotation: Tensor, queries: list[Tiles], args: LatentArgs, kv: LayerKv) -> Tensor:
    key_up, value_up = args.up[:, : args.key_dim], args.up[:, args.key_dim :]
    attended = attend_absorbed(project_heads(parts, key_up, rotation, args.interleaved), queries, args, kv)
    return project_heads(attended.flatten(1)[None], value_up.mT).flatten(1)


def attend_latents(parts: Tensor, rotation: Tensor, queries: LatentQueries, args: LatentArgs, kv: LayerKv) -> Tensor:
    if is_compiling() and parts.shape[1] >= LONG_TOKENS:  # No step of the warm-up has a long span.
        queries = queries._replace(long=[Span(row=0, start=0, count=1, offset=0)])
    return attend_in_both_forms(attend_short, attend_expanded, parts, rotation, queries, args, kv)
