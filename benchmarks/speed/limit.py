"""The limit: decoding and the graph on every core, with no HTTP, queue, verdict or shared lock."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import numpy as np

from oodguard import Guard
from oodguard.images import decode
from oodguard.runtime.machine import usable_cores

BATCHES = (1, 4, 16)
TRIAL_SECONDS = 0.5

_photos: list[bytes] = []


class Limit:
    """One process pinned to each core, with a graph of its own."""

    def __init__(self, bundle: Path) -> None:
        self.bundle, self.batch = bundle, 1
        spawn = multiprocessing.get_context("spawn")
        self._workers = [
            ProcessPoolExecutor(1, spawn, os.sched_setaffinity, (0, {core}))
            for core in sorted(os.sched_getaffinity(0))[: usable_cores()]
        ]

    def use(self, photos: Sequence[bytes], batches: Sequence[int] = BATCHES) -> None:
        """Take these photos from now on, in whichever size of batch is fastest."""
        for job in [worker.submit(_hold, self.bundle, photos) for worker in self._workers]:
            job.result()
        self.batch = batches[0]
        if len(batches) > 1:
            self.batch = max(batches, key=lambda batch: self.rate(TRIAL_SECONDS, batch))

    def rate(self, seconds: float, batch: int | None = None) -> float:
        """Images a second."""
        task = (self.bundle, batch or self.batch, seconds)
        return sum(job.result() for job in [each.submit(_rate, *task) for each in self._workers])

    def close(self) -> None:
        for worker in self._workers:
            worker.shutdown()


@cache
def _guard(bundle: Path) -> Guard:
    return Guard.load(bundle, "cpu")


def _hold(bundle: Path, photos: Sequence[bytes]) -> None:
    _photos[:] = photos
    _rate(bundle, batch=1, seconds=0)


def _rate(bundle: Path, batch: int, seconds: float) -> float:
    guard, upcoming, done = _guard(bundle), cycle(_photos), 0
    started = perf_counter()
    while not done or perf_counter() - started < seconds:
        pixels = [decode(photo, guard.manifest.input) for photo in islice(upcoming, batch)]
        guard.engine.run(np.stack(pixels))
        done += batch
    return done / (perf_counter() - started)
