"""How much host memory this process may use: the machine's, or its cgroup's if that is less."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvrelay.shared.runtime.cgroups import MEMBERSHIP, MOUNT, cgroup_folders, read_value


@dataclass(frozen=True)
class HostMemory:
    total_bytes: int
    available_bytes: int


def host_memory(proc: Path = MEMBERSHIP, mount: Path = MOUNT) -> HostMemory:
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for limit, used in _cgroup_limits(proc, mount):
        total, available = min(total, limit), min(available, max(0, limit - used))
    return HostMemory(total, available)


def _cgroup_limits(proc: Path, mount: Path) -> Iterator[tuple[int, int]]:
    """The limit and use of this process's cgroup and each ancestor. File cache is not use: the kernel frees it."""
    for version, folder in cgroup_folders("memory", proc, mount):
        if version == 2:
            limit_file, use_file, prefix = "memory.max", "memory.current", ""
        else:
            limit_file, use_file, prefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        if (limit := read_value(folder / limit_file)).isdecimal():
            stats = dict(row.split() for row in read_value(folder / "memory.stat").splitlines())
            cache = sum(int(stats.get(prefix + name, 0)) for name in ("inactive_file", "active_file"))
            yield int(limit), int(read_value(folder / use_file) or 0) - cache
