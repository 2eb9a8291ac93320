"""The waiting queue, and the policies that order it."""

import bisect
import contextlib
from collections.abc import Iterator
from itertools import chain, islice

from kvrelay.shared.cache.radix import RadixTree
from kvrelay.shared.engine.scheduling.sequence import Sequence

# Under `longest_prefix`, a cached prefix counts as time already waited: half of the most at _HALF_BONUS_TOKENS.
# So nobody is overtaken by a request that arrived more than _MAX_BONUS_SECONDS later.
_MAX_BONUS_SECONDS = 10.0
_HALF_BONUS_TOKENS = 256
_WINDOW = 64  # the oldest sequences, which are all that it reorders: each costs a walk down the tree


class WaitingQueue:
    def __init__(self, policy: str, tree: RadixTree) -> None:
        self._policy = policy
        self._tree = tree
        self._sequences: list[Sequence] = []  # by rank

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        """By rank."""
        return iter(self._sequences)

    def rank(self, seq: Sequence) -> tuple[int, float]:
        """Seniority, lowest first. It also decides who is retracted."""
        return (seq.request.priority if self._policy == "priority" else 0, seq.arrival)

    def add(self, seq: Sequence) -> None:
        bisect.insort(self._sequences, seq, key=self.rank)

    def remove(self, seq: Sequence) -> None:
        with contextlib.suppress(ValueError):  # an abort may overtake its request
            self._sequences.remove(seq)

    def candidates(self, now: float) -> Iterator[Sequence]:
        """Those that wait for nothing but room, in the order of admission. The caller may remove them as it goes."""
        ready = (seq for seq in tuple(self._sequences) if seq.ready_at <= now)
        if self._policy != "longest_prefix":
            return ready
        return chain(sorted(islice(ready, _WINDOW), key=self._arrival_with_bonus), ready)

    def _arrival_with_bonus(self, seq: Sequence) -> float:
        cached = self._tree.match(seq.reusable_keys).depth * seq.page_size
        return seq.arrival - _MAX_BONUS_SECONDS * cached / (cached + _HALF_BONUS_TOKENS)
