"""Chooses what each step computes, and keeps every sequence's pages. Plain integers: no torch, no I/O.

A sequence is in one of two queues:

- waiting: it holds no pages. It may be held for a prefill worker, be waiting for pages from the store or from a twin,
  or just lack room. Admission gives it a row, its cached prefix, and pages for all its known tokens.
- running: each step advances it. When pages run out the youngest is retracted, and waits again in its old place.

A step is planned while the one before it runs, so pages are given back only after the steps in flight have ended.
"""

import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from kvrelay.shared.cache.allocator import PageAllocator
from kvrelay.shared.cache.radix import Node
from kvrelay.shared.engine.scheduling.plan import LAST_SAMPLED, StepPlan
from kvrelay.shared.engine.scheduling.sequence import NO_ROW, Sequence
from kvrelay.shared.engine.scheduling.waiting import WaitingQueue

# Admission leaves room for this share of the output that running sequences may still make. It rises with each
# retraction, and sinks while there is none.
_RESERVE_START, _RESERVE_MIN, _RESERVE_RISE, _RESERVE_DECAY = 0.3, 0.1, 0.1, 0.0005
_MAX_RESERVED_TOKENS = 2048  # a large max_tokens mostly means "no limit", and says little about the output
# A chunk's pages travel while the next is computed, but the last one's are waited for. So the chunks of a hand-off that
# is alone taper off: each leaves a sixth of what remains, which takes about as long to compute as it takes to travel.
_TAPER, _TAIL_TOKENS = 6, 512


@dataclass(frozen=True)
class Limits:
    max_batch_tokens: int
    max_mixed_tokens: int
    max_rows: int  # at most max_batch_tokens
    backlog_requests: int = 0  # with this many waiting, max_mixed_tokens is lifted; 0 for never


class Listener(Protocol):
    """Where the rest of the engine meets the scheduler."""

    def may_start(self, seq: Sequence, num_cached_pages: int) -> bool:
        """The last word on a sequence that fits. One that is refused stays in the queue, and others may pass it."""

    def started(self, seq: Sequence) -> None:
        """It has been admitted. The listener may end it at once."""

    def published(self, seq: Sequence, nodes: list[Node]) -> None:
        """Pages that it computed are now in the tree."""

    def retracted(self, seq: Sequence) -> None:
        """It is waiting again; `seq.node` is still its prefix."""

    def released(self, seq: Sequence) -> None:
        """It has stopped running, and no step in flight has it."""


@dataclass(slots=True, eq=False)
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    seqs: list[Sequence] = field(default_factory=list)  # one for each of the plan's spans
    cleanups: list[Callable[[], None]] = field(default_factory=list)


