"""Tells a request that kills workers from those that merely shared a worker with it.

A first lost worker is usually nobody's fault, and its work is simply retried. Work that loses a second becomes a
suspect, and is retried on trial: a worker takes the suspects of only one job at a time. For its last retry, a suspect
has the worker to itself. Only work that loses a worker while it is alone there fails.
"""

from dataclasses import dataclass

from kvrelay.services.tokenizer.fleet.admission import Ticket
from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker

_SUSPECT_LOSSES = 2
# A suspect is cleared by this many new tokens, which is more than a dying worker leaves unsent.
_FIRST_TRIAL_TOKENS = 8
# Each later trial is this many times longer, so that a request that kills only now and then is caught too.
_TRIAL_GROWTH = 4


class Suspicion:
    """The record of one sequence, or of one call to embed or warm prompts."""

    __slots__ = ("_max_retries", "_tokens_to_go", "_trial_tokens", "is_alone", "is_suspect", "losses", "ticket")

    def __init__(self, ticket: Ticket, max_retries: int) -> None:
        self.ticket = ticket
        self.losses = 0  # The workers lost since it was last cleared.
        self.is_suspect = False
        self.is_alone = False  # It is on a worker that has no other job of this front door's.
        self._max_retries = max_retries
        self._trial_tokens = _FIRST_TRIAL_TOKENS
        self._tokens_to_go = 0

    @property
    def needs_solitude(self) -> bool:
        return self.is_suspect and self.losses >= self._max_retries

    def note_loss(self) -> bool:
        """Records that its worker was lost. Returns whether it must now fail."""
        self.losses += 1
        self.is_suspect = self.losses >= min(_SUSPECT_LOSSES, self._max_retries)
        self._tokens_to_go = self._trial_tokens
        return self.losses > self._max_retries and (self.is_alone or not self._max_retries)

    def note_tokens(self, count: int) -> None:
        """Records a suspect's new tokens, which may clear it."""
        self._tokens_to_go -= count
        if self._tokens_to_go <= 0:
            self.is_suspect, self.losses = False, 0
            self._trial_tokens *= _TRIAL_GROWTH


@dataclass(slots=True)
class _Trial:
    ticket: Ticket
    suspects: set[Suspicion]
    is_solitary: bool = False


class Quarantine:
    """Owns the trials in progress, at most one a worker. It lives on the front door's event loop."""

    def __init__(self) -> None:
        self._trials: dict[RemoteWorker, _Trial] = {}

    def is_reserved(self, worker: RemoteWorker) -> bool:
        return worker in self._trials and self._trials[worker].is_solitary

    def admitting(self, workers: list[RemoteWorker], suspicion: Suspicion) -> list[RemoteWorker]:
        """Those of `workers` that may take the work. A suspect joins its job's trial, if there is one."""
        if not self._trials:
            return workers
        if not suspicion.is_suspect:
            return [worker for worker in workers if not self.is_reserved(worker)]
        own = [
            worker for worker in workers if worker in self._trials and self._trials[worker].ticket is suspicion.ticket
        ]
        return own or [worker for worker in workers if worker not in self._trials]

    def enter(self, worker: RemoteWorker, suspicion: Suspicion) -> None:
        """Call this just before work goes to `worker`. For a last retry, it moves all other jobs' sequences away."""
        if not suspicion.is_suspect:
            return
        trial = self._trials.setdefault(worker, _Trial(suspicion.ticket, set()))
        trial.suspects.add(suspicion)
        if suspicion.needs_solitude:
            trial.is_solitary = True
            for occupant in worker.occupancy.others_than(suspicion.ticket):
                occupant.displace()
            # Calls that embed or prefill cannot be moved. If one is there, a loss proves nothing.
            suspicion.is_alone = worker.own_requests == worker.occupancy.size_of(suspicion.ticket)

    def leave(self, worker: RemoteWorker, suspicion: Suspicion) -> None:
        """Call this when the work has left `worker`, or has been cleared."""
        suspicion.is_alone = False
        if trial := self._trials.get(worker):
            trial.suspects.discard(suspicion)
            if not trial.suspects:
                del self._trials[worker]
