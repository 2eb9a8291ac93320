# mypy: allow-untyped-defs
"""Causal attention over pages, in which a token's result depends only on its query, its position and its keys.

Each split of the keys (see `tiles`) is a running softmax over blocks at fixed positions, and the splits are folded
together in the order of their numbers. One program does all that for a tile, or `_merge` folds what several have done,
with the same arithmetic. A block or a split of which a token sees nothing multiplies its sums by 1 and adds 0, so the
other tokens of its tile leave no trace. Fused multiply-adds are written out, and the compiler may make no others.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.shared.kernels.batch import AttentionArgs, LayerKv
from kvrelay.shared.kernels.deterministic.cuda import tiles as tiling
from kvrelay.shared.kernels.deterministic.cuda.tiles import TILE_FIELDS, Tiles, TileShape, TilesInput
from kvrelay.shared.kernels.triton.attention import LOG2_E, find_pages, suits_tma
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch

_FIELDS = tl.constexpr(TILE_FIELDS)
_SINK_SCALE = tl.constexpr(LOG2_E)
_NO_SCORE = tl.constexpr(-1e30)  # With -inf, a block that a row cannot see would give inf - inf.
_MERGED_ROWS = 4  # One turn of `_merge` takes this many rows of a tile.


def tile_shape(group: int, kv: LayerKv, window: int) -> TileShape:
    """`group` heads share each KV head."""
    gpu, is_small = gpu_traits(kv.slabs.device), kv.head_dim <= 128
    if gpu.hopper:
        rows, keys, stages = (64, 64, 3) if is_small else (64, 32, 2)
    else:  # These fit in the shared memory of every card since Ampere.
        rows, keys, stages = (64, 32, 2) if is_small else (16, 16, 1)
    rows = max(rows, triton.next_power_of_2(group))
    return TileShape(
        tokens=rows // group,
        rows=rows,
        keys=keys,
        enough=triton.cdiv(2 * gpu.num_sms, kv.num_heads),
        warps=4 if is_small else 8,
        stages=stages,
        tma=gpu.hopper and suits_tma(kv, keys),
        window=window,
    )


def attention_input(
    group: int, dtype: torch.dtype, kv: LayerKv, max_rows: int, window: int | None = None
) -> TilesInput:
    return TilesInput(tile_shape(group, kv, window or 0), max_rows)


@triton.jit
def _load_tile(tiles, index):
    at = tiles + index * _FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def _turns_before(block, split, RUN: tl.constexpr, SPLITS: tl.constexpr):
    """How many of the blocks before this one belong to the split. A run has RUN blocks."""
    return block // (RUN * SPLITS) * RUN + tl.minimum(tl.maximum(block % (RUN * SPLITS) - split * RUN, 0), RUN)


@triton.jit
def _block_at(turn, split, RUN: tl.constexpr, SPLITS: tl.constexpr):
    return (turn // RUN * SPLITS + split) * RUN + turn % RUN


@triton.jit
def _scan(
    total, top, mass, q, positions, split, begin, end, kv, kv_tiles, pages, base, oldest_key, last_key, scale, squash,
    WINDOW: tl.constexpr, PAGE_VECTORS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
    RUN: tl.constexpr, SPLITS: tl.constexpr, MASKED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Adds the split's blocks among `begin` to `end` to its weighted `total`, its `top` score and its `mass`."""
    steps, columns = tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    first_turn, end_turn = _turns_before(begin, split, RUN, SPLITS), _turns_before(end, split, RUN, SPLITS)
    # Pages are looked up a turn early: a load whose address needs another load is pipelined only half as deep.
    page = find_pages(pages, _block_at(first_turn, split, RUN, SPLITS) * KEYS, last_key, PAGE, KEYS)
    for turn in tl.range(first_turn, end_turn, num_stages=STAGES):
        first_key = _block_at(turn, split, RUN, SPLITS) * KEYS
        if kv_tiles is not None and not MASKED:
            vector = page * PAGE_VECTORS + base + first_key % PAGE
            k, v = kv_tiles.load([vector, 0]), kv_tiles.load([vector + PAGE, 0])
        else:
            at = kv + (page.to(tl.int64) * PAGE_VECTORS + base + first_key % PAGE) * DIM
            at += steps[:, None] % PAGE * DIM + columns
            written = columns < DIM
            if MASKED:  # What lies past the sequence's end or before its window may be NaN, and 0 × NaN is NaN.
                written &= first_key + steps[:, None] <= last_key
                if WINDOW:
                    written &= first_key + steps[:, None] >= oldest_key
            k, v = tl.load(at, written, other=0.0), tl.load(at + PAGE * DIM, written, other=0.0)
        page = find_pages(pages, _block_at(turn + 1, split, RUN, SPLITS) * KEYS, last_key, PAGE, KEYS)

        scores = tl.dot(q, k.to(q.dtype).T)
        if squash is not None:  # This is tanh(scores × squash), and `scale` is then the cap.
            scores = 2 * tl.sigmoid(scores * (2 * squash)) - 1
        if MASKED:
            distance = positions[:, None] - (first_key + steps[None, :])
            scores = tl.where(distance >= 0, scores, -float("inf"))
            if WINDOW:
                scores = tl.where(distance < WINDOW, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(tl.fma(scores, scale, -new_top[:, None])), tl.exp2(top - new_top)
        mass, top = tl.fma(mass, decay, tl.sum(weights, 1)), new_top
        total = tl.dot(weights.to(q.dtype), v.to(q.dtype), total * decay[:, None])
    return total, top, mass


@triton.jit
def _no_keys(ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr):
    total = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    return total, tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def _fold(total, top, mass, split_total, split_top, split_mass):
    new_top = tl.maximum(top, split_top)
    decay, gain = tl.exp2(top - new_top), tl.exp2(split_top - new_top)
    return tl.fma(total, decay[:, None], split_total * gain[:, None]), new_top, tl.fma(mass, decay, split_mass * gain)


@triton.jit
def _finish(total, top, mass, sinks, heads, v_scale):
    if sinks is not None:  # A sink is one more split, with one key whose value is 0.
        sink = tl.load(sinks + heads) * _SINK_SCALE
        total, top, mass = _fold(total, top, mass, tl.zeros_like(total), sink, tl.full(mass.shape, 1.0, tl.float32))
    return total * (v_scale / mass)[:, None]


@triton.jit(do_not_specialize=["layer"])
def _attend(
    out, queries, kv, kv_tiles, page_table, tiles, totals, statistics, sinks, scale, squash, v_scale, layer,
    WINDOW: tl.constexpr, TABLE_WIDTH: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LAYERS: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    RUN: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % KV_HEADS
    row, start, count, offset, program, programs = _load_tile(tiles, tl.program_id(0) // KV_HEADS)
    await_inputs(CHAINED, BRIEF=False)
    if count == 0:
        return
    rows, columns = tl.arange(0, ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    used, heads = rows < count * GROUP, head * GROUP + rows % GROUP
    vectors = (offset + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    mask = used[:, None] & (columns < DIM)
    q = tl.load(queries + vectors[:, None] * DIM + columns, mask, other=0.0)

    last_key = start + count - 1
    positions = tl.minimum(start + rows // GROUP, last_key)
    oldest_key = tl.maximum(start - WINDOW + 1, 0) if WINDOW else 0
    # Every row sees the whole of the blocks from `whole_begin` to `whole_end`, so those skip the masks.
    begin, end = oldest_key // KEYS, last_key // KEYS + 1
    whole_begin = tl.minimum(tl.cdiv(tl.maximum(last_key - WINDOW + 1, 0), KEYS), end) if WINDOW else 0
    whole_end = tl.maximum((start + 1) // KEYS, whole_begin)
    pages, base = page_table + row * TABLE_WIDTH, (head * LAYERS + layer) * 2 * PAGE
    PAGE_VECTORS: tl.constexpr = KV_HEADS * LAYERS * 2 * PAGE

    # The tile's keys lie in `num_splits` splits from `first_split` on, of which `wrapped` have come round to 0 again.
    num_splits = tl.minimum((end - 1) // RUN - begin // RUN + 1, SPLITS)
    first_split = begin // RUN % SPLITS
    wrapped = tl.maximum(first_split + num_splits - SPLITS, 0)
    total, top, mass = _no_keys(ROWS, BLOCK_DIM)
    for index in range(program, num_splits, programs):
        split = tl.where(index < wrapped, index, first_split + index - wrapped)
        split_total, split_top, split_mass = _no_keys(ROWS, BLOCK_DIM)
        if WINDOW:
            split_total, split_top, split_mass = _scan(
                split_total, split_top, split_mass, q, positions, split, begin, whole_begin, kv, kv_tiles, pages, base,
                oldest_key, last_key, scale, squash, WINDOW, PAGE_VECTORS, PAGE, DIM, KEYS, RUN, SPLITS, True, 1,
            )  # fmt: skip
        split_total, split_top, split_mass = _scan(
            split_total, split_top, split_mass, q, positions, split, whole_begin, whole_end, kv, kv_tiles, pages, base,
            oldest_key, last_key, scale, squash, WINDOW, PAGE_VECTORS, PAGE, DIM, KEYS, RUN, SPLITS, False, STAGES,
        )  # fmt: skip
        split_total, split_top, split_mass = _scan(
            split_total, split_top, split_mass, q, positions, split, whole_end, end, kv, kv_tiles, pages, base,
            oldest_key, last_key, scale, squash, WINDOW, PAGE_VECTORS, PAGE, DIM, KEYS, RUN, SPLITS, True, 1,
        )  # fmt: skip
        total, top, mass = _fold(total, top, mass, split_total, split_top, split_mass)

    if programs == 1:
        tl.store(out + vectors[:, None] * DIM + columns, _finish(total, top, mass, sinks, heads, v_scale), mask)
    else:
        own_rows = tl.program_id(0) * ROWS + rows
        tl.store(totals + own_rows[:, None] * DIM + columns, total, mask)
        tl.store(statistics + 2 * own_rows, top, used)
        tl.store(statistics + 2 * own_rows + 1, mass, used)


@triton.jit
def _merge(
    out, tiles, totals, statistics, sinks, v_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ROWS: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Folds the splits of tiles that had several programs. Those programs now share out the tile's rows."""
    head, index = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    _, _, count, offset, program, programs = _load_tile(tiles, index)
    await_inputs(CHAINED)
    if programs <= 1:
        return
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    for first in range(program * BLOCK_ROWS, count * GROUP, programs * BLOCK_ROWS):
        rows = first + tl.arange(0, BLOCK_ROWS)
        used, heads = rows < count * GROUP, head * GROUP + rows % GROUP
        total, top, mass = _no_keys(BLOCK_ROWS, BLOCK_DIM)
        for other in tl.static_range(SPLITS):  # Unrolled, all of its loads are in flight together.
            exists, its_rows = used & (other < programs), ((index - program + other) * KV_HEADS + head) * ROWS + rows
            total, top, mass = _fold(
                total, top, mass,
                tl.load(totals + its_rows[:, None] * DIM + columns, exists[:, None] & (columns < DIM), other=0.0),
                tl.load(statistics + 2 * its_rows, exists, other=_NO_SCORE),
                tl.load(statistics + 2 * its_rows + 1, exists, other=0.0),
            )  # fmt: skip
        vectors = (offset + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
        result = _finish(total, top, tl.where(used, mass, 1.0), sinks, heads, v_scale)
        tl.store(out + vectors[:, None] * DIM + columns, result, used[:, None] & (columns < DIM))


def attend(q: Tensor, queries: Tiles, args: AttentionArgs, kv: LayerKv) -> Tensor:
    (shape, table, num_split), kv_heads, head_dim = queries, kv.num_heads, kv.head_dim
    group, block_dim = q.shape[1] // kv_heads, max(16, triton.next_power_of_2(head_dim))
    k_scale, v_scale = args.kv_scales(kv)
    scale, squash = args.scale * k_scale, None
    if args.score_cap:
        scale, squash = args.score_cap, scale / args.score_cap
    out, split_rows = torch.empty_like(q), max(num_split, 1) * kv_heads * shape.rows
    totals = q.new_empty(split_rows, head_dim, dtype=torch.float32)
    statistics = q.new_empty(split_rows, 2, dtype=torch.float32)  # Each row's top score and mass.
    kv_tiles = TensorDescriptor.from_tensor(kv.slabs.view(-1, head_dim), [shape.keys, block_dim]) if shape.tma else None
    launch(
        _attend, (len(table) * kv_heads,),
        out, q, kv.slabs, kv_tiles, kv.page_table, table, totals, statistics,
        args.sinks, scale * LOG2_E, squash, v_scale, kv.layer,
        args.window, kv.page_table.shape[1], kv_heads, group, kv.num_layers, kv.page_size, head_dim, block_dim,
        shape.rows, shape.keys, tiling.RUN_KEYS // shape.keys, tiling.NUM_SPLITS, shape.stages,
        num_warps=shape.warps, enable_fp_fusion=False,
    )  # fmt: skip
    if num_split:
        launch(
            _merge, (num_split * kv_heads,), out, table, totals, statistics, args.sinks, v_scale,
            kv_heads, group, head_dim, block_dim, shape.rows, tiling.NUM_SPLITS, _MERGED_ROWS, enable_fp_fusion=False,
        )  # fmt: skip
    return out.flatten(1)
