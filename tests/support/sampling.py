"""Sequences, a stand-in model and kernel cases for the sampler's tests."""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch

from kvrelay.shared.engine.sampling.grammar import Grammar
from kvrelay.shared.engine.sampling.sampler import Sampler
from kvrelay.shared.kernels.reference import sampling
from kvrelay.shared.request import Prompt, Request, SamplingParams


@dataclass(eq=False)
class Seq:
    sampling: SamplingParams = field(default_factory=SamplingParams)
    token_ids: list[int] = field(default_factory=lambda: [5, 6, 7])
    num_prompt_tokens: int = 3
    row: int = 0
    draft_ids: list[int] = field(default_factory=list)
    grammar: Grammar | None = None

    @functools.cached_property
    def request(self):
        return Request("test", Prompt(self.token_ids[: self.num_prompt_tokens]), self.sampling)


def bound_sampler(seqs, vocab, device="cpu"):
    """A sampler with a row for each sequence, and its last_tokens."""
    last_tokens = torch.full((len(seqs),), -7, dtype=torch.int32, device=device)
    sampler = Sampler(vocab, last_tokens)
    for row, seq in enumerate(seqs):
        seq.row = row
        sampler.bind(seq)
    return sampler, last_tokens


def sample_once(logits, params):
    """One sample for each of `params`, all from the same `logits` unless it has a row for each."""
    seqs = [Seq(each) for each in params]
    sampler, _ = bound_sampler(seqs, logits.shape[-1], logits.device)
    return sampler.sample(logits.expand(len(seqs), -1), seqs).result()


def bigram_model(vocab, seed=0):
    """Row t holds the logits that follow token t."""
    return 2 * torch.randn(vocab, vocab, generator=torch.Generator().manual_seed(seed))


def generate(model, seq, propose=lambda seq: []):
    """Runs a sequence to its end. Returns its output, its logprobs, and the number of steps."""
    sampler, last_tokens = bound_sampler([seq], model.shape[1], model.device)
    params, logprobs, steps = seq.sampling, [], 0
    while True:
        seq.draft_ids = propose(seq)
        [sample] = sampler.sample(model[[seq.token_ids[-1], *seq.draft_ids]], [seq]).result()
        steps += 1
        if sample.error:
            raise sample.error
        assert not sample.token_ids or last_tokens.tolist() == sample.token_ids[-1:]
        done = sample.ended
        for i, token in enumerate(sample.token_ids):
            seq.token_ids.append(token)
            logprobs += (sample.logprobs or [])[i : i + 1]
            if token in params.stop_token_ids or len(seq.token_ids) - seq.num_prompt_tokens == params.max_tokens:
                done = True
                break
        if done:
            return seq.token_ids[seq.num_prompt_tokens :], logprobs, steps


def kernel_case(vocab, dtype, count, seed=0):
    """Logits, records and edits that mix every option, with broken rows and two sequences that have drafts."""
    rng = np.random.default_rng(seed)
    logits = torch.from_numpy(rng.normal(size=(count, vocab)) * rng.choice([0.5, 3], (count, 1))).to(dtype)
    shapes = [
        (0, 0, 1, 0),
        (0.6, 0, 1, 0),
        (1, 20, 1, 0),
        (0.8, 0, 0.9, 0),
        (1, 0, 1, 0.1),
        (1.3, 50, 0.7, 0.02),
        (2, vocab - 3, 0.5, 0),
        (1e-5, 0, 1e-9, 1),
        (1e6, 0, 1, 0),
    ]
    keys = rng.integers(2**64, size=count, dtype=np.uint64)
    options = [dict(zip(("temperature", "top_k", "top_p", "min_p"), shape, strict=True)) for shape in shapes]
    records = np.stack(
        [sampling.sampling_record(key=keys[i], row=i, **options[i % len(options)]) for i in range(count)]
    )
    records["repetition_penalty"] = rng.choice([1, 0.7, 1.5], count)
    records["repetition_penalty"][:7] = 4 * [1.5] + 3 * [0.7]
    records["row"][:7] = 4 * [0] + 3 * [4]
    logits[1:4] = logits[0]  # So a draft that is not penalized would be sampled again.
    records["temperature"][:4] = records["top_k"][:4] = 0
    seen = torch.from_numpy(rng.integers(-(2**31), 2**31, (count, -(-vocab // 32)), dtype=np.int32))
    seen[0] = 0
    edits = {}
    for index in range(9, count, 2):
        ids = rng.permutation(vocab)[: min(vocab // 2, 700)]
        offsets = np.where(rng.random(len(ids)) < 0.1, -np.inf, 3 * rng.normal(size=len(ids)))
        adjustments = np.stack([ids, offsets], axis=1).astype(np.float32)
        allowed = rng.integers(2**32, size=-(-vocab // 32), dtype=np.uint32)
        edits[index] = sampling.Edit(adjustments if index % 8 != 1 else None, allowed if index % 8 != 3 else None)
    edits[21] = sampling.Edit(edits[13].adjustments, edits[13].allowed)  # Choices share a table and a mask.
    logits[10, vocab - 1], logits[12, 0], logits[14], logits[18, 9] = np.nan, np.inf, -np.inf, np.nan
    logits[20, 5:] = -np.inf  # fewer than top_k are left

    records["count"][:7] = 4, 0, 0, 0, 3, 0, 0
    for index in (0, 1, 2, 4, 5):  # The second draft is wrong, and the others are right.
        tokens = sampling.sample_tokens(logits[:7], records[:7], {}, torch.zeros(7, dtype=torch.int32), seen.clone())
        records["draft"][index] = (tokens[index] + (index == 1)) % vocab
    return logits, records, edits, seen


def check_against_twin(sample_tokens, logits, records, edits, seen, device="cpu"):
    expected_last = torch.full((len(records),), -7, dtype=torch.int32)
    last, own_seen = expected_last.to(device, copy=True), seen.to(device, copy=True)
    expected = sampling.sample_tokens(logits, records, edits, expected_last, seen)
    assert sample_tokens(logits.to(device), records, edits, last, own_seen).tolist() == expected.tolist()
    assert last.tolist() == expected_last.tolist()
    assert torch.equal(own_seen.cpu(), seen)
