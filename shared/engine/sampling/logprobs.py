"""Log-probabilities under the model's own distribution, in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.shared.kernels.reference import logprobs as reference
from kvrelay.shared.kernels.reference.sampling import SCRATCH_ROWS
from kvrelay.shared.packed_logprobs import PackedLogprobs


def score_tokens(logits_of: Callable[[slice], Tensor], token_ids: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns ids and their logprobs, both [N, 1 + top]: each of `token_ids` [N], then the best of its row.

    Asks for the logits a few rows at a time, and does not wait for the device.
    """
    score_rows = reference.score_rows
    if token_ids.is_cuda:
        from kvrelay.shared.kernels.triton import logprobs as triton_logprobs  # Only CUDA installations have Triton.

        score_rows = triton_logprobs.score_rows
    ids, values = [], []
    for first in range(0, len(token_ids), SCRATCH_ROWS):
        rows = slice(first, first + SCRATCH_ROWS)
        logits = logits_of(rows)
        own_ids, own_values = score_rows(logits, token_ids[rows], min(top, logits.shape[1]))
        ids.append(own_ids)
        values.append(own_values)
    return torch.cat(ids), torch.cat(values)


def prompt_logprobs(
    hidden: Tensor, logits_fn: Callable[[Tensor], Tensor], target_ids: list[int], top: int
) -> PackedLogprobs:
    """Scores `target_ids[i]` as the token that follows `hidden[i]`. Waits for the device."""
    targets = torch.tensor(target_ids, device=hidden.device)
    ids, values = score_tokens(lambda rows: logits_fn(hidden[: len(targets)][rows]), targets, top)
    return PackedLogprobs(ids.to("cpu", torch.int32).numpy(), values.cpu().numpy())
