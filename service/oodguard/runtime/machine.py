"""What the machine offers to this process."""

import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
# The files that hold a CPU quota and its period, in cgroup v2 and v1.
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
MEMORY_FILES = ("memory.max", "memory/memory.limit_in_bytes")


def usable_cores(cgroups: Path = CGROUPS) -> int:
    """Count cores within the affinity mask and a container's quota, which libraries ignore."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # not this version, or a quota of "max"
            quota, period = map(int, " ".join((cgroups / n).read_text() for n in names).split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def usable_memory(cgroups: Path = CGROUPS) -> int:
    """The bytes of memory on a POSIX machine, or a container's limit if that is less."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in MEMORY_FILES:
        with suppress(OSError, ValueError):  # not this version, or a limit of "max"
            return min(memory, int((cgroups / name).read_text()))
    return memory


class Cores:
    """Lends each of `threads` busy threads a core, if that is exactly what the process has.

    Threads that hand over the GIL get woken on one another's core, which leaves some cores idle.
    """

    def __init__(self, threads: int) -> None:
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self._free = deque(allowed if len(allowed) == threads else ())

    @contextmanager
    def keep_one(self) -> Iterator[None]:
        if not self._free:
            yield
            return
        before, core = os.sched_getaffinity(0), self._free.pop()
        _run_on(before & {core})
        try:
            yield
        finally:
            _run_on(before)
            self._free.append(core)


def _run_on(cores: set[int]) -> None:
    with suppress(OSError):  # A sandbox may forbid it, or the core may have been taken away.
        os.sched_setaffinity(0, cores)
