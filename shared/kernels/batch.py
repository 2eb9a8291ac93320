"""The records that the decoder hands to kernels, Triton's and their torch twins alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

PADDING_ROW = -1
"""The row of a token that only fills a CUDA graph's batch. It writes no KV, and its hidden state is garbage."""


AddAdapters = Callable[[torch.Tensor, torch.Tensor, int, str], torch.Tensor]
"""Takes a projection's result, its input, its layer and its name, and adds what the tokens' LoRA adapters make."""


class Spans(NamedTuple):
    """Runs of consecutive tokens, each within one sequence, on the host."""

    rows: np.ndarray  # of the page table
    starts: np.ndarray  # position of the first token in its sequence
    counts: np.ndarray
    offsets: np.ndarray  # index of the first token in the batch

    def tails(self, counts: np.ndarray) -> "Spans":
        """The last `counts[i]` tokens of each span, without the spans that this leaves empty."""
        skipped = self.counts - counts
        return Spans(self.rows, self.starts + skipped, counts, self.offsets + skipped).where(counts > 0)

    def where(self, kept: np.ndarray) -> "Spans":
        return Spans(*(column[kept] for column in self))


def integers(values: list[int]) -> np.ndarray:
    return np.fromiter(values, np.int64, len(values))


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`arange(firsts[i], firsts[i] + counts[i])` for every i, end to end."""
    repeated = (firsts - counts.cumsum() + counts).repeat(counts)
    return repeated + np.arange(len(repeated))


@dataclass(slots=True)
class Batch:
    """One step's inputs, on the device. Indices are int32."""

    token_ids: torch.Tensor  # [tokens]; a negative one stands for `last_tokens[row]`
    positions: torch.Tensor  # [tokens]
    rows: torch.Tensor  # [tokens]
    outputs: torch.Tensor | None  # which tokens' hidden states are wanted; None for all
    # How attention covers all tokens, and how it covers the wanted ones: `reference.Groups`, or a list of `Tiles`.
    queries: Any
    output_queries: Any
    last_tokens: torch.Tensor  # [rows]
    page_table: torch.Tensor  # [rows, pages of the longest sequence]
    kv: torch.Tensor  # [pages, KV heads, layers, 2, page size, head size]
    # For all tokens, and for the wanted ones. None if no token has an adapter.
    adapters: AddAdapters | None = None
    output_adapters: AddAdapters | None = None


@dataclass(frozen=True, slots=True)
class Attention:
    """The constants of one layer's attention."""

    layer: int
    scale: float
    window: int  # how many tokens a query sees, itself included; 0 for all
    q_norm: torch.Tensor | None
    k_norm: torch.Tensor | None
    norm_eps: float
    fp8_scales: tuple[float, float]

    def kv_scales(self, kv: torch.Tensor) -> tuple[float, float]:
        """The pool holds K and V divided by these."""
        return self.fp8_scales if kv.dtype == torch.float8_e4m3fn else (1.0, 1.0)
