"""Decides which adapter has which device slot. It belongs to the step loop, and needs no torch."""

import itertools
from dataclasses import dataclass
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter

from kvrelay.shared.engine.scheduling.plan import NO_ADAPTER
from kvrelay.shared.engine.scheduling.sequence import NO_ROW, Sequence
from kvrelay.shared.runtime.metrics import labelled_gauge


class SlotWeights(Protocol):
    """See device.DeviceSlots."""

    num_slots: int

    def load(self, slot: int, adapter_id: str, path: str) -> None: ...

    def clear(self, slot: int) -> None: ...


@dataclass(slots=True, eq=False)
class _Slot:
    index: int
    adapter_id: str = ""
    users: int = 0  # running sequences, and those that have stopped but are in a step in flight
    last_used: int = 0  # 0 while it is empty


class Slots:
    def __init__(self, weights: SlotWeights, registry: CollectorRegistry) -> None:
        self._weights = weights
        self._slots = [_Slot(index) for index in range(weights.num_slots)]
        self._by_id: dict[str, _Slot] = {}
        self._named: set[str] = set()
        self._pinned: set[str] = set()
        self._clock = itertools.count(1)
        # A sequence that found every slot busy, and the slot that drains for it: a stream of later requests for the
        # adapters in place would otherwise keep it waiting for ever.
        self._claim: tuple[Sequence, _Slot] | None = None
        self._loads = Counter("kvrelay_adapter_loads", "Adapters put into a device slot.", registry=registry)
        states = {
            "free": lambda: len(self._slots) - len(self._by_id),
            "cached": lambda: sum(bool(slot.adapter_id) and not slot.users for slot in self._slots),
            "used": lambda: sum(slot.users > 0 for slot in self._slots),
        }
        labelled_gauge(registry, "kvrelay_adapter_slots", "Device slots for adapters, by state.", "state", states)

    def keep(self, named: set[str], pinned: list[str]) -> None:
        """Only the `named` ids stay once they are idle. The first of `pinned` are never evicted."""
        self._named, self._pinned = named, set(list(dict.fromkeys(pinned))[: len(self._slots) - 1])
        self._claim = None
        for slot in self._slots:
            self._clear_if_unwanted(slot)

    def may_start(self, seq: Sequence) -> bool:
        if (adapter := seq.request.prompt.adapter) is None:
            return True
        if self._claim and (self._claim[0].ended or self._claim[0].row != NO_ROW):
            self._claim = None
        if slot := self._by_id.get(adapter.id):
            if self._claim and self._claim[1] is slot and slot.users:
                return _seniority(seq) <= _seniority(self._claim[0])
            return True
        if (slot := self._least_needed()).users and not self._claim:
            self._claim = seq, slot
        return not slot.users

    def take(self, seq: Sequence) -> None:
        """Call it when `may_start` has just agreed. The sequence holds the weights, so no file is read."""
        if (adapter := seq.request.prompt.adapter) is None:
            return
        if (slot := self._by_id.get(adapter.id)) is None:
            slot = self._least_needed()
            self._weights.load(slot.index, adapter.id, adapter.path)
            self._loads.inc()
            self._by_id.pop(slot.adapter_id, None)
            self._by_id[adapter.id], slot.adapter_id = slot, adapter.id
        slot.users += 1
        seq.adapter_slot = slot.index

    def give_back(self, seq: Sequence) -> None:
        """Call it when the sequence has stopped, and no step in flight has it."""
        if seq.adapter_slot == NO_ADAPTER:
            return
        slot, seq.adapter_slot = self._slots[seq.adapter_slot], NO_ADAPTER
        slot.users -= 1
        slot.last_used = next(self._clock)
        self._clear_if_unwanted(slot)

    def _least_needed(self) -> _Slot:
        unpinned = (slot for slot in self._slots if slot.adapter_id not in self._pinned)
        return min(unpinned, key=lambda slot: (slot.users, slot.last_used))

    def _clear_if_unwanted(self, slot: _Slot) -> None:
        if slot.adapter_id and not slot.users and slot.adapter_id not in self._named:
            self._weights.clear(slot.index)
            del self._by_id[slot.adapter_id]
            slot.adapter_id, slot.last_used = "", 0


def _seniority(seq: Sequence) -> tuple[int, float]:
    return seq.request.priority, seq.arrival
