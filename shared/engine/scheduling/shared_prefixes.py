"""Prompts that arrive together compute their common prefix once: the later ones wait for the first."""

from kvrelay.shared.cache.manager import CacheManager, Match
from kvrelay.shared.engine.scheduling.sequence import Sequence, Wait
from kvrelay.shared.engine.scheduling.waiting import WaitingQueue


class SharedPrefixes:
    """Knows who is computing each prompt page, and who waits for it. It belongs to the step loop."""

    def __init__(self, cache: CacheManager, waiting: WaitingQueue) -> None:
        self._cache = cache
        self._waiting = waiting
        self._computed_by: dict[bytes, Sequence] = {}
        self._waiters: dict[bytes, list[Sequence]] = {}

    def promise(self, seq: Sequence, keys: list[bytes]) -> None:
        for key in keys:
            self._computed_by.setdefault(key, seq)

    def wait_if_promised(self, seq: Sequence, keys: list[bytes], match: Match) -> bool:
        """Blocks a sequence if another is computing the pages that come after its hit.

        The other may be some way ahead already, having left KV behind it but no snapshot or window to resume from.
        """
        following = range(match.edge, min(match.chain_depth + 1, len(keys)))
        if (edge := next((index for index in following if keys[index] in self._computed_by), None)) is None:
            return False
        other = self._computed_by[keys[edge]]
        while edge < len(keys) and self._computed_by.get(keys[edge]) is other:
            edge += 1
        self._cache.keep_edge(other.allocation, edge)
        self._waiters.setdefault(keys[edge - 1], []).append(seq)
        self._waiting.block(seq, Wait.SHARED_PREFIX)
        return True

    def fulfil(self, keys: list[bytes]) -> None:
        """These pages are in the tree now."""
        for key in keys:
            self._computed_by.pop(key, None)
            for seq in self._waiters.pop(key, ()):
                self._waiting.unblock(seq, Wait.SHARED_PREFIX)

    def withdraw(self, seq: Sequence, keys: list[bytes]) -> None:
        """The sequence has stopped before it computed these, so those that waited for it must do so themselves."""
        self.fulfil([key for key in keys if self._computed_by.get(key) is seq])
