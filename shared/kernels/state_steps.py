"""What a step tells the kernels of recurrent layers: which state each span starts from, and where states are written.

A state is named by the first of its slabs. A span is walked in order, in *chunks*, and the state may be written after
any chunk. That is how a snapshot is taken in mid-span, and how the state is kept from before a span's drafts. A span's
source may be one of its targets. No other span of the step writes to either, but several may share a source.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvrelay.shared.kernels.batch import NO_STATE, Bound
from kvrelay.shared.kernels.spans import ranges
from kvrelay.shared.kernels.step_input import NOTHING, HostStep, Section, Staged, StepInput, StepShape

CHUNK_TOKENS = 64
COLUMNS = 4
_PADDING = -1
# A graph has room for so many spans of several tokens, and for so many chunks beyond the full ones.
_GRAPH_SPANS, _GRAPH_SHORT_CHUNKS = 16, 48


class StateSteps(NamedTuple):
    """Each is int32 [rows, COLUMNS], and may have no rows. A row that only fills a graph is -1 throughout.

    A source of NO_STATE stands for zeros, and nothing is written to a target of NO_STATE.
    """

    singles: Tensor  # For each span of one token: that token's index in the batch, its source, its target, and 0.
    spans: Tensor  # For each longer span: its first chunk, its number of chunks, its source, and its first token.
    chunks: Tensor  # For each chunk: its first token, its number of tokens, its target, and its row in `spans`.


class StateStepsInput(StepInput):
    """Stages the `StateSteps`, which all recurrent layers share."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows

    def reserve(self, max_tokens: int) -> int:
        return COLUMNS * 3 * max_tokens

    def stage(self, step: HostStep, graph: StepShape | None) -> Staged:
        tables = _tables(step)
        sizes = [len(table) for table in tables]
        room = self._graph_sizes(graph) if graph else sizes
        fits = all(size <= most for size, most in zip(sizes, room, strict=True))
        return Staged(_sections(tables, room if fits else sizes), key=fits)

    def idle(self, shape: StepShape) -> list[Staged]:
        return [Staged(_sections([NOTHING] * 3, self._graph_sizes(shape)), key=True)]

    def bind(self, staged: Staged, views: list[Tensor]) -> Bound:
        steps = StateSteps(*(view.view(len(view) // COLUMNS, COLUMNS) for view in views))
        return Bound(steps, steps)

    def _graph_sizes(self, shape: StepShape) -> list[int]:
        tokens = shape.num_tokens
        if shape.decodes_only:
            return [tokens, 0, 0]
        chunks = min(tokens, tokens // CHUNK_TOKENS + _GRAPH_SHORT_CHUNKS)
        return [min(tokens, self._max_rows), min(tokens // 2, _GRAPH_SPANS), chunks]


def _sections(tables: list[np.ndarray], sizes: list[int]) -> list[Section]:
    return [Section(table, size * COLUMNS, _PADDING) for table, size in zip(tables, sizes, strict=True)]


def _tables(step: HostStep) -> list[np.ndarray]:
    offsets, counts, (sources, targets, stops) = step.spans.offsets, step.spans.counts, step.states
    is_single = counts == 1
    singles = np.stack([offsets, sources, targets, np.zeros_like(offsets)], axis=1)[is_single]
    if len(singles) == len(counts):
        return [singles, NOTHING, NOTHING]
    firsts, sources = offsets[~is_single], sources[~is_single]

    # A segment is a run of tokens that ends at a stop or with its span. It is cut into chunks from its start.
    ends = np.concatenate([firsts + counts[~is_single], offsets[stops[:, 0]] + stops[:, 1]])
    order = ends.argsort()
    ends, targets = ends[order], np.concatenate([targets[~is_single], stops[:, 2]])[order]
    span_of = firsts.searchsorted(ends) - 1
    begins = np.maximum(firsts[span_of], np.concatenate([[0], ends[:-1]]))
    num_chunks = -(-(ends - begins) // CHUNK_TOKENS)

    chunk_firsts = begins.repeat(num_chunks) + CHUNK_TOKENS * ranges(np.zeros_like(begins), num_chunks)
    chunk_counts = np.minimum(CHUNK_TOKENS, ends.repeat(num_chunks) - chunk_firsts)
    chunk_targets = np.full(len(chunk_firsts), NO_STATE)
    chunk_targets[num_chunks.cumsum() - 1] = targets
    chunk_spans = span_of.repeat(num_chunks)
    per_span = np.bincount(chunk_spans)
    return [
        singles,
        np.stack([per_span.cumsum() - per_span, per_span, sources, firsts], axis=1),
        np.stack([chunk_firsts, chunk_counts, chunk_targets, chunk_spans], axis=1),
    ]
