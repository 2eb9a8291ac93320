"""Finds the streams that begin with the same pages, so that attention can read those once for all of them.

Sequences are compared by their slabs, not by their keys, so a group's members do hold the very same memory. Those that
share at least the shortest useful prefix are a *family*, kept in sorted order: the order of the radix tree's leaves.
A step's groups are cut from the families, and are kept for as long as the same streams run.
"""

import bisect
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from kvrelay.shared.cache.radix import Slabs
from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.kernels.batch import PrefixSharing


class Group(NamedTuple):
    seqs: list[Sequence]
    num_pages: int  # They all begin with the same so many pages.

    @property
    def saved_pages(self) -> int:
        return (len(self.seqs) - 1) * self.num_pages


class Arrangement(NamedTuple):
    """A step's streams, with the members of each group together."""

    seqs: list[Sequence]
    prefix_groups: list[int]  # As in `StepPlan`.


@dataclass(slots=True, eq=False)
class _Member:
    seq: Sequence
    pages: list[Slabs]  # The pages of its prompt that are in the tree. These never change while it runs.
    shared_with_next: int = 0  # So many of them lead the next member's too.


class PrefixGroups:
    """Owns the families of the running sequences. It belongs to the step loop."""

    def __init__(self, sharing: PrefixSharing | None, page_size: int) -> None:
        """Without `sharing`, it groups nothing."""
        self._sharing, self._page_size = sharing, page_size
        self._min_pages = -(-sharing.min_length // page_size) if sharing else 0
        self._members: dict[Sequence, _Member] = {}
        self._families: dict[Slabs, list[_Member]] = {}  # By the last page of the shortest useful prefix.
        self._last: tuple[list[Sequence], Arrangement] | None = None

    def update(self, seq: Sequence) -> None:
        """The sequence has started, or more of its pages are in the tree."""
        if not self._sharing or not (chain := seq.allocation.chain):
            return
        # Outputs are seldom the same, and following them would regroup at every step.
        num_pages = min(seq.allocation.node.depth, seq.num_prompt_tokens // self._page_size)
        if num_pages < self._min_pages or (seq in self._members and len(self._members[seq].pages) == num_pages):
            return
        self.remove(seq)
        member = self._members[seq] = _Member(seq, chain.pages[:num_pages])
        family = self._families.setdefault(member.pages[self._min_pages - 1], [])
        index = bisect.bisect(family, member.pages, key=attrgetter("pages"))
        if index < len(family):
            member.shared_with_next = _count_shared(member.pages, family[index].pages)
        if index > 0:
            family[index - 1].shared_with_next = _count_shared(family[index - 1].pages, member.pages)
        family.insert(index, member)
        self._last = None

    def remove(self, seq: Sequence) -> None:
        """The sequence has stopped running."""
        if (member := self._members.pop(seq, None)) is None:
            return
        name = member.pages[self._min_pages - 1]
        family = self._families[name]
        if (index := family.index(member)) > 0:
            before = family[index - 1]
            before.shared_with_next = min(before.shared_with_next, member.shared_with_next)
        del family[index]
        if not family:
            del self._families[name]
        self._last = None

    def arrange(self, streams: list[Sequence]) -> Arrangement:
        """Leaves the streams as they are unless groups pay. The caller must not change either's lists."""
        if len(self._families) == len(self._members):
            return Arrangement(streams, [])
        if self._last is None or self._last[0] != streams:
            self._last = streams, self._arrange(streams)
        return self._last[1]

    def _arrange(self, streams: list[Sequence]) -> Arrangement:
        assert self._sharing
        present = set(streams)
        groups = [group for family in self._families.values() if len(family) > 1 for group in _cut(family, present)]
        groups = [group for group in groups if group.saved_pages * self._page_size >= self._sharing.min_saved_per_group]
        groups = sorted(groups, key=attrgetter("saved_pages"), reverse=True)[: self._sharing.max_groups]
        saved_tokens = sum(group.saved_pages for group in groups) * self._page_size
        if saved_tokens < self._sharing.min_saved_tokens + self._sharing.min_saved_per_stream * len(streams):
            return Arrangement(streams, [])
        seqs: list[Sequence] = []
        prefix_groups: list[int] = []
        for group in groups:
            prefix_groups += len(seqs), len(group.seqs), group.num_pages * self._page_size
            seqs += group.seqs
        grouped = set(seqs)
        return Arrangement(seqs + [seq for seq in streams if seq not in grouped], prefix_groups)


def _count_shared(first: list[Slabs], second: list[Slabs]) -> int:
    """Paths in a tree that have parted do not meet again, so their first difference can be found by bisection."""
    return bisect.bisect(range(min(len(first), len(second))), False, key=lambda page: first[page] != second[page])


def _cut(family: list[_Member], present: set[Sequence]) -> list[Group]:
    """Divides the members that are present into groups, from the deepest forks of their tree to its root.

    A sequence is in one group at most. Those below a fork become one if reading their whole prefix once is less work
    than each reading what lies between it and the fork above. Otherwise they are left to the fork above.
    """
    groups = []
    forks = [Group([], 0)]  # Those on the way to the member at hand, each with the sequences that are left to it.
    for member in family:
        left = [member.seq] if member.seq in present else []
        while forks[-1].num_pages > member.shared_with_next:
            fork = forks.pop()
            fork.seqs.extend(left)
            above = max(forks[-1].num_pages, member.shared_with_next)
            if fork.num_pages < len(fork.seqs) * (fork.num_pages - above):
                groups.append(fork)
                left = []
            else:
                left = fork.seqs
        if forks[-1].num_pages == member.shared_with_next:
            forks[-1].seqs.extend(left)
        else:
            forks.append(Group(left, member.shared_with_next))
    return groups
