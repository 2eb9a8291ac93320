"""A KV head's checksum: the sum of its signed 32-bit words, each times a weight for its position, modulo 2^64.

Being a sum, it is the same in any order of evaluation, and so on any device. The weights are odd, so a change to one
word always shows; they are pseudo-random, so moved words do too. Stored pages depend on every constant here.
"""

import numpy as np
import torch

# A value is infinite or NaN when all these bits are set. Each mask covers one of the values in a 32-bit word.
NON_FINITE_MASKS = {
    torch.float32: (0x7F800000,),
    torch.bfloat16: (0x7F80, 0x7F800000),
    torch.float16: (0x7C00, 0x7C000000),
    torch.float8_e4m3fn: (0x7F, 0x7F00, 0x7F0000, 0x7F000000),
}


def position_weights(num_words: int) -> torch.Tensor:
    """The first outputs of SplitMix64 from seed 0, made odd."""
    state = np.arange(1, num_words + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((state ^ (state >> np.uint64(31))) | np.uint64(1)).view(np.int64))


def page_checksums(
    words: torch.Tensor, pages: torch.Tensor, weights: torch.Tensor, masks: tuple[int, ...]
) -> torch.Tensor:
    """Checksums some pages of `words`, which is the pool as int32 [pages, heads, words].

    Returns int64 [len(pages), heads + 1]: each head's checksum, then a number that is not zero if the page has a value
    that matches one of `masks`.
    """
    checksums = np.empty((len(pages), words.shape[1] + 1), np.int64)
    # The arithmetic is numpy's, so that it stays off torch's compute threads.
    for row, page in zip(checksums, pages.tolist(), strict=True):
        heads = words[page].numpy()
        row[:-1] = np.einsum("hw,w->h", heads, weights.numpy())
        row[-1] = any(((heads & mask) == mask).any() for mask in masks)
    return torch.from_numpy(checksums)
