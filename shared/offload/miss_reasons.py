"""Says why a sequence's hit ended where it did, as far as one worker can know."""

from typing import NamedTuple

from kvrelay.shared.cache.history import KeyHistory
from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.request import MissReason


class Setback(NamedTuple):
    """Something that kept a stored page from a sequence."""

    reason: MissReason
    position: int  # The page's. A hit that passes it all the same has ended for another reason.


class MissExplainer:
    """Owns the history of the pages that this worker has had. It belongs to the step loop."""

    def __init__(self) -> None:
        self._history = KeyHistory()

    def remember(self, seq: Sequence) -> None:
        """Call it when the sequence lets go of its pages, from when on they can be evicted."""
        self._history.add(seq.keys[: seq.allocation.node.depth])

    def explain(self, seq: Sequence, setbacks: list[Setback], *, skipped_store: bool) -> MissReason | None:
        """Call it once the sequence has started, and its `sources` are known.

        `skipped_store` says that the worker has a store and did not ask it, so the page may still be there.
        """
        assert seq.sources
        keys, edge = seq.reusable_keys, seq.sources.cached // seq.page_size
        if edge >= len(keys):
            return None
        if seq.sources.handoff:  # The front door has the prefill worker's reason, unless that worker was lost.
            return MissReason.NEW
        for setback in setbacks:  # The first counts, since later ones may follow from it.
            if setback.position >= edge:
                return setback.reason
        if seq.allocation.branch_edge > edge:
            return MissReason.STATE
        if self._history.depth(keys) <= edge:
            return MissReason.NEW
        return MissReason.TOO_SLOW if skipped_store else MissReason.EVICTED
