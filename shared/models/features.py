"""Given values in the place of some tokens' embeddings, such as a vision tower's features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Bound
from kvrelay.shared.kernels.step_input import HostStep, Section, Staged, StepInput, StepShape
from kvrelay.shared.models.mesh import Mesh

_WITHOUT_FEATURES = Staged([], key=False)


class FeatureRun(NamedTuple):
    """The features of consecutive tokens of a sequence."""

    start: int  # This is the position of the first token.
    values: Tensor  # [tokens, FeatureInput.width], in the model's dtype, and as a rule on the device.


class Features(NamedTuple):
    """A step's features."""

    indices: Tensor  # int32 [tokens that have features]: where each is in the batch.
    # [those tokens, 1 + depth, hidden size]: their embeddings, then what is added to the inputs of layers 1 to depth.
    values: Tensor

    def enter(self, residual: Tensor, layer: int) -> None:
        """Gives the residual what belongs in it before this layer."""
        if layer == 0:
            residual.index_put_((self.indices,), self.values[:, 0])
        elif layer < self.values.shape[1]:
            residual.index_add_(0, self.indices, self.values[:, layer])


class FeatureInput(StepInput):
    """Knows the features of each row's sequence, and gives each step those of its tokens. Only the step loop uses it.

    A step that has features runs without a CUDA graph, so other steps need no further kernel or graph.
    """

    def __init__(self, hidden_size: int, depth: int, mesh: Mesh) -> None:
        """`depth` layers after the first have features added to their inputs (deepstack)."""
        self.width = (1 + depth) * hidden_size
        self._hidden_size, self._mesh = hidden_size, mesh
        self._runs: dict[int, Sequence[FeatureRun]] = {}  # The key is the row.

    def assign(self, row: int, runs: Sequence[FeatureRun]) -> None:
        """Steps launched after this call use the runs. Only the values of rank 0 count."""
        self._runs[row] = runs

    def clear(self, row: int) -> None:
        self._runs.pop(row, None)

    def reserve(self, max_tokens: int) -> int:
        return max_tokens

    def stage(self, step: HostStep, graph: StepShape | None) -> Staged:
        if not self._runs:
            return _WITHOUT_FEATURES
        indices, pieces = [], []
        spans_with_features = step.spans.where(np.isin(step.spans.rows, list(self._runs)))
        for row, start, count, offset in zip(*spans_with_features, strict=True):
            for run in self._runs[row]:
                first, stop = max(start, run.start), min(start + count, run.start + len(run.values))
                if first < stop:
                    indices.append(np.arange(first, stop) - start + offset)
                    pieces.append(run.values[first - run.start : stop - run.start])
        if not pieces:
            return _WITHOUT_FEATURES
        joined = np.concatenate(indices)
        return Staged([Section(joined, len(joined))], key=True, details=pieces)

    def idle(self, shape: StepShape) -> list[Staged]:
        return [_WITHOUT_FEATURES]

    def bind(self, staged: Staged, views: list[Tensor]) -> Bound | None:
        if staged is _WITHOUT_FEATURES:
            return None
        values = torch.cat([piece.to(views[0].device) for piece in staged.details])
        if self._mesh.size > 1:
            self._mesh.broadcast(values)
        return Bound(Features(views[0], values.view(len(values), -1, self._hidden_size)), outputs=None)
