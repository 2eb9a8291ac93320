"""What EAGLE-3 and MTP heads share.

A head's entry at position i is made of a state and of token i + 1, and its logits guess token i + 2. For tokens that
the target has run, the state comes from the target's hidden states at i. Beyond those, it is the head's own from i - 1.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from kvrelay.shared.kernels.batch import Batch, LayerKv
from kvrelay.shared.kernels.reference.decoder import sum_parts
from kvrelay.shared.kernels.step_input import StepInput
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.heads.config import HeadConfig
from kvrelay.shared.models.layers.layer import Layer
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.linear import Linear
from kvrelay.shared.models.weights.loader import WeightLoader


class Advanced(NamedTuple):
    """A head's results, each [outputs, hidden size]."""

    states: Tensor  # The entries at the next positions are made of these.
    hidden: Tensor  # `full_logits` takes these.


class Head(ABC):
    """Owns all weights of a head, but for those that it shares with its target. It runs whole on rank 0.

    Only the thread that runs the steps may use it. Its KV is that of layers 0, 1 and so on of its batches. All
    but `load` may run in a CUDA graph.
    """

    tapped: Tensor  # Each step of the target leaves its tokens' tapped states here, in the batch's order.
    _embedding: Tensor
    _layers: dict[int, Layer]  # The keys are the layers' numbers in the checkpoint, by which they also find their KV.
    _final_norm: Tensor
    _norms_state = True  # The next draft starts from the final norm's result, and not from the residual.

    def __init__(self, config: HeadConfig, weights: WeightLoader, target: Decoder) -> None:
        self.config, self._tapped_width, self._target = config.model, config.tapped_width, target
        self.kernels, self._dtype, self._eps = weights.kernels, weights.dtype, weights.norm_eps
        self._loads, self._linears = weights.loads, weights.linears

    def load(self, checkpoint: Checkpoint) -> None:
        """Fills all weights in place."""
        for load in self._loads:
            load(checkpoint)
        checkpoint.check_all_read()

    def combine(self, tapped: Tensor, batch: Batch) -> Tensor:
        """The states that the target's tapped hidden states amount to: [tokens, hidden size]."""
        return tapped

    def advance(self, states: Tensor, batch: Batch) -> Advanced:
        """Writes the KV of all entries, and returns the results of `batch.outputs`. It leaves `states` as they are."""
        kv = {number: batch.kv[index] for index, number in enumerate(self._layers)}
        batch = dataclasses.replace(batch, kv=kv, shared={})
        residual, update = self._enter(self.kernels.embed(self._embedding, 1.0, batch), states, batch), None
        for index, layer in enumerate(self._layers.values()):
            wanted = batch.outputs if index == len(self._layers) - 1 else None
            mixed = layer.mix(residual, update, batch, wanted)
            if wanted is not None:
                residual, batch = residual.index_select(0, wanted), batch.outputs_only()
                if not len(wanted):
                    return Advanced(residual, residual)
            update = layer.finish(residual, mixed, batch)
        hidden = self.kernels.add_norm(residual, update, self._final_norm, self._eps)
        return Advanced(hidden if self._norms_state else residual, hidden)

    def full_logits(self, hidden: Tensor) -> Tensor:
        """[tokens, the target's vocabulary]. A token that the head cannot draft has -inf."""
        return self._target.logits(hidden)

    def step_inputs(self, kv: dict[int, LayerKv], max_rows: int) -> dict[Hashable, StepInput]:
        inputs: dict[Hashable, StepInput] = {}
        for index, layer in enumerate(self._layers.values()):
            inputs |= layer.mixer.step_inputs(kv[index], max_rows)
        return inputs

    def scratch_bytes(self, num_tokens: int) -> int:
        """An upper estimate of the activations of one step."""
        blocks = max(layer.scratch_bytes(num_tokens) for layer in self._layers.values())
        unpacking = max(linear.scratch_bytes(num_tokens) for linear in self._linears)
        width = 2 * self._tapped_width + 8 * self.config.hidden_size
        return blocks + unpacking + num_tokens * width * self._dtype.itemsize

    @abstractmethod
    def _enter(self, embedded: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """The residual that the first layer starts from, in memory of its own."""

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.kernels.add_norm(x, None, weight, self._eps)

    def _project(self, linear: Linear, x: Tensor, batch: Batch) -> Tensor:
        return sum_parts(linear(x, batch)).to(self._dtype)
