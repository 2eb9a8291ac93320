# mypy: allow-untyped-defs
"""Attention for spans on Hopper, in Gluon, with the schedule of FlashAttention-3. It takes the tiles of `attention`.

A program is persistent, and its warps are specialized. One copies pages into rings in shared memory with the tensor
memory accelerator (TMA). Two warpgroups each take half of a tile's rows, and work out the softmax of one block of keys
while the tensor cores multiply the values of the block before. All three count the blocks that have passed through the
rings, as their `turn`. Triton's interpreter cannot run Gluon, so only the tests for a GPU check its results.
"""

import functools
import math

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvrelay.shared.kernels.batch import LayerKv
from kvrelay.shared.kernels.tiles import TILE_FIELDS, Tiles
from kvrelay.shared.kernels.triton.launch import await_inputs, launch

ROWS = 128
_KEYS_BY_HEAD_DIM = {64: 128, 128: 128, 256: 64}
_TRITON_RELEASES = ("3.6.", "3.7.")  # Gluon is experimental, so other releases get the general kernel.
_STAGES = 2  # So many blocks are in each ring.
_FIELDS = gl.constexpr(TILE_FIELDS)
_ROW, _START, _COUNT, _OFFSET, _SPLIT, _NUM_SPLITS, _SHARED = map(gl.constexpr, range(TILE_FIELDS))
_HALF = gl.constexpr(ROWS // 2)  # The rows of one warpgroup.
_BOX = gl.constexpr(64)  # One copy takes so many keys and so many dimensions.
_LOG2_E = gl.constexpr(math.log2(math.e))
_BOX_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)


def serves(group: int, kv: LayerKv) -> bool:
    """For a model in half precision."""
    fits = kv.head_dim in _KEYS_BY_HEAD_DIM and kv.page_size >= _BOX.value and group <= _HALF.value
    return fits and not kv.is_fp8 and _is_hopper(kv.slabs.device) and triton.__version__.startswith(_TRITON_RELEASES)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    """Later GPUs lack its matmul instructions."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@gluon.jit
def _find_work(tiles, num_items, wave, KV_HEADS: gl.constexpr):
    """This program's item, a tile and a KV head, in that wave. Its count of tokens is 0 if it has no more."""
    item = wave * gl.num_programs(0) + gl.program_id(0)
    tile = tiles + item // KV_HEADS * _FIELDS
    return item, tile, gl.load(tile + _COUNT, item < num_items, other=0)


@gluon.jit
def _find_keys(tile, count, KEYS: gl.constexpr):
    """The tile's last key, and the range of blocks that its split takes, which is never empty."""
    start, shared = gl.load(tile + _START), gl.load(tile + _SHARED)
    split, splits = gl.load(tile + _SPLIT), gl.load(tile + _NUM_SPLITS)
    last_key = gl.where(shared > 0, shared - 1, start + count - 1)
    blocks = last_key // KEYS + 1
    return last_key, blocks * split // splits, blocks * (split + 1) // splits


@gluon.jit
def _overhang(first_key, last_key):
    """How many keys of a box lie past the last.

    They may be NaN, and 0 × NaN is NaN. So the box is copied from that far before its start, which the TMA fills with
    zeros, and its keys end up at its end.
    """
    return gl.minimum(gl.maximum(first_key + _BOX - 1 - last_key, 0), _BOX)


