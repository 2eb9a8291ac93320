"""How much host memory this process may use: the machine's, or its cgroup's if that is less."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class HostMemory:
    total_bytes: int
    available_bytes: int


def host_memory(proc: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> HostMemory:
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for limit, used in _cgroup_limits(proc, mount):
        total, available = min(total, limit), min(available, max(0, limit - used))
    return HostMemory(total, available)


def _cgroup_limits(proc: Path, mount: Path) -> Iterator[tuple[int, int]]:
    """(limit, use) of this process's cgroup and each ancestor. File cache is not use: the kernel gives it back."""
    for line in _read(proc).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limit_file, use_file, prefix = mount, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit_file, use_file, prefix = (
                mount / "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / part for part in (relative, *relative.parents)):
            if (limit := _read(folder / limit_file)).isdecimal():
                stats = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                cache = sum(int(stats.get(prefix + name, 0)) for name in ("inactive_file", "active_file"))
                yield int(limit), int(_read(folder / use_file) or 0) - cache


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
