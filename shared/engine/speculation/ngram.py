"""Guessing a sequence's next tokens, for one step to check together."""

from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

MAX_RUNNING = 8  # in larger batches, drafts cost the others more than they save
MIN_MATCH, MAX_MATCH = 3, 8  # tokens at the sequence's end that must have appeared before
MIN_DRAFT, FIRST_DRAFT, MAX_DRAFT = 2, 4, 15
MAX_PAUSE = 64  # tokens


class Draftable(Protocol):
    """A sequence. It is hashed by identity and weakly referenced, and its tokens only ever grow."""

    @property
    def token_ids(self) -> list[int]: ...


class Drafter(Protocol):
    def worthwhile(self, num_running: int) -> bool:
        """Whether to draft at all in a batch of this size."""

    def may_propose(self, seq: Draftable) -> bool:
        """False if it would propose nothing, now or after any one more token."""

    def propose(self, seq: Draftable, limit: int) -> list[int]:
        """At most `limit` tokens that may come next; often none."""

    def observe(self, seq: Draftable, drafted: int, accepted: int) -> None:
        """Learns how a proposal fared."""


@dataclass(slots=True)
class _History:
    text: str = ""  # a character for each token, so that str.rfind does the searching
    draft_length: int = FIRST_DRAFT
    pause: int = 0  # how many tokens to sit out after the next miss
    resume_at: int = 0  # a length of the sequence


class NgramDrafter:
    """Proposes what followed the last time that the sequence's final tokens appeared in it."""

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Draftable, _History] = WeakKeyDictionary()

    def worthwhile(self, num_running: int) -> bool:
        return num_running <= MAX_RUNNING

    def may_propose(self, seq: Draftable) -> bool:
        history = self._history(seq)
        text = history.text
        return len(text) + 1 >= history.resume_at and text.rfind(text[1 - MIN_MATCH :], 0, len(text) - 1) >= 0

    def propose(self, seq: Draftable, limit: int) -> list[int]:
        history, tokens = self._history(seq), seq.token_ids
        if limit <= 0 or len(tokens) < history.resume_at:
            return []
        start = _after_longest_match(history.text)
        if start is None:
            return []
        period = len(tokens) - start  # a copy that reaches the end goes on into itself
        return [tokens[start + i % period] for i in range(min(limit, history.draft_length))]

    def observe(self, seq: Draftable, drafted: int, accepted: int) -> None:
        if not drafted:
            return
        history = self._history(seq)
        if accepted == drafted:
            history.draft_length = min(2 * history.draft_length, MAX_DRAFT)
        else:
            history.draft_length = max((history.draft_length + accepted) // 2, MIN_DRAFT)
        if accepted:
            history.pause //= 2
        else:
            history.resume_at = len(seq.token_ids) + history.pause
            history.pause = min(2 * history.pause + 1, MAX_PAUSE)

    def _history(self, seq: Draftable) -> _History:
        history = self._histories.setdefault(seq, _History())
        history.text += "".join(map(chr, seq.token_ids[len(history.text) :]))
        return history


def _after_longest_match(text: str) -> int | None:
    """Where the latest of the longest earlier copies of the text's ending ends."""
    end = None
    for size in range(MIN_MATCH, min(MAX_MATCH + 1, len(text))):
        # A longer match ends no later than a shorter one, so all sizes together scan the text once.
        found = text.rfind(text[-size:], 0, end or len(text) - 1)
        if found < 0:
            break
        end = found + size
    return end
