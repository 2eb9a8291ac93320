"""The logprobs of a prompt as two arrays. As Python objects, 128k tokens with their top 20 would take 300 MiB."""

from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

from kvrelay.shared.request import TokenLogprob

_ROWS_AT_ONCE = 256  # Iteration converts this many rows to Python numbers in one call.


def token_logprob(token_ids: list[int], logprobs: list[float]) -> TokenLogprob:
    """Reads one row: the token that was scored, then the best tokens at its position."""
    return TokenLogprob(token_ids[0], logprobs[0], list(zip(token_ids[1:], logprobs[1:], strict=True)))


class PackedLogprobs(Sequence[TokenLogprob]):
    """A read-only sequence that builds each TokenLogprob when it is read. Both arrays are [tokens, 1 + top]."""

    def __init__(self, token_ids: NDArray[np.int32], logprobs: NDArray[np.float32]) -> None:
        self.token_ids = token_ids
        self.logprobs = logprobs

    @property
    def nbytes(self) -> int:
        return self.token_ids.nbytes + self.logprobs.nbytes

    def has_nan(self) -> bool:
        return bool(np.isnan(self.logprobs[:, 0]).any())

    def __len__(self) -> int:
        return len(self.token_ids)

    @overload
    def __getitem__(self, index: int) -> TokenLogprob: ...
    @overload
    def __getitem__(self, index: slice) -> "PackedLogprobs": ...
    def __getitem__(self, index: int | slice) -> "TokenLogprob | PackedLogprobs":
        if isinstance(index, slice):
            return PackedLogprobs(self.token_ids[index], self.logprobs[index])
        return token_logprob(self.token_ids[index].tolist(), self.logprobs[index].tolist())

    def __iter__(self) -> Iterator[TokenLogprob]:
        for first in range(0, len(self), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            yield from map(token_logprob, self.token_ids[rows].tolist(), self.logprobs[rows].tolist())
