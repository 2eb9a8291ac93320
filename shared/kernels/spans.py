"""A step's tokens as arrays on the host."""

from typing import NamedTuple

import numpy as np


class Spans(NamedTuple):
    """Runs of consecutive tokens, each within one sequence."""

    rows: np.ndarray  # Each span's row in the page tables.
    starts: np.ndarray  # The position of the first token in its sequence.
    counts: np.ndarray
    offsets: np.ndarray  # The index of the first token in the batch.

    def tails(self, counts: np.ndarray) -> "Spans":
        """The last `counts[i]` tokens of each span, without the spans that this leaves empty."""
        skipped = self.counts - counts
        return Spans(self.rows, self.starts + skipped, counts, self.offsets + skipped).where(counts > 0)

    def where(self, kept: np.ndarray) -> "Spans":
        return Spans(*(column[kept] for column in self))


class Prefixes(NamedTuple):
    """Groups of consecutive decoding tokens whose sequences begin with the same pages; see `StepPlan`."""

    offsets: np.ndarray  # The index of the first token in the batch, which is also that of its span.
    counts: np.ndarray
    lengths: np.ndarray  # How many tokens they share.


NO_PREFIXES = Prefixes(*np.empty((3, 0), np.int64))


def integers(values: list[int]) -> np.ndarray:
    return np.fromiter(values, np.int64, len(values))


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`arange(firsts[i], firsts[i] + counts[i])` for every i, end to end."""
    repeated = (firsts - counts.cumsum() + counts).repeat(counts)
    return repeated + np.arange(len(repeated))