@gluon.jit
def _copy_block(boxes, ring, turn, pages, base, first_key, last_key, PAGE_BOXES: gl.constexpr, PAGE: gl.constexpr):
    """Starts to copy a block of K or of V into the ring, once both warpgroups are done with its place."""
    blocks, filled, emptied = ring
    STAGES: gl.constexpr = blocks.shape[0]
    DOWN: gl.constexpr = blocks.shape[1] // _BOX
    ACROSS: gl.constexpr = blocks.shape[2] // _BOX
    # A swizzled block lies in shared memory as columns of boxes, one after another.
    targets = blocks._reinterpret(boxes.dtype, [STAGES * ACROSS * DOWN, 1, _BOX, _BOX], boxes.layout)
    sources = ()  # Triton can grow only tuples.
    for down in gl.static_range(DOWN):
        key = gl.minimum(first_key + down * _BOX, last_key)
        sources += (gl.load(pages + key // PAGE) * PAGE_BOXES + base + key % PAGE // _BOX,)  # type: ignore[assignment]
    stage = turn % STAGES
    mbarrier.wait(emptied.index(stage), (turn // STAGES & 1) ^ 1)
    mbarrier.expect(filled.index(stage), DOWN * ACROSS * boxes.block_type.nbytes)
    for down in gl.static_range(DOWN):
        first_row = -_overhang(first_key + down * _BOX, last_key)
        for across in gl.static_range(ACROSS):
            target = targets.index((stage * ACROSS + across) * DOWN + down)
            tma.async_copy_global_to_shared(
                boxes, [sources[down], first_row, across * _BOX], filled.index(stage), target
            )


@gluon.jit
def _produce(
    boxes, k_ring, v_ring, page_table, tiles, num_items, layer,
    TABLE_WIDTH: gl.constexpr, KV_HEADS: gl.constexpr, LAYERS: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    """The copying warp. A box is counted from the pool's start, and a page has a part for K and one for V."""
    KEYS: gl.constexpr = k_ring[0].shape[1]
    PART_BOXES: gl.constexpr = PAGE // _BOX
    PAGE_BOXES: gl.constexpr = KV_HEADS * LAYERS * 2 * PART_BOXES
    wave, turn = 0, 0
    item, tile, count = _find_work(tiles, num_items, wave, KV_HEADS)
    while count > 0:
        last_key, begin, end = _find_keys(tile, count, KEYS)
        pages = page_table + gl.load(tile + _ROW) * TABLE_WIDTH
        base = (item % KV_HEADS * LAYERS + layer) * 2 * PART_BOXES
        for done in range(end - begin):
            first_key = (end - 1 - done) * KEYS
            _copy_block(boxes, k_ring, turn, pages, base, first_key, last_key, PAGE_BOXES, PAGE)
            _copy_block(boxes, v_ring, turn, pages, base + PART_BOXES, first_key, last_key, PAGE_BOXES, PAGE)
            turn += 1
        wave += 1
        item, tile, count = _find_work(tiles, num_items, wave, KV_HEADS)


@gluon.constexpr_function
def _mma_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def _await_block(ring, turn):
    blocks, filled, _ = ring
    mbarrier.wait(filled.index(turn % blocks.shape[0]), turn // blocks.shape[0] & 1)
    return blocks.index(turn % blocks.shape[0])


@gluon.jit
def _release_block(ring, turn):
    blocks, _, emptied = ring
    mbarrier.arrive(emptied.index(turn % blocks.shape[0]))


@gluon.jit
def _start_scores(q, k):
    KEYS: gl.constexpr = k.shape[0]
    unused = gl.zeros([_HALF, KEYS], gl.float32, _mma_layout(KEYS))
    return warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _cap(scores, squash):
    """This is tanh(scores × squash), and the scale is then the cap."""
    return 2 / (1 + gl.exp2(scores * (-2 * _LOG2_E * squash))) - 1


@gluon.jit
def _mask(scores, positions, first_key, last_key):
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    overhang = _overhang(first_key + columns // _BOX * _BOX, last_key)
    keys = gl.where(columns % _BOX >= overhang, first_key + columns - overhang, last_key + 1)
    return gl.where(keys[None, :] <= positions[:, None], scores, -float("inf"))


@gluon.jit
def _softmax(scores, top, mass, scale):
    """Folds scores into a running softmax. Returns their weights, and what those before them must be multiplied by."""
    new_top = gl.maximum(top, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_top[:, None]), gl.exp2(top - new_top)
    return weights, decay, new_top, mass * decay + gl.sum(weights, 1)


@gluon.jit
def _as_operand(weights, total, dtype: gl.constexpr):
    layout: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=total.type.layout, k_width=2)
    return gl.convert_layout(weights.to(dtype), layout, assert_trivial=True)


@gluon.jit
def _for_rows_of(total, values):
    return gl.convert_layout(values, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _fold_block(
    total, weights, top, mass, q, k_ring, v_ring, batons, turn, wave, positions, first_key, last_key, scale, squash,
    CAPPED: gl.constexpr, HALF: gl.constexpr, MASKED: gl.constexpr,
):  # fmt: skip
    """Scores the block of this turn, while the `weights` of the turn before are applied to its values."""
    operand = _as_operand(weights, total, q.dtype)
    k = _await_block(k_ring, turn)
    # The warpgroups pass a baton, so that one has the tensor cores during the other's softmax (ping-pong). It is passed
    # once for each block but a tile's first.
    mbarrier.wait(batons.index(HALF), (turn - wave + HALF) & 1)
    scores = _start_scores(q, k)
    total = warpgroup_mma(operand, _await_block(v_ring, turn - 1), total, is_async=True)
    mbarrier.arrive(batons.index(1 - HALF))
    scores = warpgroup_mma_wait(1, deps=[scores])
    _release_block(k_ring, turn)
    if CAPPED:
        scores = _cap(scores, squash)
    if MASKED:
        scores = _mask(scores, positions, first_key, last_key)
    weights, decay, top, mass = _softmax(scores, top, mass, scale)
    # This wait returns at once. It is a branch, and so keeps the assembler from moving the next one above the softmax.
    _await_block(v_ring, turn - 1)
    total, weights = warpgroup_mma_wait(0, deps=[total, weights])
    _release_block(v_ring, turn - 1)
    return total * _for_rows_of(total, decay), weights, top, mass


@gluon.jit
def _vectors(rows, offset, head, KV_HEADS: gl.constexpr, GROUP: gl.constexpr):
    """Where a tile's rows are among the queries, seen as [tokens × heads, size]."""
    return ((offset + rows // GROUP).to(gl.int64) * KV_HEADS + head) * GROUP + rows % GROUP


@gluon.jit
def _consume(
    results, queries, q, k_ring, v_ring, batons, tiles, num_items, sinks, scale, squash,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HAS_SINKS: gl.constexpr, CAPPED: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    """The warpgroup for that `HALF` of each tile's rows. `q` is its own place in shared memory."""
    out, partials, log_masses, prefix_log_masses = results
    KEYS: gl.constexpr = k_ring[0].shape[1]
    DIM: gl.constexpr = q.shape[1]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _mma_layout(KEYS))
    COALESCED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = HALF * _HALF + gl.arange(0, _HALF, BY_ROW)
    io_rows = HALF * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, COALESCED))[:, None]
    io_columns = gl.arange(0, DIM, gl.SliceLayout(0, COALESCED))[None, :]
    wave, turn = 0, 0
    item, tile, count = _find_work(tiles, num_items, wave, KV_HEADS)
    while count > 0:
        head, start, offset = item % KV_HEADS, gl.load(tile + _START), gl.load(tile + _OFFSET)
        last_key, begin, end = _find_keys(tile, count, KEYS)
        elements = _vectors(io_rows, offset, head, KV_HEADS, GROUP) * DIM + io_columns
        q.store(gl.load(queries + elements, io_rows < count * GROUP, other=0.0))
        fence_async_shared()

        positions = gl.minimum(start + rows // GROUP, last_key)
        top = gl.full([_HALF], -1e30, gl.float32, BY_ROW)  # With -inf, a row that sees no key would give inf - inf.
        mass = gl.zeros([_HALF], gl.float32, BY_ROW)
        if HAS_SINKS:  # A sink is a key of the first split, and its value is 0.
            top = gl.where(begin == 0, gl.load(sinks + head * GROUP + rows % GROUP) * _LOG2_E, top)
            mass = gl.where(begin == 0, 1.0, mass)
        total = gl.zeros([_HALF, DIM], gl.float32, _mma_layout(DIM))

        # Blocks are taken from the last to the first, so that those with masks come first.
        scores = warpgroup_mma_wait(0, deps=[_start_scores(q, _await_block(k_ring, turn))])
        _release_block(k_ring, turn)
        if CAPPED:
            scores = _cap(scores, squash)
        weights, _, top, mass = _softmax(_mask(scores, positions, (end - 1) * KEYS, last_key), top, mass, scale)
        edge = gl.minimum(gl.maximum((start + 1) // KEYS, begin), end - 1)
        for done in range(end - 1 - edge):
            turn += 1
            total, weights, top, mass = _fold_block(
                total, weights, top, mass, q, k_ring, v_ring, batons, turn, wave, positions, (end - 2 - done) * KEYS,
                last_key, scale, squash, CAPPED, HALF, True,
            )  # fmt: skip
        for _block in range(edge - begin):
            turn += 1
            total, weights, top, mass = _fold_block(
                total, weights, top, mass, q, k_ring, v_ring, batons, turn, wave, positions, 0, last_key, scale,
                squash, CAPPED, HALF, False,
            )  # fmt: skip
        total = warpgroup_mma(_as_operand(weights, total, q.dtype), _await_block(v_ring, turn), total)
        _release_block(v_ring, turn)

        mass = gl.where(mass == 0, 1.0, mass)  # A split may hold no key that this row sees.
        total *= _for_rows_of(total, 1 / mass)
        log_mass, used = top + gl.log2(mass), rows < count * GROUP
        if gl.load(tile + _NUM_SPLITS) == 1:
            q.store(total.to(q.dtype))  # The way through shared memory gives each thread 16 bytes of a row.
            # Addresses that were kept from the start would take registers from the loop.
            elements = _vectors(io_rows, gl.load(tile + _OFFSET), head, KV_HEADS, GROUP) * DIM + io_columns
            gl.store(out + elements, q.load(COALESCED), io_rows < count * GROUP)
            is_prefix = gl.load(tile + _SHARED) > 0
            gl.store(prefix_log_masses + _vectors(rows, offset, head, KV_HEADS, GROUP), log_mass, used & is_prefix)
        else:
            partial_rows = item * (2 * _HALF // GROUP * GROUP) + rows
            columns = gl.arange(0, DIM, gl.SliceLayout(0, total.type.layout))[None, :]
            gl.store(partials + _for_rows_of(total, partial_rows) * DIM + columns, total, _for_rows_of(total, used))
            gl.store(log_masses + partial_rows, log_mass, used)
        wave, turn = wave + 1, turn + 1
        item, tile, count = _find_work(tiles, num_items, wave, KV_HEADS)


@gluon.jit
def _barriers(NUMBER: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [NUMBER, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(NUMBER):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["num_items", "layer"])
def _attend_spans(
    out, partials, log_masses, prefix_log_masses, queries, boxes, page_table, tiles, num_items, sinks, scale, squash,
    layer, TABLE_WIDTH: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, LAYERS: gl.constexpr,
    PAGE: gl.constexpr, DIM: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, HAS_SINKS: gl.constexpr,
    CAPPED: gl.constexpr, CHAINED: gl.constexpr,
):  # fmt: skip
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    q = gl.allocate_shared_memory(boxes.dtype, [2, _HALF, DIM], SWIZZLED)
    k = gl.allocate_shared_memory(boxes.dtype, [STAGES, KEYS, DIM], SWIZZLED)
    v = gl.allocate_shared_memory(boxes.dtype, [STAGES, KEYS, DIM], SWIZZLED)
    # A ring is its blocks, the barriers that say that each is filled, and those that say that it has been read.
    k_ring, v_ring = (k, _barriers(STAGES, 1), _barriers(STAGES, 2)), (v, _barriers(STAGES, 1), _barriers(STAGES, 2))
    batons = _barriers(2, 1)
    fence_async_shared()
    results = out, partials, log_masses, prefix_log_masses
    await_inputs(CHAINED, BRIEF=False)
    gl.warp_specialize(
        [
            (_consume, (results, queries, q.index(0), k_ring, v_ring, batons, tiles, num_items, sinks, scale,
                        squash, KV_HEADS, GROUP, HAS_SINKS, CAPPED, gl.constexpr(0))),
            (_consume, (results, queries, q.index(1), k_ring, v_ring, batons, tiles, num_items, sinks, scale,
                        squash, KV_HEADS, GROUP, HAS_SINKS, CAPPED, gl.constexpr(1))),
            (_produce, (boxes, k_ring, v_ring, page_table, tiles, num_items, layer,
                        TABLE_WIDTH, KV_HEADS, LAYERS, PAGE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )  # fmt: skip


def attend_spans(
    out: Tensor,
    partials: Tensor,
    log_masses: Tensor,
    prefix_log_masses: Tensor,
    q: Tensor,
    tiles: Tiles,
    kv: LayerKv,
    sinks: Tensor | None,
    scale: float,
    squash: float | None,
) -> None:
    """Writes what `attention`'s own kernel would for these tiles."""
    box, num_items = _BOX.value, len(tiles.table) * kv.num_heads
    boxes = TensorDescriptor.from_tensor(kv.slabs.view(-1, box, kv.head_dim), [1, box, box], _BOX_LAYOUT)
    programs = min(num_items, tiles.shape.lanes * kv.num_heads)
    # A specialized warp cannot be given None, so what is absent has a stand-in and a flag.
    launch(
        _attend_spans, (programs,),
        out, partials, log_masses, prefix_log_masses, q, boxes, kv.page_table, tiles.table, num_items,
        log_masses if sinks is None else sinks, scale * _LOG2_E.value, squash or 0.0, kv.layer,
        kv.page_table.shape[1], kv.num_heads, q.shape[1] // kv.num_heads, kv.num_layers, kv.page_size, kv.head_dim,
        _KEYS_BY_HEAD_DIM[kv.head_dim], _STAGES, sinks is not None, squash is not None, num_warps=4,
    )  # fmt: skip
