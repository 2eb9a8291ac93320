"""Penalties, `logit_bias` and `min_tokens` for one sequence, as a sparse table of adjustments to its logits."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kvrelay.shared.request import SamplingParams

_MAX_REPETITION_PENALTY = 1e12  # this and its inverse keep a logit finite in float32


def needs_penalties(params: SamplingParams) -> bool:
    return _counts_tokens(params) or bool(params.logit_bias or (params.min_tokens and params.stop_token_ids))


def _counts_tokens(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


class Penalties:
    """Keeps the table of `Edit.adjustments` in step with a sequence, at constant cost for each new token."""

    def __init__(self, params: SamplingParams, prompt: list[int], vocab_size: int) -> None:
        self._params = params
        self._vocab_size = vocab_size
        self._counts_tokens = _counts_tokens(params)
        self._repetition = min(max(params.repetition_penalty, 1 / _MAX_REPETITION_PENALTY), _MAX_REPETITION_PENALTY)
        self._num_prompt_tokens = len(prompt)
        self._length = len(prompt)  # tokens accounted for
        self._counts: Counter[int] = Counter()  # of the output's tokens

        in_prompt = list(set(prompt)) if params.repetition_penalty != 1 else []
        self._num_prompt_slots = len(in_prompt)  # the table starts with these
        self._slots = {token: slot for slot, token in enumerate(in_prompt)}
        self._table = np.zeros((len(in_prompt) + 64, 3), np.float32)
        self._table[: len(in_prompt), 0] = in_prompt
        self._table[:, 1] = self._repetition
        for token in (*params.logit_bias, *(params.stop_token_ids if params.min_tokens else ())):
            self._write(token)

    def adjustments(self, token_ids: list[int], draft_ids: list[int]) -> list[NDArray[np.float32] | None]:
        """The table for the draw after `token_ids`, and after each draft. They are valid until the next call."""
        for token in token_ids[self._length :]:
            self._count(token, 1)
        if not (self._counts_tokens or self._params.logit_bias or self._too_short()):
            return [None] * (1 + len(draft_ids))
        if not draft_ids:
            return [self._table[: len(self._slots)]]
        tables: list[NDArray[np.float32] | None] = [self._table[: len(self._slots)].copy()]
        for token in draft_ids:
            self._count(token, 1)
            tables.append(self._table[: len(self._slots)].copy())
        for token in draft_ids:
            self._count(token, -1)
        return tables

    def _too_short(self) -> bool:
        return self._length - self._num_prompt_tokens < self._params.min_tokens

    def _count(self, token: int, change: int) -> None:
        was_too_short = self._too_short()
        self._length += change
        if self._counts_tokens:
            self._counts[token] += change
            self._write(token)
        if self._too_short() != was_too_short:
            for stop in self._params.stop_token_ids:
                self._write(stop)

    def _write(self, token: int) -> None:
        if not 0 <= token < self._vocab_size:  # a stop id that the model can never draw
            return
        params = self._params
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._table):
            self._table = np.concatenate([self._table, self._table])
        count = self._counts.get(token, 0)
        offset = params.logit_bias.get(token, 0.0)
        if count:
            offset -= params.presence_penalty + params.frequency_penalty * count
        if token in params.stop_token_ids and self._too_short():
            offset = -math.inf
        self._table[slot] = token, self._repetition if count or slot < self._num_prompt_slots else 1.0, offset
