"""CUDA graphs of the decoder, for steps so small that launching their kernels would take longer than running them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from kvrelay.shared.engine.execution.staging import Sections
from kvrelay.shared.kernels.tiles import TILE_FIELDS, TileShape

# A step is padded to the next of these token counts. All powers of two are among them: kernels change tiling there.
DECODE_TOKENS = (1, 2, 4, 8, *range(16, 256, 8), *range(256, 513, 16))
MIXED_TOKENS = (16, *range(32, 256, 32), *range(256, 512, 64), *range(512, 2049, 128), 8192)
_MAX_PADDING = 128
_SMALL = 512  # a larger graph has room for one output a row, not one a token
_LONG_PROMPT = 2048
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
        if tokens > max(_SMALL, outputs * _LONG_PROMPT):  # without a graph, long prompts skip most of the last layer
            return None
        layouts = self.decode if decodes_only else self.mixed
        index = bisect_left(DECODE_TOKENS if decodes_only else MIXED_TOKENS, tokens)
        if index >= len(layouts) or layouts[index].rows - tokens > _MAX_PADDING:
            return None
        layout = layouts[index]
        return layout if outputs <= layout.outputs and span_tiles * TILE_FIELDS <= layout.span_tiles else None


def _covering(counts: tuple[int, ...], limit: int) -> tuple[int, ...]:
    return tuple(count for count in counts[: bisect_left(counts, limit) + 1] if count <= limit + _MAX_PADDING)


def graph_bytes(token_bytes: int, hidden_bytes: int, num_layers: int, max_tokens: int) -> int:
    """What one set of graphs keeps: the largest step's activations, all results, and the driver's nodes."""
    counts = DECODE_TOKENS + _covering(MIXED_TOKENS, max_tokens)
    results = hidden_bytes * sum(min(count, _SMALL) for count in counts)
    return token_bytes * max(counts) + results + len(counts) * num_layers * (128 << 10)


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
