"""Where a way of drafting meets the step loop. The ordinary step verifies the drafts, so a proposer may be wrong."""

from abc import ABC, abstractmethod

from kvrelay.shared.engine.scheduling.hooks import Hook
from kvrelay.shared.engine.scheduling.sequence import Sequence


class Proposer(Hook, ABC):
    """An engine has at most one. It is a hook too, and so hears when sequences start and end."""

    @abstractmethod
    def may_propose(self, running: list[Sequence]) -> bool:
        """False if it would propose nothing, now or after any one more token of each sequence.

        The next step is then planned while the one in flight still runs.
        """

    @abstractmethod
    def propose(self, streams: list[Sequence]) -> list[list[int]]:
        """For each stream, tokens that may come next; often none."""

    @abstractmethod
    def observe(self, seq: Sequence, drafted: int, accepted: int) -> None:
        """Learns how a proposal fared."""
