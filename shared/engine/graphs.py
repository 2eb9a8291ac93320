"""CUDA graphs of the decoder, for steps so small that launching their kernels would take longer than running them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from kvrelay.shared.engine.staging import Sections
from kvrelay.shared.kernels.tiles import TILE_FIELDS, TileShape

# A step is padded to the next of these token counts. All powers of two are among them: kernels change tiling there.
DECODE_TOKENS = (1, 2, 4, 8, *range(16, 256, 8), *range(256, 513, 16))
MIXED_TOKENS = (16, *range(32, 256, 32), *range(256, 512, 64), *range(512, 2049, 128), 4096)
_MAX_PADDING = 128  # tokens
_SMALL = 512  # tokens. A larger graph has room for one output a row, not one a token.
_SPANS = 16  # of several tokens, that a mixed graph always has room for. Unused tiles are not free.


class Layouts:
    """The sizes that captured steps are padded to."""

    def __init__(self, single: TileShape, span: TileShape, max_rows: int, max_tokens: int) -> None:
        def layout(tokens: int, outputs: int, span_tiles: int) -> Sections[int]:
            single_tiles = min(tokens, max_rows) + single.enough
            return Sections(
                tokens, tokens, tokens, outputs, single_tiles * TILE_FIELDS, span_tiles * TILE_FIELDS, 0, 0, 0, 0
            )

        self.decode = [layout(tokens, 0, 0) for tokens in _covering(DECODE_TOKENS, max_rows)]
        self.mixed = [
            layout(tokens, min(tokens, max(_SMALL, max_rows)), tokens // span.tokens + _SPANS + span.enough)
            for tokens in _covering(MIXED_TOKENS, max_tokens)
        ]

    def fit(self, tokens: int, outputs: int, span_tiles: int, decodes_only: bool) -> Sections[int] | None:
        if tokens > _SMALL and not outputs:  # without a graph, it can skip most of the last layer
            return None
        layouts = self.decode if decodes_only else self.mixed
        index = bisect_left(DECODE_TOKENS if decodes_only else MIXED_TOKENS, tokens)
        if index >= len(layouts) or layouts[index].rows - tokens > _MAX_PADDING:
            return None
        layout = layouts[index]
        return layout if outputs <= layout.outputs and span_tiles * TILE_FIELDS <= layout.span_tiles else None


def _covering(counts: tuple[int, ...], limit: int) -> tuple[int, ...]:
    return counts[: bisect_left(counts, limit) + 1]


def capture(
    layouts: Iterable[Sections[int]], prepare: Callable[[Sections[int]], Callable[[], Tensor]]
) -> dict[Sections[int], tuple[torch.cuda.CUDAGraph, Tensor]]:
    """Each layout's graph and its result. They share their memory, so a result lasts until the next replay of any."""
    graphs, pool, stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for layout in sorted(layouts, reverse=True):  # the largest first, so that the others fit in its memory
            step = prepare(layout)
            step()  # libraries set themselves up for a new shape or stream, which they cannot do during a capture
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            result = step()
            graph.capture_end()
            graph.replay()  # the first replay uploads the graph
            graphs[layout] = (graph, result)
    stream.synchronize()
    return graphs
