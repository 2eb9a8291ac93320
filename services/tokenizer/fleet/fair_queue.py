"""A queue in which tenants take turns by tokens and weight, and so do the jobs of one tenant."""

import heapq
import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kvrelay.services.tokenizer.fleet.admission import Ticket

T = TypeVar("T")


@dataclass(order=True, slots=True)
class _Entry(Generic[T]):
    priority: int
    # The reading of its level's clock at which it is due, which is after the tokens of its job's earlier entries.
    due: int
    arrival: int
    tokens: int = field(compare=False)
    ticket: Ticket = field(compare=False)
    item: T | None = field(compare=False)  # It is None once the item has left the queue.


@dataclass(slots=True)
class _Job(Generic[T]):
    next_due: int = 0
    items: dict[T, None] = field(default_factory=dict)


@dataclass(slots=True)
class _Level:
    """One tenant's entries of one priority."""

    clock: int = 0
    size: int = 0


@dataclass(slots=True)
class _Lane(Generic[T]):
    """One tenant's entries."""

    served: float  # The tokens that the tenant has had, divided by its weight.
    size: int = 0
    levels: dict[int, _Level] = field(default_factory=dict)
    heap: list[_Entry[T]] = field(default_factory=list)
    jobs: dict[Ticket, _Job[T]] = field(default_factory=dict)


class FairQueue(Generic[T]):
    """The next item is one of the tenant that has been served least for its weight. Among a tenant's items the
    lowest priority goes first, then jobs alternate by tokens, and otherwise the oldest goes first.

    A tenant or job that joins starts level with those that wait, so it can neither save up turns nor owe any.
    """

    def __init__(self) -> None:
        self._lanes: dict[str, _Lane[T]] = {}
        self._entries: dict[T, _Entry[T]] = {}
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        return iter(self._entries)

    def push(self, item: T, ticket: Ticket, *, priority: int, tokens: int) -> None:
        if (lane := self._lanes.get(ticket.owner.tenant)) is None:
            least_served = min((other.served for other in self._lanes.values()), default=0.0)
            lane = self._lanes[ticket.owner.tenant] = _Lane(least_served)
        level = lane.levels.setdefault(priority, _Level())
        level.size += 1
        job = lane.jobs.setdefault(ticket, _Job())
        due = max(level.clock, job.next_due)
        job.next_due = due + tokens
        job.items[item] = None
        entry = _Entry(priority, due, next(self._arrivals), tokens=tokens, ticket=ticket, item=item)
        self._entries[item] = entry
        heapq.heappush(lane.heap, entry)
        lane.size += 1

    def peek(self, skipped_tenants: Container[str] = ()) -> T | None:
        lanes = [lane for tenant, lane in self._lanes.items() if tenant not in skipped_tenants]
        if not lanes:
            return None
        heap = min(lanes, key=lambda lane: lane.served).heap
        while heap[0].item is None:
            heapq.heappop(heap)
        return heap[0].item

    def first_of(self, ticket: Ticket) -> T | None:
        """The job's oldest item, whoever's turn it is."""
        lane = self._lanes.get(ticket.owner.tenant)
        return next(iter(lane.jobs[ticket].items)) if lane and ticket in lane.jobs else None

    def take(self, item: T) -> None:
        """Removes an item that has had its turn, and charges its tokens."""
        if entry := self._entries.get(item):
            level = self._lanes[entry.ticket.owner.tenant].levels[entry.priority]
            level.clock = max(level.clock, entry.due)
            self.charge(entry.ticket, entry.tokens)
            self.discard(item)

    def charge(self, ticket: Ticket, tokens: int) -> None:
        """Counts tokens against the ticket's tenant, if any of its items waits."""
        if lane := self._lanes.get(ticket.owner.tenant):
            lane.served += tokens / ticket.owner.weight

    def discard(self, item: T) -> None:
        if (entry := self._entries.pop(item, None)) is None:
            return
        entry.item = None
        lane = self._lanes[entry.ticket.owner.tenant]
        job = lane.jobs[entry.ticket]
        del job.items[item]
        if not job.items:
            del lane.jobs[entry.ticket]
        lane.levels[entry.priority].size -= 1
        if not lane.levels[entry.priority].size:
            del lane.levels[entry.priority]
        lane.size -= 1
        if not lane.size:
            del self._lanes[entry.ticket.owner.tenant]
        elif len(lane.heap) > 2 * lane.size:
            lane.heap = [live for live in lane.heap if live.item is not None]
            heapq.heapify(lane.heap)
