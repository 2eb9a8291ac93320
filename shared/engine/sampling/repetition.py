"""The tokens that each sequence's repetition penalty applies to, kept on the device as a bit for each token.

A row is sent once, before its sequence's first sample. From then on the sampling kernels add each token themselves, so
the penalty costs the host nothing in a step.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.shared.kernels.pinned_copy import host_buffer, send

_NUM_CACHED_PROMPTS = 8


def seen_bytes(vocab_size: int, max_rows: int) -> int:
    return 4 * max_rows * _num_words(vocab_size)


def _num_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class SeenTokens:
    """Owns `bits`, int32 [rows, words], with the lowest token first. It belongs to the step loop."""

    def __init__(self, vocab_size: int, max_rows: int, device: torch.device) -> None:
        self.bits = torch.zeros((max_rows, _num_words(vocab_size)), dtype=torch.int32, device=device)
        # A request's choices share a prompt, which may be long. The key is the prompt's address, and the value holds
        # the prompt too, so that no other can take that.
        self._of_prompts: dict[int, tuple[list[int], NDArray[np.int32]]] = {}

    def fill(self, row: int, prompt_ids: list[int], output_ids: list[int]) -> None:
        """Call it only once the last step's samples have been read: many rows could overwrite them in pinned memory."""
        if id(prompt_ids) not in self._of_prompts:
            if len(self._of_prompts) == _NUM_CACHED_PROMPTS:
                del self._of_prompts[next(iter(self._of_prompts))]
            self._of_prompts[id(prompt_ids)] = prompt_ids, self._pack(prompt_ids)
        _, prompt_bits = self._of_prompts[id(prompt_ids)]
        host = host_buffer(self.bits.shape[1], self.bits.device)
        np.bitwise_or(prompt_bits, self._pack(output_ids), out=host.numpy())
        send(host, self.bits[row])

    def _pack(self, token_ids: list[int]) -> NDArray[np.int32]:
        is_seen = np.zeros(32 * self.bits.shape[1], np.bool_)
        is_seen[token_ids] = True
        return np.packbits(is_seen, bitorder="little").view(np.int32)
