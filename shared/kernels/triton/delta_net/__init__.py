"""The gated delta net in Triton. The reference says what it computes.

A span of one token takes the recurrence as it is written, in one kernel. Longer spans take it a chunk at a time, as
matmuls.
"""

import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import DeltaArgs, LayerState
from kvrelay.shared.kernels.state_steps import StateSteps
from kvrelay.shared.kernels.triton.delta_net.chunked import run_spans
from kvrelay.shared.kernels.triton.delta_net.recurrent import run_singles


def gated_delta(
    qkvz: Tensor, ba: Tensor, steps: StateSteps, args: DeltaArgs, state: LayerState, dtype: torch.dtype
) -> Tensor:
    out = qkvz.new_empty(qkvz.shape[1], len(args.columns) * args.value_dim, dtype=dtype)
    if len(steps.singles):
        run_singles(out, qkvz, ba, steps.singles, args, state)
    if len(steps.spans):
        run_spans(out, qkvz, ba, steps, args, state)
    return out
