"""CUDA graphs of the decoder, for steps so small that launching their kernels would take longer than running them."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kvrelay.shared.kernels.step_input import StepShape

# A step is padded to the next of these token counts. All powers of two are among them: kernels change tiling there.
_DECODE_TOKENS = (1, 2, 4, 8, *range(16, 256, 8), *range(256, 513, 16))
_MIXED_TOKENS = (16, *range(32, 256, 32), *range(256, 512, 64), *range(512, 2049, 128), 8192)
_MAX_PADDING = 128  # A step that would need more padding tokens runs without a graph.
_SMALL = 512  # A larger graph has room for one output a row, not one a token.
_LONG_PROMPT = 2048  # With more tokens than this for each output, only a launch-bound step has a graph.
# In a model no wider than this, even a prefill worker's full step takes longer to launch than to run.
_NARROW_HIDDEN_SIZE, _NARROW_STEP_TOKENS = 1024, 4096
_NODE_BYTES_PER_LAYER = 128 << 10  # The driver keeps about this much of a graph.

GraphKey = tuple[StepShape, tuple[Hashable, ...]]
"""A graph's shape, and the key of each step input."""

K = TypeVar("K")


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: Tensor  # Graphs that were captured together share their memory, so it lasts until the next replay of any.


class GraphShapes:
    """The shapes that captured steps are padded to."""

    def __init__(self, max_rows: int, max_tokens: int, hidden_size: int) -> None:
        self._mixed_tokens = _mixed_tokens(hidden_size)
        self._launch_bound_tokens = _launch_bound_tokens(hidden_size)
        self._decode = [StepShape(tokens, 0, decodes_only=True) for tokens in _covering(_DECODE_TOKENS, max_rows)]
        self._mixed = [
            StepShape(tokens, min(tokens, max(_SMALL, max_rows)), decodes_only=False)
            for tokens in _covering(self._mixed_tokens, max_tokens)
        ]
        self.all = self._decode + self._mixed

    def fit(self, step: StepShape) -> StepShape | None:
        """The shape that a step is padded to, or None if it runs without a graph."""
        # Without a graph, long prompts skip most of the last layer.
        if step.num_tokens > max(self._launch_bound_tokens, step.num_outputs * _LONG_PROMPT):
            return None
        shapes, counts = (self._decode, _DECODE_TOKENS) if step.decodes_only else (self._mixed, self._mixed_tokens)
        if (index := bisect_left(counts, step.num_tokens)) >= len(shapes):
            return None
        shape = shapes[index]
        fits = shape.num_tokens - step.num_tokens <= _MAX_PADDING and step.num_outputs <= shape.num_outputs
        return shape if fits else None


def most_padded_tokens(max_tokens: int) -> int:
    return max_tokens + _MAX_PADDING


def graph_bytes(
    scratch_bytes: Callable[[int], int], hidden_size: int, itemsize: int, num_layers: int, max_tokens: int
) -> int:
    """What one set of graphs keeps: the largest step's activations, all results, and the driver's nodes."""
    counts = _DECODE_TOKENS + _covering(_mixed_tokens(hidden_size), max_tokens)
    results = hidden_size * itemsize * sum(min(count, _SMALL) for count in counts)
    return scratch_bytes(max(counts)) + results + len(counts) * num_layers * _NODE_BYTES_PER_LAYER


def capture(steps: dict[K, Callable[[], Callable[[], Tensor]]]) -> dict[K, Graph]:
    """Each of `steps` stages its inputs when it is called, and returns what launches its kernels.

    Give the largest first, so that the others fit in its memory.
    """
    graphs, pool, stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for key, stage in steps.items():
            launch = stage()
            launch()  # Libraries set themselves up for a new shape or stream, which they cannot do during a capture.
            graph = torch.cuda.CUDAGraph()
            with _no_garbage_collection():
                graph.capture_begin(pool, capture_error_mode="thread_local")
                result = launch()
                graph.capture_end()
            graph.replay()  # The first replay uploads the graph.
            graphs[key] = Graph(graph.replay, result)
    stream.synchronize()
    torch.cuda.empty_cache()
    return graphs


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection may destroy an earlier model's graphs, which fails the capture and every CUDA call after it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _launch_bound_tokens(hidden_size: int) -> int:
    """Up to so many tokens, a graph pays for long prompts too."""
    return _NARROW_STEP_TOKENS if hidden_size <= _NARROW_HIDDEN_SIZE else _SMALL


def _mixed_tokens(hidden_size: int) -> tuple[int, ...]:
    """The largest launch-bound step is always among them."""
    return tuple(sorted({*_MIXED_TOKENS, _launch_bound_tokens(hidden_size)}))


def _covering(counts: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """Those of `counts` that a step of up to `limit` tokens can be padded to."""
    return tuple(count for count in counts[: bisect_left(counts, limit) + 1] if count <= most_padded_tokens(limit))
