"""Drafts by prompt look-up: a sequence's last tokens are likely to go on as they did the time before."""

from dataclasses import dataclass

from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.engine.speculation.proposer import Proposer

MAX_RUNNING = 8  # In larger batches, drafts cost the others more than they save.
MIN_MATCH, MAX_MATCH = 3, 8  # So many tokens at the sequence's end must have appeared before.
MIN_DRAFT, FIRST_DRAFT, MAX_DRAFT = 2, 4, 15
MAX_PAUSE = 64  # After a miss, a sequence goes without drafts for at most this many tokens.


@dataclass(slots=True)
class _History:
    text: str = ""  # It has a character for each token, so that str.rfind does the searching.
    draft_length: int = FIRST_DRAFT
    pause: int = 0  # How many tokens to sit out after the next miss.
    resume_at: int = 0  # The length of the sequence at which its pause ends.


class NgramProposer(Proposer):
    """Proposes what followed the last time that the sequence's final tokens appeared in it."""

    def __init__(self) -> None:
        self._histories: dict[Sequence, _History] = {}

    def may_propose(self, running: list[Sequence]) -> bool:
        return len(running) <= MAX_RUNNING and any(seq.has_output and self._may_match(seq) for seq in running)

    def propose(self, streams: list[Sequence]) -> list[list[int]]:
        return [self._draft(seq) for seq in streams]

    def ended(self, seq: Sequence) -> None:
        self._histories.pop(seq, None)

    def observe(self, seq: Sequence, drafted: int, accepted: int) -> None:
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

    def _may_match(self, seq: Sequence) -> bool:
        """Whether the sequence could have a match now or after one more token, whichever token that is."""
        history = self._history(seq)
        text = history.text
        return len(text) + 1 >= history.resume_at and text.rfind(text[1 - MIN_MATCH :], 0, len(text) - 1) >= 0

    def _draft(self, seq: Sequence) -> list[int]:
        history, tokens = self._history(seq), seq.token_ids
        if len(tokens) < history.resume_at or (start := _after_longest_match(history.text)) is None:
            return []
        period = len(tokens) - start  # A copy that reaches the end goes on into itself.
        return [tokens[start + i % period] for i in range(history.draft_length)]

    def _history(self, seq: Sequence) -> _History:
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
