"""CUDA graphs that take a few sequences from their hidden states to their next tokens on the host.

Launched one by one, the output layer, the sampling kernels and their copies are more than half of the host's work
for a step. With a small model, the device would then wait for the host.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.shared.engine.execution.graphs import capture
from kvrelay.shared.engine.sampling.sampler import PendingSamples
from kvrelay.shared.kernels import pinned_copy
from kvrelay.shared.kernels.reference.sampling import RECORD_WORDS, SAMPLING_RECORD, sampling_record
from kvrelay.shared.models.model import Model

MAX_SEQUENCES = 8  # There is a graph for each number up to this.


class SamplingGraphs:
    """Owns the graphs, and the buffers that they read and write. Only the step loop uses it.

    All steps share those buffers, so one step's result must be read before the next is sampled.
    """

    def __init__(self, decoder: Model, last_tokens: Tensor) -> None:
        """It captures the graphs, so make it before any sequence has a row of `last_tokens`."""
        self._decoder, self._last_tokens = decoder, last_tokens
        self._hidden = last_tokens.new_zeros(MAX_SEQUENCES, decoder.config.hidden_size, dtype=decoder.dtype)
        self._host_words = torch.empty(MAX_SEQUENCES * RECORD_WORDS, dtype=torch.int32, pin_memory=True)
        self._host_tokens = torch.empty(MAX_SEQUENCES, dtype=torch.int32, pin_memory=True)
        self._records = self._host_words.numpy().view(SAMPLING_RECORD)
        self._records[:] = sampling_record(key=0, row=0)
        self._graphs = capture({count: partial(self._stage, count) for count in range(MAX_SEQUENCES, 0, -1)})

    def sample(self, hidden: Tensor, records: NDArray[np.void]) -> PendingSamples:
        """As `Sampler.sample`, for the records that `Sampler.records_if_sufficient` gives."""
        count = len(records)
        assert len(hidden) == count
        self._records[:count] = records
        pinned_copy.copy_on_device(hidden, self._hidden)
        replay, tokens = self._graphs[count]
        replay()
        return PendingSamples.without_extras(self._host_tokens[:count], on_device=tokens)

    def _stage(self, count: int) -> Callable[[], Tensor]:
        """Stages an idle step for `capture`. It also has torch load the kernel that copies the states."""
        pinned_copy.copy_on_device(torch.zeros_like(self._hidden[:count]), self._hidden)
        return partial(self._launch, count)

    def _launch(self, count: int) -> Tensor:
        from kvrelay.shared.kernels.triton.sampling import sample_staged  # Only CUDA installations have Triton.

        records = self._last_tokens.new_empty(count * RECORD_WORDS)
        pinned_copy.send(self._host_words[: len(records)], records)
        tokens = sample_staged(self._decoder.logits(self._hidden[:count]), records, self._last_tokens)
        pinned_copy.receive(tokens, self._host_tokens)
        return tokens
