"""Processes' memory over time, and whether it levels off."""

import asyncio
import itertools
import statistics
import time
from collections import defaultdict
from enum import StrEnum

import psutil

MIB = 1 << 20
_SHORTEST_SECONDS = 120
_LEVEL_BYTES = 2 * MIB
_COLUMNS = 10


class Verdict(StrEnum):
    LEVEL = "levels off"
    RISING = "still rising"
    TOO_SHORT = "too short to tell"


def private_bytes(processes):
    """Resident memory by name, without what is shared, such as the store's arena and libraries."""
    memories = {process.name: psutil.Process(process.popen.pid).memory_info() for process in processes}
    return {name: memory.rss - getattr(memory, "shared", 0) for name, memory in memories.items()}


class MemoryHistory:
    """Evenly spaced samples. It compares medians, because a process's size jumps with each batch."""

    def __init__(self):
        self.seconds = 0.0
        self.sizes = defaultdict(list)

    async def record(self, processes):
        """Samples until it is cancelled. None of the processes may end meanwhile."""
        began = time.monotonic()
        while True:
            for name, size in private_bytes(processes).items():
                self.sizes[name].append(size)
            self.seconds = time.monotonic() - began
            await asyncio.sleep(0.5)

    def late_growth(self, name):
        """The bytes gained from the third quarter of the time to the fourth."""
        *_, third, fourth = self._medians(name, 4)
        return fourth - third

    def verdict(self, name):
        if self.seconds < _SHORTEST_SECONDS:
            return Verdict.TOO_SHORT
        return Verdict.LEVEL if self.late_growth(name) <= _LEVEL_BYTES else Verdict.RISING

    def table(self):
        ends = [self.seconds * (column + 1) / _COLUMNS / 60 for column in range(_COLUMNS)]
        rows = [f"{'MiB, up to minute':<18}" + "".join(f"{end:7.1f}" for end in ends) + "  last quarter"]
        for name in self.sizes:
            sizes = "".join(f"{size / MIB:7.1f}" for size in self._medians(name, _COLUMNS))
            rows.append(f"{name:<18}{sizes}  {self.late_growth(name) / MIB:+.1f}, {self.verdict(name)}")
        return "\n".join(rows)

    def _medians(self, name, count):
        """The median of each of `count` equal stretches. With few samples, stretches share one."""
        sizes = self.sizes[name]
        edges = [len(sizes) * index // count for index in range(count + 1)]
        return [statistics.median(sizes[start : max(end, start + 1)]) for start, end in itertools.pairwise(edges)]
