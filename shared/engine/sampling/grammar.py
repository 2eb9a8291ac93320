"""Structured output: which tokens a sequence's grammar allows next.

llguidance runs in matcher processes; see kvrelay.shared.grammar. This module adds the rules about stop tokens, and
moves all of a step's grammars at once.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.shared.errors import RequestError, invalid
from kvrelay.shared.grammar.process import Mask, MatcherProcess, Move, run_moves
from kvrelay.shared.grammar.protocol import Action, has_token

TokenBits = NDArray[np.uint32]
"""A set of tokens, as a bit for each, lowest first."""

MASK_PATIENCE_SECONDS = 0.1
"""A step waits this long for masks. A sequence whose mask is later sits out steps, and the others go on."""


class _Allowed(NamedTuple):
    """A mask, under the rules about stop tokens."""

    tokens: TokenBits
    has_text: bool


@dataclass(frozen=True, slots=True)
class _TokenKinds:
    stops: TokenBits
    text: TokenBits  # The tokens that a grammar may use as text.
    _of_masks: weakref.WeakKeyDictionary[Mask, _Allowed] = field(default_factory=weakref.WeakKeyDictionary)

    def allowed_by(self, mask: Mask) -> _Allowed:
        """It is worked out once for a mask, and so the sequences that share the mask share one upload too."""
        if (allowed := self._of_masks.get(mask)) is None:
            text = mask.bits & self.text
            allowed = _Allowed(text | self.stops if mask.is_complete else text, has_text=bool(text.any()))
            self._of_masks[mask] = allowed
        return allowed


@functools.lru_cache(maxsize=64)
def _token_kinds(
    vocab_size: int, tokenizer_size: int, eos_ids: tuple[int, ...], stop_ids: frozenset[int]
) -> _TokenKinds:
    num_bits = -(-vocab_size // 32) * 32
    is_stop = np.zeros(num_bits, np.bool_)
    is_stop[[token_id for token_id in stop_ids if 0 <= token_id < vocab_size]] = True
    is_text = (np.arange(num_bits) < min(vocab_size, tokenizer_size)) & ~is_stop
    is_text[[token_id for token_id in eos_ids if token_id < vocab_size]] = False
    return _TokenKinds(
        stops=np.packbits(is_stop, bitorder="little").view(np.uint32),
        text=np.packbits(is_text, bitorder="little").view(np.uint32),
    )


class Grammar:
    """One sequence's place in its grammar. The step loop moves it, and the event loop closes it.

    Stop tokens are allowed exactly where the text so far is complete. Once nothing else can follow, the grammar has
    `ended`, and that ends the sequence whatever `min_tokens` and `ignore_eos` say. If it cannot go on, it has `error`.
    """

    def __init__(
        self, process: MatcherProcess, vocab_size: int, stop_ids: frozenset[int], on_close: Callable[[], None]
    ) -> None:
        self.ended = False
        self.error: RequestError | None = None
        self._process = process
        self._matcher_id = process.open_matcher()
        self._on_close = on_close
        self._stop_ids = stop_ids
        self._advancing: Move | None = None  # This move's mask is the next one.
        greeting = process.greeting
        self._kinds = _token_kinds(vocab_size, greeting.tokenizer_size, tuple(greeting.eos_token_ids), stop_ids)
        self._arrive_at(process.first_mask)

    def replay(self, token_ids: list[int]) -> bool:
        """Moves past output that an earlier worker generated. It blocks, and may be called on any thread.

        It returns False, and has not moved, if its process is busy for long.
        """
        move = self._move(Action.REPLAY, token_ids)
        is_known = max(token_ids) < self._process.greeting.tokenizer_size
        if is_known and not self._process.run_if_free(move, MASK_PATIENCE_SECONDS):
            return False
        if not move.masks:
            raise move.error or invalid("The output so far does not follow the grammar.", "output_token_ids")
        self.error = None  # Where the output passed through no longer matters.
        self._arrive_at(move.masks[0])
        return True

    def catch_up(self) -> bool:
        """Takes in the result of its last move. It is False while that is late, and no token may be sampled then."""
        if (move := self._advancing) is None:
            return True
        if not move.is_done:
            return False
        self._advancing = None
        if move.error:
            self.error = move.error
        else:
            self._arrive_at(move.masks[0])
        return True

    def close(self) -> None:
        """Call it once, when the sequence has ended. A step that is still under way gets an error for it."""
        self._process.close_matcher(self._matcher_id)
        self._on_close()

    def _move(self, action: Action, token_ids: list[int]) -> Move:
        return Move(self._process, self._matcher_id, action, token_ids)

    def _arrive_at(self, mask: Mask) -> None:
        self._mask = mask
        self.ended = not self._allows_text(mask)
        if self.ended and not mask.is_complete:
            self.error = invalid("The grammar cannot be completed: it needs a stop token, or one that the model lacks.")

    def _allows_text(self, mask: Mask) -> bool:
        return self._kinds.allowed_by(mask).has_text

    def _allowed(self, mask: Mask) -> TokenBits:
        return self._kinds.allowed_by(mask).tokens

    def _drafts_to_preview(self, draft_ids: list[int]) -> list[int]:
        """The leading drafts that are text, if the first of them is allowed."""
        if not draft_ids or not has_token(self._mask.bits.view(np.uint8).data, draft_ids[0]):
            return []
        text = self._kinds.text.view(np.uint8).data
        return list(itertools.takewhile(functools.partial(has_token, text), draft_ids))


def advance_all(samples: Iterable[tuple[Grammar, list[int]]], patience_seconds: float | None = None) -> None:
    """Moves each grammar past tokens that it allowed. A grammar that cannot go on gets its `error`."""
    moves = {}
    for grammar, token_ids in samples:
        if token_ids[-1] in grammar._stop_ids:
            grammar.ended = True
        else:
            moves[grammar] = grammar._advancing = grammar._move(Action.ADVANCE, token_ids)
    run_moves(list(moves.values()), patience_seconds)
    for grammar in moves:
        grammar.catch_up()


def preview_all(
    drafts: Iterable[tuple[Grammar, list[int]]], patience_seconds: float | None = None
) -> dict[Grammar, list[TokenBits]]:
    """What each grammar allows now, and after each of its drafts for as long as it would go on. None of them moves."""
    allowed, moves = {}, {}
    for grammar, draft_ids in drafts:
        allowed[grammar] = [grammar._allowed(grammar._mask)]
        if not grammar.error and (draft_ids := grammar._drafts_to_preview(draft_ids)):
            moves[grammar] = grammar._move(Action.PREVIEW, draft_ids)
    run_moves(list(moves.values()), patience_seconds)
    for grammar, move in moves.items():
        if move.is_done:  # Otherwise its drafts are dropped.
            grammar.error = move.error
            allowed[grammar] += map(grammar._allowed, itertools.takewhile(grammar._allows_text, move.masks))
    return allowed
