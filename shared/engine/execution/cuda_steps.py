"""Steps for the Triton kernels: cut into tiles on the host, sent in one copy, and replayed from a graph if small."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.engine.execution.graphs import MIXED_TOKENS, Layouts, capture
from kvrelay.shared.engine.execution.staging import Sections, Staging
from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.kernels.batch import Batch, Spans, integers, ranges
from kvrelay.shared.kernels.tiles import TILE_FIELDS, Tiles, count_split, cut
from kvrelay.shared.lora.device import TritonSlots
from kvrelay.shared.models.decoder import Decoder

_NOTHING = np.empty((0, TILE_FIELDS), np.int32)


class CudaSteps:
    def __init__(
        self,
        decoder: Decoder,
        kv: Tensor,
        page_table: Tensor,
        last_tokens: Tensor,
        max_tokens: int,
        graphs: bool,
        slots: TritonSlots | None,
    ) -> None:
        self._slots = slots
        self._decoder, self._kv, self._page_table, self._last_tokens = decoder, kv, page_table, last_tokens
        self._max_tokens, self._wants_graphs = max_tokens, graphs
        group = decoder.config.num_heads // decoder.config.num_kv_heads
        self._single, self._span = decoder.ops.tile_shapes(group, decoder.dtype, kv)
        self._layouts = Layouts(self._single, self._span, len(page_table), max_tokens)
        # Steps with adapters have graphs of their own, so that the others pay nothing for them.
        self._graphs: dict[bool, dict[Sections[int], tuple[torch.cuda.CUDAGraph, Tensor]]] = {}
        tokens = max(max_tokens, MIXED_TOKENS[-1])
        tiles = (2 * tokens + self._single.enough + self._span.enough) * TILE_FIELDS
        self._staging = Staging(Sections(*[tokens] * 4, *[tiles] * 4, *[page_table.numel()] * 2), kv.device)

    def warm_up(self) -> None:
        # Kernels differ by the next power of two of the token count, and by nothing else that a step can change.
        counts = [*(1 << bits for bits in range(self._max_tokens.bit_length())), self._max_tokens]
        samples = [Sections(n, n, n, n, TILE_FIELDS, TILE_FIELDS, 0, 0, 0, 0) for n in counts]
        kinds = (False, True) if self._slots else (False,)
        with self._decoder.ops.compile_only():
            for sizes, adapted in product(samples, kinds):
                self._idle_step(sizes, adapted)()
        for sizes, adapted in product(samples, kinds):
            hidden = self._idle_step(sizes, adapted)()
        for rows in range(len(self._page_table) * self._decoder.can_generate, 0, -1):
            self._decoder.logits(hidden[:rows])  # cuBLAS takes milliseconds to choose a kernel for a new shape
        self._change_table(self._page_table.new_zeros(1), self._page_table[0, :1].clone())
        if self._wants_graphs:
            layouts = self._layouts.decode + self._layouts.mixed
            self._graphs = {kind: capture(layouts, partial(self._idle_step, adapted=kind)) for kind in kinds}
            torch.cuda.empty_cache()

    def run(self, plan: StepPlan, spans: Spans) -> Tensor:
        tokens = len(plan.token_ids)
        decodes_only = plan.num_decodes == tokens
        if decodes_only:  # most steps, so it pays to skip the general arithmetic
            wanted, rows, positions, outputs = spans, spans.rows, spans.starts, _NOTHING
            tiles = cut(spans, self._single), _NOTHING
        else:
            wanted = spans.tails(integers(plan.num_outputs))
            rows, positions = spans.rows.repeat(spans.counts), ranges(spans.starts, spans.counts)
            outputs, tiles = ranges(wanted.offsets, wanted.counts), self._cut(spans)
        has_graph = self._graphs and tokens
        layout = self._layouts.fit(tokens, len(outputs), len(tiles[1]), decodes_only) if has_graph else None
        output_tiles = (_NOTHING, _NOTHING) if layout or decodes_only else self._cut(wanted)
        cells = integers(plan.page_rows) * self._page_table.shape[1] + integers(plan.page_indices)
        arrays: Sections[np.ndarray] = Sections._make(
            (rows, integers(plan.token_ids), positions, outputs, *tiles, *output_tiles, cells, integers(plan.pages))
        )
        sizes = Sections(*layout[:-2], len(cells), len(cells)) if layout else Sections(*(part.size for part in arrays))

        self._staging.send(arrays, sizes)
        adapted = False
        if self._slots and (adapted := plan.has_adapters):
            self._slots.send(plan, outputs, sizes.rows, sizes.outputs)
        if plan.pages:
            self._change_table(*self._staging.changes(sizes))
        if layout:
            graph, hidden = self._graphs[adapted][layout]
            graph.replay()
            return hidden[: tokens if decodes_only else len(outputs)]
        if not tokens:
            return self._decoder.embedding[:0]
        num_split = [count_split(part) for part in (*tiles, *output_tiles)]
        return self._decoder.forward(self._batch(sizes, num_split, adapted, gathers=not decodes_only))

    def _cut(self, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        single = spans.counts == 1
        return cut(spans.where(single), self._single), cut(spans.where(~single), self._span)

    def _change_table(self, cells: Tensor, pages: Tensor) -> None:
        self._page_table.view(-1).index_put_((cells,), pages)

    def _idle_step(self, sizes: Sections[int], adapted: bool) -> Callable[[], Tensor]:
        """A step of nothing but padding, that launches every kernel which a step of these sizes may need."""
        self._staging.send(Sections(*[_NOTHING] * len(sizes)), sizes)
        if self._slots and adapted:
            self._slots.send(StepPlan(), _NOTHING, sizes.rows, sizes.outputs)
        batch = self._batch(sizes, [self._single.enough, self._span.enough, 0, 0], adapted, gathers=sizes.outputs > 0)
        return lambda: self._decoder.forward(batch)

    def _batch(self, sizes: Sections[int], num_split: list[int], adapted: bool, *, gathers: bool) -> Batch:
        views = self._staging.views(sizes)
        tables = (views.single_tiles, views.span_tiles, views.output_single_tiles, views.output_span_tiles)
        tiles = [
            Tiles(shape, table.view(-1, TILE_FIELDS), min(split, len(table) // TILE_FIELDS))
            for shape, table, split in zip((self._single, self._span) * 2, tables, num_split, strict=True)
        ]
        queries, output_queries = ([part for part in pair if len(part.table)] for pair in (tiles[:2], tiles[2:]))
        return Batch(
            views.token_ids,
            views.positions,
            views.rows,
            views.outputs if gathers else None,
            queries,
            output_queries or queries,
            self._last_tokens,
            self._page_table,
            self._kv,
            *(self._slots.bind_sent(sizes.rows, sizes.outputs) if self._slots and adapted else ()),
        )
