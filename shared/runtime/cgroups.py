"""Finds the control groups that limit this process, under cgroup v1 and v2."""

from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cgroup_folders(controller: str, membership: Path, mount: Path) -> Iterator[tuple[int, Path]]:
    """The cgroup version and the folder of this process's group and of each ancestor, whose limits hold too."""
    for line in read_value(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            version, root = 2, mount
        elif controller in controllers.split(","):
            version, root = 1, mount / controller
        else:
            continue
        relative = Path(group.lstrip("/"))
        for part in (relative, *relative.parents):
            yield version, root / part


def read_value(path: Path) -> str:
    """Empty if there is no such file, as in a group without the controller, or on macOS."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
