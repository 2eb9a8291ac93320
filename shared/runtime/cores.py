"""How many cores this process may keep busy."""

import math
import os
from pathlib import Path

import psutil

from kvrelay.shared.runtime.cgroups import MEMBERSHIP, MOUNT, cgroup_folders, read_value


def usable_cores(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> int:
    """Physical cores, within this process's affinity and its cgroups' CPU quotas."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for version, folder in cgroup_folders("cpu", membership, mount):
        if version == 2:
            quota, _, period = read_value(folder / "cpu.max").partition(" ")
        else:
            quota, period = read_value(folder / "cpu.cfs_quota_us"), read_value(folder / "cpu.cfs_period_us")
        if quota.isdecimal():  # A group without a quota says "max" or "-1".
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
