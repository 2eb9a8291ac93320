"""Presence and frequency penalties, `logit_bias` and `min_tokens` for one sequence, as a sparse table of offsets.

A table has the form of `Edit.adjustments`: a row for each token, with its id and the offset to its logit. None of these
options looks at the prompt. The repetition penalty does, and is in `repetition`.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from kvrelay.shared.request import SamplingParams

Table = NDArray[np.float32]

_TOKEN, _OFFSET = range(2)  # The columns of a table.
_NUM_CACHED_TABLES = 8
_SPARE_ROWS = 64


def needs_penalties(params: SamplingParams) -> bool:
    return _counts_tokens(params) or bool(params.logit_bias or (params.min_tokens and params.stop_token_ids))


def _counts_tokens(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty)


class InitialTable:
    """The adjustments before any output. A request's sequences share it, so nothing may change it."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        biased_ids = np.fromiter(params.logit_bias, np.int64)
        stop_ids = np.fromiter(params.stop_token_ids if params.min_tokens else (), np.int64)
        stop_ids = stop_ids[stop_ids < vocab_size]  # The model can never sample the others.
        self.token_ids = np.unique(np.concatenate([biased_ids, stop_ids]))  # Sorted, one for each row.
        self.table = np.zeros((len(self.token_ids), 2), np.float32)
        self.table[:, _TOKEN] = self.token_ids
        self.table[self.token_ids.searchsorted(biased_ids), _OFFSET] = list(params.logit_bias.values())
        self._stop_rows = self.token_ids.searchsorted(stop_ids)
        self.table_without_stops = self.forbid_stops(self.table) if params.min_tokens else self.table

    def forbid_stops(self, table: Table) -> Table:
        """A copy of `table`, which starts with this one's rows, under which no stop token can be sampled."""
        table = table.copy()
        table[self._stop_rows, _OFFSET] = -math.inf
        return table

    def find_row(self, token_id: int) -> int | None:
        row = int(self.token_ids.searchsorted(token_id))
        return row if row < len(self.token_ids) and self.token_ids[row] == token_id else None


class InitialTables:
    """Keeps the latest tables, so that sequences with the very same bias object build one between them."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # A key has the address of a bias. Its value holds the bias too, so that no other can take the address.
        self._recent: OrderedDict[Hashable, tuple[InitialTable, object]] = OrderedDict()

    def get(self, params: SamplingParams) -> InitialTable:
        stop_ids = params.stop_token_ids if params.min_tokens else None
        key = (id(params.logit_bias), stop_ids)
        if key not in self._recent:
            self._recent[key] = (InitialTable(params, self._vocab_size), params.logit_bias)
            if len(self._recent) > _NUM_CACHED_TABLES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key][0]


class Penalties:
    """Keeps one sequence's table in step with its output, at constant cost for each new token."""

    def __init__(self, params: SamplingParams, num_prompt_tokens: int, initial: InitialTable) -> None:
        self._params = params
        self._initial = initial
        self._counts_tokens = _counts_tokens(params)
        self._num_prompt_tokens = num_prompt_tokens
        self._num_counted = num_prompt_tokens  # The sequence's tokens before this position are accounted for.
        self._counts: Counter[int] = Counter()  # How often each token is in the output.
        self._rows: dict[int, int] = {}  # The row of each token that has been counted.
        self._table = initial.table  # It is copied before the first change, and then has spare rows.
        self._num_rows = len(initial.table)

    def adjustments(self, token_ids: list[int], draft_ids: list[int]) -> list[Table | None]:
        """The table for the sample after `token_ids`, and after each draft. They are valid until the next call."""
        num_output_tokens = len(token_ids) - self._num_prompt_tokens
        if not self._counts_tokens:
            return [self._unchanging_table(num_output_tokens + index) for index in range(1 + len(draft_ids))]

        self._count_all(token_ids[self._num_counted :])
        self._num_counted = len(token_ids)
        tables: list[Table | None] = []
        for index, draft_id in enumerate(draft_ids):
            tables.append(self._current_table(num_output_tokens + index).copy())
            self._count(draft_id, 1)
        last = self._current_table(num_output_tokens + len(draft_ids))
        tables.append(last.copy() if draft_ids else last)
        for draft_id in draft_ids:
            self._count(draft_id, -1)
        return tables

    def _unchanging_table(self, num_output_tokens: int) -> Table | None:
        if num_output_tokens < self._params.min_tokens:
            return self._initial.table_without_stops
        return self._initial.table if self._params.logit_bias else None

    def _current_table(self, num_output_tokens: int) -> Table:
        table = self._table[: self._num_rows]
        return self._initial.forbid_stops(table) if num_output_tokens < self._params.min_tokens else table

    def _count_all(self, token_ids: list[int]) -> None:
        if len(token_ids) == 1:
            self._count(token_ids[0], 1)
        else:  # A resumed sequence may bring a long output, and few distinct tokens.
            for token_id, count in Counter(token_ids).items():
                self._count(token_id, count)

    def _count(self, token_id: int, change: int) -> None:
        params = self._params
        count = self._counts[token_id] = self._counts[token_id] + change
        row = self._rows[token_id] if token_id in self._rows else self._claim_row(token_id)
        offset = params.logit_bias.get(token_id, 0.0)
        if count:
            offset -= params.presence_penalty + params.frequency_penalty * count
        self._table[row] = token_id, offset

    def _claim_row(self, token_id: int) -> int:
        if self._num_rows == len(self._table):  # It is full, or still the shared one.
            spare = np.zeros((_SPARE_ROWS + len(self._rows), 2), np.float32)
            self._table = np.concatenate([self._table, spare])
        row = self._initial.find_row(token_id)
        if row is None:
            row = self._num_rows
            self._num_rows += 1
        self._rows[token_id] = row
        return row
