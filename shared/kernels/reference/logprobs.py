"""Log-probabilities of chosen and of likeliest tokens, in plain torch."""

import torch
from torch import Tensor


def score_rows(logits: Tensor, token_ids: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns ids (int64) and their logprobs (float32), both [rows, 1 + top]: the row's token, then its `top` best.

    Of equally likely tokens, which half precision makes common, the lowest id comes first. So a row's results depend
    neither on the other rows, nor on how many of the best those want.
    """
    ids = token_ids[:, None].long()
    if top:
        ids = torch.cat([ids, torch.stack([_best_ids(row, top) for row in logits])], dim=1)
    return ids, torch.log_softmax(logits, dim=-1, dtype=torch.float32).gather(1, ids)


def _best_ids(logits: Tensor, top: int) -> Tensor:
    is_out = logits < logits.topk(top).values[-1]  # No NaN is out, so enough tokens always remain.
    candidates = is_out.logical_not_().nonzero()[:, 0]
    return candidates[logits[candidates].argsort(descending=True, stable=True)[:top]]
