"""Whose sequences are on one decode worker, and who must give way when its queue is full."""

from collections import Counter
from typing import Protocol

from kvrelay.services.tokenizer.fleet.admission import Ticket

# Once the estimate of a worker's capacity grows this much in a tick, the worker no longer counts as full.
_MAX_GROWTH = 1024
# A job gives way to another of its tenant only if it holds more than this many times as much, so that requests with a
# few choices do not count as large.
_JOB_MARGIN = 2


class Occupant(Protocol):
    ticket: Ticket
    priority: int

    def displace(self) -> None:
        """Leaves the worker, and waits at the front door for room."""


class Occupancy:
    """This front door's sequences on one worker. It lives on the front door's event loop.

    Other front doors fill the worker too, so its capacity for us is learnt from its refusals: it is what we had there
    at the last one, and then grows ever faster until the next.
    """

    def __init__(self) -> None:
        self._jobs: dict[str, dict[Ticket, dict[Occupant, None]]] = {}  # By tenant, and oldest first at each level.
        self._tenant_sizes: Counter[str] = Counter()
        self._size = 0
        self._capacity: int | None = None  # It is None while the worker is not known to be full.
        self._growth = 1

    @property
    def has_room(self) -> bool:
        return self._capacity is None or self._size < self._capacity

    def size_of(self, ticket: Ticket) -> int:
        return len(self._jobs.get(ticket.owner.tenant, {}).get(ticket, ()))

    def others_than(self, ticket: Ticket) -> list[Occupant]:
        jobs = (job for jobs in self._jobs.values() for other, job in jobs.items() if other is not ticket)
        return [occupant for job in jobs for occupant in job]

    def add(self, occupant: Occupant) -> None:
        tenant = occupant.ticket.owner.tenant
        self._jobs.setdefault(tenant, {}).setdefault(occupant.ticket, {})[occupant] = None
        self._tenant_sizes[tenant] += 1
        self._size += 1

    def remove(self, occupant: Occupant) -> None:
        tenant = occupant.ticket.owner.tenant
        jobs = self._jobs[tenant]
        del jobs[occupant.ticket][occupant]
        self._tenant_sizes[tenant] -= 1
        self._size -= 1
        if not jobs[occupant.ticket]:
            del jobs[occupant.ticket]
        if not jobs:
            del self._jobs[tenant], self._tenant_sizes[tenant]

    def note_full(self) -> None:
        self._capacity, self._growth = self._size, 1

    def forget_capacity(self) -> None:
        self._capacity = None

    def tick(self) -> None:
        if self._capacity is not None:
            self._capacity += self._growth
            self._growth *= 2
            if self._growth > _MAX_GROWTH:
                self.forget_capacity()

    def find_surplus(self, ticket: Ticket, priority: int, wanted: int) -> Occupant | None:
        """The sequence that should give way so that the job can have `wanted` here in all, if that is its due."""
        owner = ticket.owner
        tenant_wanted = self._tenant_sizes[owner.tenant] - self.size_of(ticket) + wanted
        others = [tenant for tenant in self._jobs if tenant != owner.tenant]
        richest = max(others, key=self._left_by_giving, default=None)
        if richest is not None and self._left_by_giving(richest) >= tenant_wanted / owner.weight:
            jobs = list(self._jobs[richest].values())
        else:
            jobs = [
                job
                for other, job in self._jobs.get(owner.tenant, {}).items()
                if len(job) > _JOB_MARGIN * wanted and other is not ticket and _newest(job).priority >= priority
            ]
        if not jobs:
            return None
        # The least urgent job gives way, then the largest, then the newest.
        return _newest(max(reversed(jobs), key=lambda job: (_newest(job).priority, len(job))))

    def _left_by_giving(self, tenant: str) -> float:
        """What the tenant would hold for its weight after giving up one sequence."""
        newest_ticket = next(reversed(self._jobs[tenant]))
        return (self._tenant_sizes[tenant] - 1) / newest_ticket.owner.weight


def _newest(job: dict[Occupant, None]) -> Occupant:
    return next(reversed(job))
