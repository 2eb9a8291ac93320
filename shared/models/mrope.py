"""Multimodal RoPE (M-RoPE), in which a token has a position on each of three axes: time, height and width.

Text has the same position on all three, which is ordinary RoPE. An image's tokens share one time, and count their
heights and widths from it. The text after an image goes on from the largest of those, so from there on a token's
position is less than its index. Only rotation uses these positions. A token's place in its page is still its index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Bound
from kvrelay.shared.kernels.spans import ranges
from kvrelay.shared.kernels.step_input import NOTHING, HostStep, Section, Staged, StepInput, StepShape
from kvrelay.shared.models.rope import NUM_AXES, RopePositions


class Grid(NamedTuple):
    """An image's tokens, which run along its width first."""

    start: int  # This is the index of the first token in its sequence.
    height: int
    width: int


def grid_positions(grids: Sequence[Grid]) -> np.ndarray:
    """[axes, tokens]: the positions of a sequence's tokens, up to the last of its last image."""
    pieces, index, position = [], 0, 0
    for start, height, width in grids:
        pieces.append(np.tile(position + np.arange(start - index), (NUM_AXES, 1)))
        position += start - index
        pieces.append(position + np.indices((1, height, width)).reshape(NUM_AXES, -1))
        index, position = start + height * width, position + max(height, width)
    return np.concatenate(pieces, axis=1)


class MropeInput(StepInput):
    """Knows where each row's images are, and gives each step its tokens' positions. Only the step loop uses it.

    A step without image tokens has one position a token, so it has the same kernels and graph as any step of text.
    """

    def __init__(self, axes: Sequence[int], max_rows: int, device: torch.device) -> None:
        """`axes` says by which axis each of the RoPE's frequencies turns."""
        self._axes = torch.tensor(axes, device=device)
        self._positions: dict[int, np.ndarray] = {}  # The `grid_positions` of each row that has images.
        self._stops = np.zeros(max_rows, np.int64)  # Where each row's last image ends.
        self._offsets = np.zeros(max_rows, np.int64)  # A later token's position is its index plus this.

    def assign(self, row: int, grids: Sequence[Grid]) -> None:
        """Steps launched after this call know of these images, which are all that the row's sequence has."""
        positions = self._positions[row] = grid_positions(grids)
        self._stops[row] = stop = positions.shape[1]
        self._offsets[row] = positions.max() + 1 - stop

    def clear(self, row: int) -> None:
        self._positions.pop(row, None)
        self._stops[row] = self._offsets[row] = 0

    def reserve(self, max_tokens: int) -> int:
        return NUM_AXES * max_tokens

    def stage(self, step: HostStep, graph: StepShape | None) -> Staged:
        """The key says whether the tokens have a position for each axis, or one for all."""
        spans, size = step.spans, (graph or step.shape).num_tokens
        starts = spans.starts + self._offsets[spans.rows] if self._positions else spans.starts
        positions = starts if step.shape.decodes_only else ranges(starts, spans.counts)
        if self._positions and (may_have_images := spans.starts < self._stops[spans.rows]).any():
            positions = np.tile(positions, (NUM_AXES, 1))
            for row, start, count, offset in zip(*spans.where(may_have_images), strict=True):
                own = self._positions[row][:, start : start + count]
                positions[:, offset : offset + own.shape[1]] = own
            if (positions != positions[0]).any():
                return Staged([Section(positions, positions.size)], key=True)
            positions = positions[0]  # The axes agree, so those spans had only text.
        return Staged([Section(positions, size)], key=False)

    def idle(self, shape: StepShape) -> list[Staged]:
        return [Staged([Section(NOTHING, shape.num_tokens)], key=False)]

    def bind(self, staged: Staged, views: list[Tensor]) -> Bound:
        return Bound(RopePositions(views[0], self._axes if staged.key else None), outputs=None)
