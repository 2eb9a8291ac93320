"""Decides which adapter has which device slot. It belongs to the step loop, and needs no torch."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter

from kvrelay.shared.engine.scheduling.hooks import Hook
from kvrelay.shared.engine.scheduling.sequence import Sequence, State, Wait
from kvrelay.shared.engine.scheduling.waiting import WaitingQueue
from kvrelay.shared.lora.settings import NO_SLOT
from kvrelay.shared.runtime.metrics import labelled_gauge


class SlotWeights(Protocol):
    """A device.DeviceSlots, or with several ranks the ParallelSlots around it."""

    num_slots: int

    def load(self, slot: int, adapter_id: str, path: str) -> None: ...

    def clear(self, slot: int) -> None: ...

    def assign(self, row: int, slot: int) -> None: ...


@dataclass(slots=True, eq=False)
class _Slot:
    index: int
    adapter_id: str = ""
    users: int = 0  # The running sequences, and those that have stopped but are in a step in flight.
    last_used: int = 0  # It is 0 while the slot is empty.


class _Claim(NamedTuple):
    """A sequence that found every slot busy, and the slot that drains for it.

    A stream of later requests for the adapters that have slots would otherwise keep it waiting for ever.
    """

    seq: Sequence
    slot: _Slot


class SlotAllocator(Hook):
    """Owns the assignment of slots, and the sequences that wait for one. Those are woken only when they may start."""

    def __init__(self, weights: SlotWeights, waiting: WaitingQueue, registry: CollectorRegistry) -> None:
        self._weights = weights
        self._waiting = waiting
        self._slots = [_Slot(index) for index in range(weights.num_slots)]
        self._by_id: dict[str, _Slot] = {}
        self._named: set[str] = set()
        self._pinned: set[str] = set()
        self._clock = itertools.count(1)
        self._in_use: dict[Sequence, _Slot] = {}
        self._blocked: dict[str, dict[Sequence, None]] = {}  # By adapter, in the order in which they were refused.
        self._claim: _Claim | None = None
        self._host_weights: WeakKeyDictionary[Sequence, object] = WeakKeyDictionary()
        self._loads = Counter("kvrelay_adapter_loads", "Adapters put into a device slot.", registry=registry)
        states = {
            "free": lambda: len(self._slots) - len(self._by_id),
            "cached": lambda: sum(bool(slot.adapter_id) and not slot.users for slot in self._slots),
            "used": lambda: sum(slot.users > 0 for slot in self._slots),
        }
        labelled_gauge(registry, "kvrelay_adapter_slots", "Device slots for adapters, by state.", "state", states)

    def hold(self, seq: Sequence, weights: object) -> None:
        """Keeps its adapter's weights in host memory until it ends. Any thread may call it, before it is submitted."""
        self._host_weights[seq] = weights

    def keep(self, named: set[str], pinned: list[str]) -> None:
        """Only the `named` ids stay once they are idle. The first of `pinned` are never evicted."""
        self._named, self._pinned = named, set(list(dict.fromkeys(pinned))[: len(self._slots) - 1])
        self._claim = None
        for slot in self._slots:
            self._clear_if_unwanted(slot)
        self._wake()

    def may_start(self, seq: Sequence) -> bool:
        if (adapter := seq.request.prompt.adapter) is None or self._has_slot_for(adapter.id, seq):
            return True
        if not self._claim:
            self._claim = _Claim(seq, self._least_needed())
        elif self._waiting.seniority(seq) < self._waiting.seniority(self._claim.seq):
            self._claim = _Claim(seq, self._claim.slot)
        self._blocked.setdefault(adapter.id, {})[seq] = None
        self._waiting.block(seq, Wait.HOOK)
        return False

    def started(self, seq: Sequence) -> None:
        """The sequence holds the weights, so no file is read."""
        if (adapter := seq.request.prompt.adapter) is None:
            return
        if (slot := self._by_id.get(adapter.id)) is None:
            slot = self._least_needed()
            self._weights.load(slot.index, adapter.id, adapter.path)
            self._loads.inc()
            self._by_id.pop(slot.adapter_id, None)
            self._by_id[adapter.id], slot.adapter_id = slot, adapter.id
        slot.users += 1
        self._in_use[seq] = slot
        self._weights.assign(seq.row, slot.index)
        self._wake()

    def released(self, seq: Sequence) -> None:
        if slot := self._in_use.pop(seq, None):
            self._weights.assign(seq.row, NO_SLOT)
            slot.users -= 1
            slot.last_used = next(self._clock)
            self._clear_if_unwanted(slot)
            self._wake()

    def ended(self, seq: Sequence) -> None:
        if adapter := seq.request.prompt.adapter:
            self._host_weights.pop(seq, None)
            blocked = self._blocked.get(adapter.id, {})
            blocked.pop(seq, None)
            if not blocked:
                self._blocked.pop(adapter.id, None)
            self._wake()

    def _has_slot_for(self, adapter_id: str, seq: Sequence) -> bool:
        if (slot := self._by_id.get(adapter_id)) is None:
            return not self._least_needed().users
        if self._claim and self._claim.slot is slot and slot.users:
            return self._waiting.seniority(seq) <= self._waiting.seniority(self._claim.seq)
        return True

    def _wake(self) -> None:
        """Unblocks the sequences of each adapter that may have a slot now, and has a slot drain for the next one."""
        if self._claim and self._claim.seq.state is not State.WAITING:
            self._claim = None
        if not self._blocked:
            return
        firsts = {adapter_id: next(iter(seqs)) for adapter_id, seqs in self._blocked.items()}
        absent = sorted(firsts.keys() - self._by_id.keys(), key=lambda each: self._waiting.seniority(firsts[each]))
        num_idle = sum(not slot.users and slot.adapter_id not in self._pinned for slot in self._slots)
        if absent and not num_idle and not self._claim:
            self._claim = _Claim(firsts[absent[0]], self._least_needed())
        present = [each for each in firsts if each in self._by_id and self._has_slot_for(each, firsts[each])]
        for adapter_id in absent[:num_idle] + present:
            for seq in self._blocked.pop(adapter_id):
                self._waiting.unblock(seq, Wait.HOOK)

    def _least_needed(self) -> _Slot:
        unpinned = (slot for slot in self._slots if slot.adapter_id not in self._pinned)
        return min(unpinned, key=lambda slot: (slot.users, slot.last_used))

    def _clear_if_unwanted(self, slot: _Slot) -> None:
        if slot.adapter_id and not slot.users and slot.adapter_id not in self._named:
            self._weights.clear(slot.index)
            del self._by_id[slot.adapter_id]
            slot.adapter_id, slot.last_used = "", 0
