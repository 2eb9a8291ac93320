"""Adapter slots on all ranks. Changes to them travel on the pipe of the steps, and so stay in order with those.

Followers get their shard from rank 0 and read no file: one that had changed meanwhile would leave a step half done.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvrelay.shared.lora.device import DeviceSlots
from kvrelay.shared.parallel.pipe import RankPipe


class ParallelSlots:
    """Makes each change to rank 0's slots, and has the followers repeat it. Only the step loop uses it."""

    def __init__(self, own: DeviceSlots, followers: Sequence[RankPipe]) -> None:
        self.num_slots = own.num_slots
        self._own, self._followers = own, followers

    def load(self, slot: int, adapter_id: str, path: str) -> None:
        self._own.load(slot, adapter_id, path)
        for pipe, shard in zip(self._followers, self._own.read(adapter_id, path).shards[1:], strict=True):
            pipe.send(slot=slot, size=len(shard.values))
            for tensor in shard:
                pipe.send_bytes(_bytes(tensor))

    def clear(self, slot: int) -> None:
        self._own.clear(slot)
        for pipe in self._followers:
            pipe.send(slot=slot, size=0)

    def assign(self, row: int, slot: int) -> None:
        self._own.assign(row, slot)
        for pipe in self._followers:
            pipe.send(slot=slot, row=row)


def follow_slot(message: dict[str, Any], pipe: RankPipe, slots: DeviceSlots) -> None:
    """Repeats on a follower the change that a message of ParallelSlots describes."""
    if "row" in message:
        slots.assign(message["row"], message["slot"])
        return
    if not message["size"]:
        slots.clear(message["slot"])
        return
    shard = slots.layout.allocate(message["size"])
    for tensor in shard:
        pipe.receive_into(_bytes(tensor))
    slots.put(message["slot"], shard)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
