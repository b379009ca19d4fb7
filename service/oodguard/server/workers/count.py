"""How many workers to start."""

import logging
import math
import os
import time

import numpy as np

from oodguard.guard import Guard
from oodguard.runtime.machine import usable_cores, usable_memory
from oodguard.server.monitoring.logs import log
from oodguard.server.workers.memory import new_memory

# What a request costs under the GIL, and the share of the time for which a worker may hold that.
PYTHON_SECONDS, GIL_SHARE = 0.0003, 0.5
WORKER_BYTES, MEMORY_SHARE = 150_000_000, 0.25
# Past this many, the coordinator's own Python is the limit.
MOST_AUTOMATIC = 16
TIMED_RUNS, TIMING_SECONDS = 3, 0.15


def worker_count(asked: int | None, guard: Guard) -> int:
    """1 stands for a single process, with no coordinator."""
    cores = usable_cores()
    if (asked or cores) == 1:
        return 1
    try:
        os.close(new_memory())
    except OSError as error:
        if asked:
            log(f"This server is one process, as workers cannot run: {error}.", logging.WARNING)
        return 1
    if asked:
        return asked
    seconds = _graph_seconds(guard) if guard.engine.device == "cpu" else None
    return automatic_count(cores, usable_memory(), seconds)


def automatic_count(cores: int, memory: int, graph_seconds: float | None) -> int:
    """`graph_seconds` is an image's time on one core, or None on a GPU, which gets a core."""
    if graph_seconds is None:
        wanted = cores - 1
    else:
        requests_a_second = cores / (PYTHON_SECONDS + graph_seconds)
        wanted = math.ceil(requests_a_second * PYTHON_SECONDS / GIL_SHARE)
    return max(1, min(wanted, cores, MOST_AUTOMATIC, int(memory * MEMORY_SHARE / WORKER_BYTES)))


def _graph_seconds(guard: Guard) -> float:
    spec, count = guard.manifest.input, guard.engine.max_batch
    blank = np.zeros((count, spec.height, spec.width, 3), np.uint8)
    runs: list[float] = []
    # The first batch of a size is slow, but a graph that is slow anyway is not worth the wait.
    while len(runs) < TIMED_RUNS and sum(runs) < TIMING_SECONDS:
        started = time.process_time()
        guard.engine.run(blank)
        runs.append(time.process_time() - started)
    return min(runs) / count
