"""A check of the kernels for logprobs. It runs on the reference, in Triton's interpreter, and on a GPU."""

import torch


def check_score_rows(score_rows, device, dtype, vocab):
    torch.manual_seed(0)
    logits = (3 * torch.randn(5, vocab, device=device)).round().to(dtype)  # so that the best of a row tie
    logits[1], logits[2, 3:], logits[4, 7] = 0, -torch.inf, torch.nan
    logits[1, ::2] = -0.0
    token_ids = torch.tensor([0, vocab - 1, 1, 9, 2], dtype=torch.int32, device=device)
    ids, logprobs = score_rows(logits, token_ids, 20)
    best = logits.float().cpu().argsort(descending=True, stable=True)[:, :20]
    assert torch.equal(ids.cpu(), torch.cat([token_ids[:, None].cpu(), best], 1))
    torch.testing.assert_close(logprobs, logits.float().log_softmax(-1).gather(1, ids), equal_nan=True)
    for top in (0, 3):
        alone_ids, alone_logprobs = score_rows(logits[3:4], token_ids[3:4], top)
        assert torch.equal(alone_ids, ids[3:4, : 1 + top])
        assert torch.equal(alone_logprobs, logprobs[3:4, : 1 + top])
