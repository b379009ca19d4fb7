"""What the machine offers to this process."""

import math
import os
from pathlib import Path

CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def usable_cores(cgroup_limit: Path = CGROUP_CPU_LIMIT) -> int:
    """Count cores within the affinity mask and a container's quota, which libraries ignore."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, cgroup_limit.read_text().split())
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))
