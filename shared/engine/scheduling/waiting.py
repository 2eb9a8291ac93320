"""The waiting queue, and the policies that order it.

Only sequences that wait for nothing but room are in line. So a step's planning costs nothing for those that are
blocked, however many they are.
"""

import bisect
from collections.abc import Iterator
from itertools import islice

from kvrelay.shared.cache.manager import CacheManager
from kvrelay.shared.engine.scheduling.sequence import Sequence, Wait
from kvrelay.shared.engine.scheduling.shares import Job, Rank, Shares, Tenant
from kvrelay.shared.engine.settings import SchedulePolicy

# Under `longest_prefix`, a cached prefix counts as time already waited: half of the most at _HALF_BONUS_TOKENS.
# So nobody is overtaken by a request that arrived more than _MAX_BONUS_SECONDS later.
_MAX_BONUS_SECONDS = 10.0
_HALF_BONUS_TOKENS = 256
_MAX_REORDERED = 64  # It reorders only so many of the first in line, since each costs a walk down the tree.


class WaitingQueue:
    """Owns the order of admission, and counts each job's waiting and running sequences. It belongs to the step loop."""

    def __init__(self, policy: SchedulePolicy, cache: CacheManager, shares: Shares) -> None:
        self._policy = policy
        self._cache = cache
        self._shares = shares
        self._sequences: dict[Sequence, None] = {}
        self._num_in_line = 0
        self._bonuses: dict[Sequence, float] = {}  # Worked out at most once a step.

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def num_in_line(self) -> int:
        """How many wait for nothing but room."""
        return self._num_in_line

    @property
    def has_blocked(self) -> bool:
        """Whether some sequence waits for more than room: for the store, a prefill worker or an adapter's slot."""
        return self._num_in_line < len(self._sequences)

    def snapshot(self) -> list[Sequence]:
        """Any thread may call it."""
        return list(self._sequences)

    def in_line(self) -> Iterator[Sequence]:
        """Those that wait for nothing but room, tenant by tenant."""
        for tenant in self._shares.tenants.values():
            yield from _in_line(tenant)

    def has_room_for(self, seq: Sequence, limit: int) -> bool:
        """A job or tenant that holds most of a full queue shuts nobody out: for others it is half again as long."""
        if len(self) < limit:
            return True
        if len(self) >= limit + limit // 2:
            return False
        owner = seq.request.owner
        largest = max(self._shares.tenants.values(), key=lambda tenant: tenant.num_waiting)
        if largest.name != owner.tenant:
            return largest.num_waiting > limit / 2
        return any(job.num_waiting > limit / 2 and job.id != owner.job for job in largest.jobs.values())

    def add(self, seq: Sequence) -> None:
        self._sequences[seq] = None
        job = self._shares.job_of[seq]
        job.num_waiting += 1
        job.tenant.num_waiting += 1
        if not seq.waits_for:
            self._enter_line(seq)

    def remove(self, seq: Sequence) -> None:
        del self._sequences[seq]
        job = self._shares.job_of[seq]
        job.num_waiting -= 1
        job.tenant.num_waiting -= 1
        if not seq.waits_for:
            self._leave_line(seq)

    def count_running(self, seq: Sequence, change: int) -> None:
        job = self._shares.job_of[seq]
        job.num_running += change
        job.tenant.num_running += change
        self._place(job)

    def block(self, seq: Sequence, reason: Wait) -> None:
        if not seq.waits_for and seq in self._sequences:
            self._leave_line(seq)
        seq.waits_for.add(reason)

    def unblock(self, seq: Sequence, reason: Wait) -> None:
        if reason in seq.waits_for:
            seq.waits_for.remove(reason)
            if not seq.waits_for and seq in self._sequences:
                self._enter_line(seq)

    def seniority(self, seq: Sequence) -> tuple[float, Rank]:
        """The lowest has the best right to what is scarce. Priority and age count only within a tenant."""
        return self._shares.served(seq), self._shares.rank(seq)

    def begin_step(self) -> None:
        self._bonuses.clear()

    def first(self) -> Sequence | None:
        """The next to admit."""
        tenants = [tenant for tenant in self._shares.tenants.values() if tenant.line]
        if not tenants:
            return None
        tenant = min(tenants, key=lambda tenant: (tenant.served, tenant.num_running / tenant.weight))
        if self._policy == SchedulePolicy.LONGEST_PREFIX:
            return min(islice(_in_line(tenant), _MAX_REORDERED), key=self._order_with_bonus)
        return next(_in_line(tenant))

    def _enter_line(self, seq: Sequence) -> None:
        job = self._shares.job_of[seq]
        bisect.insort(job.ready, seq, key=self._shares.rank)
        self._num_in_line += 1
        self._place(job)

    def _leave_line(self, seq: Sequence) -> None:
        job = self._shares.job_of[seq]
        first_of_its_rank = bisect.bisect_left(job.ready, self._shares.rank(seq), key=self._shares.rank)
        del job.ready[job.ready.index(seq, first_of_its_rank)]
        self._num_in_line -= 1
        self._place(job)

    def _place(self, job: Job) -> None:
        line = job.tenant.line
        if job.place:
            del line[bisect.bisect_left(line, job.place)]
            job.place = None
        if job.ready:
            priority, arrival = self._shares.rank(job.ready[0])
            job.place = priority, job.num_running, arrival, job.id
            bisect.insort(line, job.place)

    def _order_with_bonus(self, seq: Sequence) -> tuple[int, float]:
        if seq not in self._bonuses:
            cached = self._cache.match(seq.reusable_keys).edge * seq.page_size
            self._bonuses[seq] = _MAX_BONUS_SECONDS * cached / (cached + _HALF_BONUS_TOKENS)
        return self._shares.job_of[seq].num_running, seq.arrival - self._bonuses[seq]


def _in_line(tenant: Tenant) -> Iterator[Sequence]:
    for *_, job_id in tenant.line:
        yield from tenant.jobs[job_id].ready
