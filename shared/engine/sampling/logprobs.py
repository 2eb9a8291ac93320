"""Log-probabilities under the model's own distribution, in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.shared.kernels.reference.sampling import SCRATCH_ROWS
from kvrelay.shared.request import TokenLogprob


def score_tokens(logits_of: Callable[[slice], Tensor], token_ids: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns ids and their logprobs, both [N, 1 + top]: each of `token_ids` [N], then the best of its row.

    Asks for the logits a few rows at a time, and does not wait for the device.
    """
    ids, values = [], []
    for first in range(0, len(token_ids), SCRATCH_ROWS):
        rows = slice(first, first + SCRATCH_ROWS)
        logprobs = torch.log_softmax(logits_of(rows), dim=-1, dtype=torch.float32)
        chosen = token_ids[rows, None].long()
        if top:
            chosen = torch.cat([chosen, logprobs.topk(min(top, logprobs.shape[1])).indices], dim=1)
        ids.append(chosen)
        values.append(logprobs.gather(1, chosen))
    return torch.cat(ids), torch.cat(values)


def token_logprob(ids: list[int], values: list[float], top: int) -> TokenLogprob:
    """Reads one row of what `score_tokens` returns."""
    return TokenLogprob(ids[0], values[0], list(zip(ids[1 : 1 + top], values[1 : 1 + top], strict=True)))


def prompt_logprobs(
    hidden: Tensor, logits_fn: Callable[[Tensor], Tensor], target_ids: list[int], top: int
) -> list[TokenLogprob]:
    """Scores `target_ids[i]` as the token that follows `hidden[i]`. Waits for the device."""
    if not target_ids:
        return []
    targets = torch.tensor(target_ids, device=hidden.device)
    ids, values = score_tokens(lambda rows: logits_fn(hidden[: len(targets)][rows]), targets, top)
    return [token_logprob(*row, top) for row in zip(ids.tolist(), values.tolist(), strict=True)]
