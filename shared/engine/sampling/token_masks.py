"""Turns a sequence's TokenFilter into masks, and joins them with those of its grammar.

A mask depends only on the output so far. So a resumed sequence, here or on another worker, needs no other state.
"""

import functools
import weakref
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kvrelay.shared.engine.sampling.grammar import TokenBits
from kvrelay.shared.grammar.protocol import has_token
from kvrelay.shared.request import SamplingParams
from kvrelay.shared.token_filter import FOUND, ThinkingBudget, TokenFilter, unpack_steps

_unpack_steps_once = functools.lru_cache(maxsize=16)(unpack_steps)


class TokenMask(NamedTuple):
    """What one sample may be."""

    allowed: TokenBits | None  # None allows every token.
    is_forced: bool = False  # Penalties and `min_tokens` do not apply.


class _Phase(Enum):
    WAITING = auto()  # The output may yet begin with the opener.
    THINKING = auto()
    DONE = auto()


class _Place(NamedTuple):
    """Where the output stands in its thinking."""

    phase: _Phase
    marker_state: int = 0
    num_tokens: int = 0
    num_forced: int = 0  # This many tokens of the ending have come.


class _Thinking:
    def __init__(self, budget: ThinkingBudget) -> None:
        self.start = _Place(_Phase.WAITING if budget.opener else _Phase.THINKING)
        self._budget = budget
        self._opener = _unpack_steps_once(budget.opener)
        self._closer = _unpack_steps_once(budget.closer)

    def forced_token(self, place: _Place) -> int | None:
        is_spent = place.phase is _Phase.THINKING and place.num_tokens >= self._budget.max_tokens
        return self._budget.ending[place.num_forced] if is_spent else None

    def after(self, place: _Place, token_id: int) -> _Place:
        if place.phase is _Phase.DONE:
            return place
        if place.phase is _Phase.WAITING:
            state = self._opener.get((place.marker_state, token_id))
            if state is None:
                return _Place(_Phase.DONE)
            return _Place(_Phase.THINKING) if state == FOUND else _Place(_Phase.WAITING, state)
        state = place.marker_state
        if state != FOUND:
            state = self._closer.get((state, token_id)) or self._closer.get((0, token_id), 0)
        # A grammar can overrule the ending, as in the middle of a character. It then begins again.
        num_forced = place.num_forced + 1 if token_id == self.forced_token(place) else 0
        if num_forced == len(self._budget.ending) or (state == FOUND and not num_forced):
            return _Place(_Phase.DONE)
        return _Place(_Phase.THINKING, state, place.num_tokens + 1, num_forced)


@dataclass(slots=True)
class _Ending:
    """A node of a trie over the ends of the output, read backwards."""

    banned: list[int] = field(default_factory=list)
    longer: dict[int, "_Ending"] = field(default_factory=dict)


class _Tables:
    """What is derived from one filter. Its sequences share it, so nothing may change it."""

    def __init__(self, token_filter: TokenFilter, vocab_size: int) -> None:
        self.endings = _Ending()
        for *before, last in token_filter.bad_words:
            node = self.endings
            for token_id in reversed(before):
                node = node.longer.setdefault(token_id, _Ending())
            node.banned.append(last)
        num_bits = -(-vocab_size // 32) * 32
        is_allowed = np.arange(num_bits) < vocab_size
        if token_filter.allowed:
            is_allowed &= (
                np.unpackbits(np.frombuffer(token_filter.allowed, np.uint8), count=num_bits, bitorder="little") > 0
            )
        is_allowed[self.endings.banned] = False
        self.always: TokenBits = np.packbits(is_allowed, bitorder="little").view(np.uint32)
        self.always_masks = bool(token_filter.allowed or self.endings.banned)


class TokenMaskers:
    """Makes a sequence's masker. It keeps each filter's tables for as long as the filter lives."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tables = weakref.WeakKeyDictionary[TokenFilter, _Tables]()

    def new(self, params: SamplingParams, num_prompt_tokens: int) -> "TokenMasker":
        token_filter = params.token_filter
        assert token_filter
        if token_filter not in self._tables:
            self._tables[token_filter] = _Tables(token_filter, self._vocab_size)
        return TokenMasker(params, num_prompt_tokens, self._tables[token_filter], token_filter.thinking)


class TokenMasker:
    """Keeps one sequence's masks in step with its output, at constant cost for each new token."""

    def __init__(
        self, params: SamplingParams, num_prompt_tokens: int, tables: _Tables, budget: ThinkingBudget | None
    ) -> None:
        self._params = params
        self._num_prompt_tokens = num_prompt_tokens
        self._tables = tables
        self._thinking = _Thinking(budget) if budget else None
        self._place = self._thinking.start if self._thinking else _Place(_Phase.DONE)
        self._output: list[int] = []  # The tokens that `_place` accounts for.

    def masks(self, token_ids: list[int], draft_ids: list[int], grammar: list[TokenBits] | None) -> list[TokenMask]:
        """The mask after `token_ids` and after each draft, up to the first that would allow no token.

        `grammar` has the grammar's masks at the same places.
        """
        for token_id in token_ids[self._num_prompt_tokens + len(self._output) :]:
            self._place = self._append(self._place, token_id)
        num_confirmed, place = len(self._output), self._place
        masks = []
        for index in range(1 + len(draft_ids)):
            if index:
                place = self._append(place, draft_ids[index - 1])
            if (mask := self._mask(place, grammar[index] if grammar else None)) is None:
                break
            masks.append(mask)
        del self._output[num_confirmed:]
        return masks

    def _append(self, place: _Place, token_id: int) -> _Place:
        self._output.append(token_id)
        return self._thinking.after(place, token_id) if self._thinking else place

    def _mask(self, place: _Place, grammar: TokenBits | None) -> TokenMask | None:
        tables = self._tables
        forced = self._thinking.forced_token(place) if self._thinking else None
        if forced is not None and (grammar is None or has_token(grammar.view(np.uint8).data, forced)):
            only = np.zeros_like(tables.always)
            only[forced // 32] = 1 << forced % 32
            return TokenMask(only, is_forced=True)

        banned = self._banned_now()
        if not (banned or tables.always_masks):
            return TokenMask(grammar)
        if len(self._output) < self._params.min_tokens:  # Penalties forbid these too, and here they may be the last.
            banned += [token_id for token_id in self._params.stop_token_ids if token_id < 32 * len(tables.always)]
        allowed = tables.always if grammar is None else tables.always & grammar
        if banned:
            allowed, ids = allowed.copy(), np.array(banned, np.uint32)
            np.bitwise_and.at(allowed, ids // 32, ~(np.uint32(1) << ids % 32))
        return TokenMask(allowed) if allowed.any() else None

    def _banned_now(self) -> list[int]:
        """The tokens that would complete a bad word of several tokens."""
        banned: list[int] = []
        node = self._tables.endings
        for token_id in reversed(self._output):
            if token_id not in node.longer:
                break
            node = node.longer[token_id]
            banned += node.banned
        return banned
