# mypy: allow-untyped-defs
"""Causal attention over pages, for decoding and prefill alike.

A tile's queries are its tokens × the heads that share one KV head, so K and V are read once for all of them. Tiles
whose keys are split write partial results, which a second kernel merges.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.shared.kernels.batch import Attention, Batch
from kvrelay.shared.kernels.tiles import TILE_FIELDS, Tiles, TileShape
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch

_FIELDS = tl.constexpr(TILE_FIELDS)
_LOG2_E = 1.4426950408889634  # scores are kept in base 2, the base of the hardware's exponential


def tile_shapes(group: int, dtype: torch.dtype, kv: Tensor) -> tuple[TileShape, TileShape]:
    """For single tokens, and for longer spans. `group` heads share each KV head."""
    _, kv_heads, _, _, page_size, head_dim = kv.shape
    num_sms, hopper, _ = gpu_traits(kv.device)
    roomy = hopper and dtype.itemsize * head_dim <= 256 and dtype != torch.float32
    least_rows = max(16, triton.next_power_of_2(group))
    keys = 64 if roomy else 32
    rows = max(least_rows, 32 if dtype == torch.float32 else 64)
    tma = roomy and page_size >= keys and head_dim % 16 == 0
    stages = 3 if hopper and dtype != torch.float32 else 2
    single = TileShape(1, least_rows, keys, -(-4 * num_sms // kv_heads), 32, 64, 4, stages, False)
    if roomy and kv.dtype.itemsize == 1:  # the same bytes a turn
        single = single._replace(keys=128, min_split_keys=128, stages=2)
    span = TileShape(rows // group, rows, keys, -(-(1 + roomy) * num_sms // kv_heads), 16, 256, 4, stages, tma)
    return single, span


@triton.jit
def _load_tile(tiles, index):
    at = tiles + index * _FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def _find_pages(pages, first_key, last_key, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """The page of a block of keys, or of each key if pages are smaller than blocks."""
    if PAGE >= KEYS:
        return tl.load(pages + tl.minimum(first_key, last_key) // PAGE)
    else:
        return tl.load(pages + tl.minimum(first_key + tl.arange(0, KEYS)[:, None], last_key) // PAGE)


@triton.jit
def _scan(
    total, top, mass, q, positions, begin, end, kv, kv_tiles, pages, slab, last_key, scale,
    WINDOW: tl.constexpr, PAGE_VECTORS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Folds blocks `begin` to `end` into a running softmax: its weighted `total`, `top` score and `mass`."""
    steps, columns = tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    # Pages are looked up a turn early: a load whose address needs another load is pipelined only half as deep.
    page = _find_pages(pages, begin * KEYS, last_key, PAGE, KEYS)
    for block in tl.range(begin, end, num_stages=STAGES):
        first_key = block * KEYS
        if kv_tiles is not None and not MASKED:
            vector = page * PAGE_VECTORS + slab + first_key % PAGE
            k, v = kv_tiles.load([vector, 0]), kv_tiles.load([vector + PAGE, 0])
        else:
            at = kv + (page.to(tl.int64) * PAGE_VECTORS + slab + first_key % PAGE) * DIM
            at += steps[:, None] % PAGE * DIM + columns
            written = columns < DIM
            if MASKED:  # slots past the sequence's end may hold NaN, and 0 × NaN is NaN
                written &= first_key + steps[:, None] <= last_key
            k, v = tl.load(at, written, other=0.0), tl.load(at + PAGE * DIM, written, other=0.0)
        page = _find_pages(pages, first_key + KEYS, last_key, PAGE, KEYS)

        scores = tl.dot(q, k.to(q.dtype).T, input_precision="ieee")
        if MASKED:
            distance = positions[:, None] - (first_key + steps[None, :])
            scores = tl.where(distance >= 0, scores, -float("inf"))
            if WINDOW:
                scores = tl.where(distance < WINDOW, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        mass, top = mass * decay + tl.sum(weights, 1), new_top
        total = tl.dot(weights.to(q.dtype), v.to(q.dtype), total * decay[:, None], input_precision="ieee")
    return total, top, mass


@triton.jit(do_not_specialize=["layer"])
def _attend(
    out, queries, kv, kv_tiles, page_table, tiles, partials, log_masses, scale, v_scale, layer,
    WINDOW: tl.constexpr, TABLE_WIDTH: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LAYERS: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % KV_HEADS
    row, start, count, offset, split, splits = _load_tile(tiles, tl.program_id(0) // KV_HEADS)
    await_inputs(CHAINED, BRIEF=False)
    if count == 0:
        return
    rows, columns = tl.arange(0, ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    used = rows < count * GROUP
    mask = used[:, None] & (columns < DIM)
    place = (((offset + rows // GROUP).to(tl.int64) * KV_HEADS + head) * GROUP + rows % GROUP)[:, None] * DIM + columns
    q = tl.load(queries + place, mask, other=0.0)

    last_key = start + count - 1
    positions = tl.minimum(start + rows // GROUP, last_key)
    first_block = tl.maximum(start - WINDOW + 1, 0) // KEYS if WINDOW else 0
    blocks = last_key // KEYS + 1 - first_block
    begin, end = first_block + blocks * split // splits, first_block + blocks * (split + 1) // splits

    total, mass = tl.zeros((ROWS, BLOCK_DIM), tl.float32), tl.zeros((ROWS,), tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)  # finite, or a block that a row cannot see would give inf - inf
    pages, slab = page_table + row * TABLE_WIDTH, (head * LAYERS + layer) * 2 * PAGE
    PAGE_VECTORS: tl.constexpr = KV_HEADS * LAYERS * 2 * PAGE
    if TOKENS > 1:  # bound by arithmetic, so the blocks that every row sees whole skip the masks
        if WINDOW:
            edge = tl.minimum(tl.maximum(tl.cdiv(tl.maximum(last_key - WINDOW + 1, 0), KEYS), begin), end)
            total, top, mass = _scan(
                total, top, mass, q, positions, begin, edge, kv, kv_tiles, pages, slab, last_key, scale,
                WINDOW, PAGE_VECTORS, PAGE, DIM, KEYS, True, 1,
            )  # fmt: skip
            begin = edge
        edge = tl.minimum(tl.maximum((start + 1) // KEYS, begin), end)
        total, top, mass = _scan(
            total, top, mass, q, positions, begin, edge, kv, kv_tiles, pages, slab, last_key, scale,
            WINDOW, PAGE_VECTORS, PAGE, DIM, KEYS, False, STAGES,
        )  # fmt: skip
        begin = edge
    total, top, mass = _scan(
        total, top, mass, q, positions, begin, end, kv, kv_tiles, pages, slab, last_key, scale,
        WINDOW, PAGE_VECTORS, PAGE, DIM, KEYS, True, 1 if TOKENS > 1 else STAGES,
    )  # fmt: skip

    mass = tl.where(mass == 0, 1.0, mass)  # a split may hold no key that this row sees
    total *= (v_scale / mass)[:, None]
    if splits == 1:
        tl.store(out + place, total, mask)
    else:
        slots = tl.program_id(0) * (TOKENS * GROUP) + rows
        tl.store(partials + slots[:, None] * DIM + columns, total, mask)
        tl.store(log_masses + slots, top + tl.log2(mass), used)


@triton.jit
def _merge(
    out, tiles, partials, log_masses,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, TOKENS: tl.constexpr,
    MAX_SPLITS: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Averages splits by their masses. The programs of a tile's splits share its rows out among them."""
    head, tile = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    _, _, count, offset, split, splits = _load_tile(tiles, tile)
    await_inputs(CHAINED)
    if splits <= 1:
        return
    others, columns = tl.arange(0, MAX_SPLITS)[None, :, None], tl.arange(0, BLOCK_DIM)[None, None, :]
    for first in range((tl.program_id(1) * splits + split) * ROWS, count * GROUP, tl.num_programs(1) * splits * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None, None]
        used = rows < count * GROUP
        slots = ((tile - split + others) * KV_HEADS + head) * (TOKENS * GROUP) + rows
        logs = tl.load(log_masses + slots, used & (others < splits), other=-1e30)
        values = tl.load(partials + slots * DIM + columns, used & (others < splits) & (columns < DIM), other=0.0)
        weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
        merged = tl.sum(values * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
        place = (((offset + rows // GROUP).to(tl.int64) * KV_HEADS + head) * GROUP + rows % GROUP) * DIM + columns
        tl.store(out + place, merged, used & (columns < DIM))


def attend(q: Tensor, queries: list[Tiles], attention: Attention, batch: Batch) -> Tensor:
    kv = batch.kv
    _, kv_heads, layers, _, page_size, head_dim = kv.shape
    group, block_dim = q.shape[1] // kv_heads, max(16, triton.next_power_of_2(head_dim))
    k_scale, v_scale = attention.kv_scales(kv)
    out = torch.empty_like(q)
    for shape, table, num_split in queries:
        slots = max(num_split, 1) * kv_heads * shape.tokens * group
        partials, log_masses = (q.new_empty(size, dtype=torch.float32) for size in (slots * head_dim, slots))
        kv_tiles = TensorDescriptor.from_tensor(kv.view(-1, head_dim), [shape.keys, block_dim]) if shape.tma else None
        launch(
            _attend, (len(table) * kv_heads,),
            out, q, kv, kv_tiles, batch.page_table, table, partials, log_masses,
            attention.scale * k_scale * _LOG2_E, v_scale, attention.layer,
            attention.window, batch.page_table.shape[1], kv_heads, group, layers, page_size, head_dim, block_dim,
            shape.tokens, shape.rows, shape.keys, shape.stages, num_warps=shape.warps,
        )  # fmt: skip
        if num_split:
            rows = 1 if shape.tokens == 1 else 4
            launch(
                _merge, (num_split * kv_heads, rows), out, table, partials, log_masses,
                kv_heads, group, head_dim, block_dim, shape.tokens, shape.max_splits, rows,
            )  # fmt: skip
    return out.flatten(1)
