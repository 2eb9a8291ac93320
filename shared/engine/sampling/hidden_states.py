"""Requests that want a prompt's hidden states: for its tokens' logprobs, or for an embedding."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from kvrelay.shared.engine.sampling.logprobs import prompt_logprobs
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import Pooling, TokenLogprob


class StateReader(Protocol):
    every_token: bool  # if so, the prompt cannot come from a cache; if not, only its last state is read
    logprobs: list[TokenLogprob] | None

    def read(self, hidden: Tensor, start: int, logits: Callable[[Tensor], Tensor]) -> None:
        """Takes the states of positions `start` onward. After a retraction, it starts again from 0."""


class LogprobReader:
    every_token = True

    def __init__(self, token_ids: list[int], top: int) -> None:
        self.logprobs: list[TokenLogprob] | None = None
        self._token_ids = token_ids
        self._top = top

    def read(self, hidden: Tensor, start: int, logits: Callable[[Tensor], Tensor]) -> None:
        scores = prompt_logprobs(hidden, logits, self._token_ids[start + 1 : start + 1 + len(hidden)], self._top)
        self.logprobs = (self.logprobs or [])[:start] + scores


class PoolingReader:
    logprobs: list[TokenLogprob] | None = None

    def __init__(self, pooling: Pooling, num_tokens: int) -> None:
        self.every_token = pooling is Pooling.MEAN
        self._num_tokens = num_tokens
        self._sum: Tensor
        self._vector: Tensor  # on the host

    def read(self, hidden: Tensor, start: int, logits: Callable[[Tensor], Tensor]) -> None:
        total = hidden.float().sum(0)
        self._sum = self._sum + total if start and self.every_token else total
        if start + len(hidden) == self._num_tokens:
            self._vector = (self._sum / (self._num_tokens if self.every_token else 1)).to("cpu", non_blocking=True)

    def vector_bytes(self) -> bytes:
        """The pooled state as float32. Call it once the sequence has ended."""
        if not self._vector.isfinite().all():
            raise RequestError(Code.INTERNAL, "The model's hidden states are NaN or infinite for this input.")
        return self._vector.numpy().tobytes()