class Scheduler:
    def __init__(self, allocator: PageAllocator, limits: Limits, policy: str, listener: Listener) -> None:
        self.waiting = WaitingQueue(policy, allocator.tree)
        self.running: list[Sequence] = []  # by rank
        self.starved = False  # a running sequence lacked a page; nobody can be retracted until no step is in flight
        self._allocator = allocator
        self._tree = allocator.tree
        self._page_size = allocator.page_size
        self._limits = limits
        self._listener = listener
        self._free_rows = list(reversed(range(limits.max_rows)))
        self._in_flight: deque[Step] = deque()
        self._promised: dict[bytes, Sequence] = {}  # who is computing each prompt page, so that twins can wait for it
        self._reserve = _RESERVE_START

    def plan(self, now: float) -> Step | None:
        """The next step: a token (and its drafts) for each stream, then as much of the prompts as the budget allows."""
        step = Step()
        streams, prompts = self._grow_running()
        limit = self._limits.max_batch_tokens
        drafting = [seq for seq in streams if seq.draft_ids]
        self._add_decodes(step, [seq for seq in streams if not seq.draft_ids] if drafting else streams)
        spare = limit - len(streams)
        for seq in drafting:
            del seq.draft_ids[spare:]
            if not self._allocator.extend(seq.pages, len(seq.token_ids) + len(seq.draft_ids)):
                seq.draft_ids.clear()
            spare -= len(seq.draft_ids)
            self._add_span(step, seq, seq.token_ids[-1:] + seq.draft_ids, 1 + len(seq.draft_ids))
        if streams and not 0 < self._limits.backlog_requests <= len(self.waiting):
            mixed = self._limits.max_mixed_tokens
            spare = min(spare, max(mixed - len(streams), (mixed + 1) // 2))
        for seq in prompts:
            spare = self._add_chunk(step, seq, spare)
        if self.waiting and spare and self._free_rows and not self.starved:
            self._admit(step, spare, now)
        if not step.seqs:
            return None
        self._reserve = max(_RESERVE_MIN, self._reserve - _RESERVE_DECAY)
        self._in_flight.append(step)
        return step

    def advance(self, seq: Sequence, num_computed: int) -> None:
        """Records that a step has ended which leaves `seq` with the KV of this many confirmed tokens."""
        seq.num_computed = num_computed
        if seq.draft_ids:
            seq.draft_ids = []
            seq.num_scheduled = num_computed
            keep = self._allocator.pages_for(num_computed)
            self._after_steps(partial(self._allocator.free, seq.pages[keep:]))
            del seq.pages[keep:]
            seq.num_mapped = min(seq.num_mapped, keep)
        if num_computed // self._page_size > seq.node.depth and seq.cacheable:
            self._publish(seq)

    def retire(self, step: Step) -> None:
        """Ends the oldest step in flight, after `advance` has been called for its sequences."""
        self._in_flight.remove(step)
        for cleanup in step.cleanups:
            cleanup()

    def remove(self, seq: Sequence) -> None:
        if seq.row == NO_ROW:
            self.waiting.remove(seq)
        else:
            self._release(seq)

    def _grow_running(self) -> tuple[list[Sequence], list[Sequence]]:
        """Sorts the running sequences into streams, each with a slot for its next token, and unfinished prompts."""
        streams, prompts = [], []
        self.starved = False
        for seq in self.running:  # retraction shortens the list from its end, which a for loop allows
            position = seq.num_scheduled
            if position >= seq.num_to_compute:
                continue
            if position < len(seq.token_ids) - 1 or not seq.samples or (seq.reader and position < len(seq.token_ids)):
                prompts.append(seq)
            elif position < len(seq.pages) * self._page_size or self._make_room(seq):
                streams.append(seq)
        return streams, prompts

    def _make_room(self, seq: Sequence) -> bool:
        while not self._allocator.extend(seq.pages, seq.num_scheduled + 1):
            # Pages that no running sequence holds are held by a step or a copy, and will soon be back.
            if (
                self._in_flight
                or len({page for other in self.running for page in other.pages}) < self._allocator.num_pages
            ):
                self.starved = True
                return False
            youngest = self.running[-1]
            self._release(youngest)
            self.waiting.add(youngest)
            self._reserve = min(1.0, self._reserve + _RESERVE_RISE)
            self._listener.retracted(youngest)
            if youngest is seq:
                return False
        return True

    def _admit(self, step: Step, spare: int, now: float) -> None:
        reserved = None
        for seq in self.waiting.candidates(now):
            if seq.awaited_key in self._promised:
                continue
            keys = seq.reusable_keys
            node = self._tree.match(keys)
            if node.depth < len(keys) and keys[node.depth] in self._promised:
                seq.awaited_key = keys[node.depth]
                continue
            if reserved is None:
                reserved = sum(map(self._expected_growth, self.running))
            growth = self._expected_growth(seq)
            path = node.path()
            needed = self._allocator.pages_for(len(seq.token_ids)) - sum(cached.locks > 0 for cached in path)
            if needed + (reserved + growth if self.running else 0) > self._allocator.num_available:
                return  # those behind it wait too, or a large request would starve
            self._tree.lock(node)
            if not self._listener.may_start(seq, node.depth):
                self._tree.unlock(node)
                continue
            reserved += growth
            self._start(seq, node, [cached.page for cached in path])
            if not seq.ended:
                spare = self._add_chunk(step, seq, spare)
            if not spare or not self._free_rows:
                return

    def _expected_growth(self, seq: Sequence) -> float:
        return self._reserve * min(seq.max_length - len(seq.token_ids), _MAX_RESERVED_TOKENS) / self._page_size

    def _start(self, seq: Sequence, node: Node, pages: list[int]) -> None:
        self.waiting.remove(seq)
        bisect.insort(self.running, seq, key=self.waiting.rank)
        seq.row, seq.node, seq.pages, seq.num_mapped = self._free_rows.pop(), node, pages, 0
        seq.num_computed = seq.num_scheduled = node.depth * self._page_size
        self._allocator.extend(seq.pages, len(seq.token_ids))
        if seq.cacheable:
            for key in seq.keys[node.depth :]:
                self._promised.setdefault(key, seq)
        self._listener.started(seq)

    def _add_decodes(self, step: Step, seqs: list[Sequence]) -> None:
        """`_add_span` for one token each, a list at a time: this is most of a step's planning."""
        plan = step.plan
        step.seqs += seqs
        plan.num_decodes = len(seqs)
        plan.rows += [seq.row for seq in seqs]
        plan.starts += [seq.num_scheduled for seq in seqs]
        plan.counts += [1] * len(seqs)
        plan.num_outputs += [1] * len(seqs)
        plan.adapter_slots += [seq.adapter_slot for seq in seqs]
        plan.token_ids += [
            LAST_SAMPLED if seq.num_scheduled == len(seq.token_ids) else seq.token_ids[-1] for seq in seqs
        ]
        for seq in seqs:
            seq.num_scheduled += 1
            if seq.num_mapped < len(seq.pages):
                _map_pages(plan, seq)

    def _add_chunk(self, step: Step, seq: Sequence, spare: int) -> int:
        """Adds up to `spare` of its known tokens, and returns what is left of the budget."""
        start, end = seq.num_scheduled, len(seq.token_ids)
        if seq.handoff and end - start > 2 * _TAIL_TOKENS and len(self.running) == 1 and not self.waiting:
            spare = min(spare, end - start - max(_TAIL_TOKENS, (end - start) // _TAPER))
        is_last = end - start <= spare
        if not is_last:
            end = start + spare
            if end - end % self._page_size > start:
                end -= end % self._page_size  # whole pages can be shared and stored as soon as the step ends
        if end > start:
            wanted = end - start if seq.reader and seq.reader.every_token else int(is_last and not seq.handoff)
            self._add_span(step, seq, seq.token_ids[start:end], wanted)
        return spare - (end - start) if is_last else 0

    def _add_span(self, step: Step, seq: Sequence, token_ids: list[int], num_outputs: int) -> None:
        plan = step.plan
        step.seqs.append(seq)
        plan.rows.append(seq.row)
        plan.starts.append(seq.num_scheduled)
        plan.counts.append(len(token_ids))
        plan.num_outputs.append(num_outputs)
        plan.adapter_slots.append(seq.adapter_slot)
        plan.token_ids += token_ids
        seq.num_scheduled += len(token_ids)
        _map_pages(plan, seq)

    def _publish(self, seq: Sequence) -> None:
        nodes = []
        for index in range(seq.node.depth, seq.num_computed // self._page_size):
            seq.node = self._tree.extend(seq.node, seq.keys[index], seq.pages[index])
            self._promised.pop(seq.keys[index], None)
            nodes.append(seq.node)
            if seq.node.page != seq.pages[index]:  # the tree had this page already: use that one, and free ours
                self._after_steps(partial(self._allocator.free, [seq.pages[index]]))
                seq.pages[index] = seq.node.page
                seq.num_mapped = min(seq.num_mapped, index)
        self._listener.published(seq, nodes)

    def _release(self, seq: Sequence) -> None:
        row, node, own = seq.row, seq.node, seq.pages[seq.node.depth :]
        self.running.remove(seq)
        seq.row, seq.pages, seq.draft_ids = NO_ROW, [], []
        for key in seq.keys[node.depth :]:
            if self._promised.get(key) is seq:
                del self._promised[key]

        def give_back() -> None:
            self._free_rows.append(row)
            self._tree.unlock(node)
            self._allocator.free(own)
            self._listener.released(seq)

        self._after_steps(give_back)

    def _after_steps(self, cleanup: Callable[[], None]) -> None:
        if self._in_flight:
            self._in_flight[-1].cleanups.append(cleanup)
        else:
            cleanup()


def _map_pages(plan: StepPlan, seq: Sequence) -> None:
    new = range(seq.num_mapped, len(seq.pages))
    plan.page_rows += [seq.row] * len(new)
    plan.page_indices += new
    plan.pages += seq.pages[seq.num_mapped :]
    seq.num_mapped = len(seq.pages)
