"""Where a feature meets the scheduler and the step loop."""

from collections.abc import Callable

from kvrelay.shared.cache.manager import Match
from kvrelay.shared.engine.scheduling.sequence import Sequence


class Hook:
    """A feature overrides the events that it needs, and keeps its own state for each sequence.

    All are called on the step loop, and none may block. A hook that refuses a sequence should also `block` it in the
    waiting queue until it may try again. If it does not, admission ends for this step and the sequence stays first.
    """

    def queued(self, seq: Sequence) -> None:
        """The sequence has begun to wait: it is new, or it has been preempted."""

    def may_start(self, seq: Sequence) -> bool:
        """Asked when it is first in line, before any work is spent on it."""
        return True

    def may_allocate(self, seq: Sequence, match: Match) -> bool:
        """The last word on a sequence that fits, with this hit."""
        return True

    def started(self, seq: Sequence) -> None:
        """It has a row and pages."""

    def committed(self, seq: Sequence) -> None:
        """More of its pages are full, and in the tree."""

    def released(self, seq: Sequence) -> None:
        """It has ended or been preempted, and no step in flight has it. Its pages are still cached."""

    def ended(self, seq: Sequence) -> None:
        """It will not run again. If it was running, `released` comes too, before or after this."""

    def short_of_memory(self) -> None:
        """Sequences wait for pages that no running sequence holds. A hook that holds any should give them up."""

    def planned(self) -> None:
        """The next step has been planned, or there is nothing to run. Called on every turn of the loop."""

    def waiting(self, *, is_busy: bool) -> None:
        """The loop is about to wait, so other threads can work without fighting it for the GIL.

        `is_busy` says that the device is at work and that no sequence is held up.
        """

    def queue_depths(self) -> dict[str, Callable[[], int]]:
        """Its own queues, for `kvrelay_queue_depth`. The functions are called from other threads."""
        return {}
