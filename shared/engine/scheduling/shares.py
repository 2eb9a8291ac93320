"""Fair shares: whose turn it is among tenants, and among the jobs of one tenant.

Tenants take turns by the tokens that they have been served, over their weights. Among a tenant's jobs of equal
priority, the one with the fewest running sequences goes first. Whoever holds more than an even share of the running
sequences gives one up to a tenant or a job that finds no room.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvrelay.shared.engine.scheduling.sequence import Sequence

_SMALL_JOB_SHARE = 1 / 8  # A job with no more of its tenant's running sequences keeps them, however many others wait.

Rank = tuple[int, float]
"""A sequence's priority and arrival. The lowest is the most senior."""

JobOrder = tuple[int, int, float, int]
"""The priority of a job's first ready sequence, how many it has running, that sequence's arrival, and its id."""


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    weight: float
    served: float  # Tokens over its weight. Only differences between tenants mean anything.
    jobs: dict[int, "Job"] = field(default_factory=dict)
    line: list[JobOrder] = field(default_factory=list)  # Its jobs that have a sequence ready, sorted.
    num_waiting: int = 0
    num_running: int = 0


@dataclass(slots=True, eq=False)
class Job:
    """The sequences of one client request."""

    tenant: Tenant
    id: int
    ready: list[Sequence] = field(default_factory=list)  # Those that wait for nothing but room, by rank.
    place: JobOrder | None = None  # In its tenant's line.
    num_waiting: int = 0
    num_running: int = 0


class Shares:
    """Owns the accounts of the tenants and jobs that have a sequence in this worker. It belongs to the step loop."""

    def __init__(self, *, uses_priority: bool, max_lead: int) -> None:
        """No tenant is counted as served more than `max_lead` tokens beyond another.

        Otherwise one that used an idle worker would later be shut out, and a quiet one could save up a burst.
        """
        self.tenants: dict[str, Tenant] = {}
        self.job_of: dict[Sequence, Job] = {}
        self._uses_priority = uses_priority
        self._max_lead = max_lead

    def rank(self, seq: Sequence) -> Rank:
        return seq.request.priority if self._uses_priority else 0, seq.arrival

    def join(self, seq: Sequence) -> None:
        owner = seq.request.owner
        if (tenant := self.tenants.get(owner.tenant)) is None:
            least = min((other.served for other in self.tenants.values()), default=0.0)
            tenant = self.tenants[owner.tenant] = Tenant(owner.tenant, owner.weight, least)
        tenant.weight = owner.weight
        self.job_of[seq] = tenant.jobs.setdefault(owner.job, Job(tenant, owner.job))

    def leave(self, seq: Sequence) -> None:
        """Call it once the sequence is counted neither as waiting nor as running."""
        job = self.job_of.pop(seq)
        if not job.num_waiting and not job.num_running:
            del job.tenant.jobs[job.id]
            if not job.tenant.jobs:
                del self.tenants[job.tenant.name]

    def served(self, seq: Sequence) -> float:
        return self.job_of[seq].tenant.served

    def charge(self, seqs: list[Sequence], counts: list[int]) -> None:
        """Counts the tokens of a step."""
        if len(self.tenants) < 2:
            return
        for seq, count in zip(seqs, counts, strict=True):
            tenant = self.job_of[seq].tenant
            tenant.served += count / tenant.weight
        most = max(self.tenants.values(), key=lambda tenant: tenant.served)
        floor = most.served - self._max_lead / most.weight
        for tenant in self.tenants.values():
            tenant.served = max(tenant.served, floor)

    def most_expendable(self, running: Iterable[Sequence]) -> Sequence:
        """The youngest of the least urgent, of the largest job, of the tenant that runs the most for its weight."""

        def order(seq: Sequence) -> tuple[float, int, int, float]:
            job, (priority, arrival) = self.job_of[seq], self.rank(seq)
            return job.tenant.num_running / job.tenant.weight, priority, job.num_running, arrival

        return max(running, key=order)

    def victim_for(self, seq: Sequence, running: list[Sequence], *, lacks_pages: bool) -> Sequence | None:
        """A running sequence that should give way to `seq`, if there is one.

        Its owner still runs at least as many as the newcomer's afterwards, so the two never swap back and forth. For
        pages the same goes for their tokens, so that one huge prompt does not push out many streams.
        """
        job, priority = self.job_of[seq], self.rank(seq)[0]
        tenant = job.tenant
        wanted = (tenant.num_running + 1) / tenant.weight
        over_share: set[Tenant | Job] = {
            other
            for other in self.tenants.values()
            if other.served > tenant.served
            and other.num_running > 1
            and (not tenant.num_running or (other.num_running - 1) / other.weight >= wanted)
        }
        fair_count = max(job.num_running + 1, tenant.num_running * _SMALL_JOB_SHARE)
        # Most jobs are one sequence, so this looks at the running ones and not at all that wait.
        over_share |= {
            other
            for other in map(self.job_of.__getitem__, running)
            if other.tenant is tenant and other.num_running > fair_count
        }
        if not over_share:
            return None
        tokens: Counter[Tenant | Job] = Counter()
        for each in (seq, *running):
            tokens[self.job_of[each]] += len(each.token_ids)
            tokens[self.job_of[each].tenant] += len(each.token_ids)

        def gives_way(other: Sequence) -> bool:
            theirs, size = self.job_of[other], len(other.token_ids)
            if theirs.tenant is tenant:
                holds_more = tokens[theirs] - size >= tokens[job]
                return theirs in over_share and self.rank(other)[0] >= priority and (holds_more or not lacks_pages)
            holds_more = tokens[theirs.tenant] - size >= tokens[tenant] * min(1, theirs.tenant.weight / tenant.weight)
            return theirs.tenant in over_share and (holds_more or not lacks_pages)

        candidates = list(filter(gives_way, running))
        return self.most_expendable(candidates) if candidates else None
