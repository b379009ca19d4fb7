"""Decodes images on every core and runs whatever is ready as one batch, never waiting for more."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from oodguard.errors import ScoreError
from oodguard.images import ImageSource, InputSpec, Pixels, decode, is_thumbnail
from oodguard.runtime.engine import Engine, Floats
from oodguard.runtime.machine import Cores, usable_cores

# A decoded image is not held back for a batch once it has waited this long.
LONGEST_HOLD_SECONDS = 0.02


@dataclass(frozen=True, eq=False)
class Scored:
    """The graph's answer for one image, before any threshold."""

    pixels: Pixels
    logits: Floats
    score: float
    embedding: Floats

    @property
    def predicted(self) -> int:
        """The index of the likeliest class."""
        return int(self.logits.argmax())


class Observer(Protocol):
    def stage(self, name: str, seconds: float) -> None: ...
    def batch(self, size: int) -> None: ...


@dataclass(eq=False)
class _Job:
    future: Future[Scored]
    pixels: Pixels
    ready_at: float


class Batcher:
    """Each thread decodes and also runs the graph, since a hand-over would cost a context switch.

    Its threads start on first use and end when it is dropped.
    """

    def __init__(self, engine: Engine, spec: InputSpec, observer: Observer | None = None) -> None:
        self._engine, self._spec, self._observer = engine, spec, observer
        # Threads that wait for a GPU use no core, so decoding goes on beside them.
        self._threads = usable_cores() + (engine.streams if engine.device == "cuda" else 0)
        self._start()

    def submit(self, image: ImageSource) -> Future[Scored]:
        """Queue one image. A bad image fails its own future and no other."""
        return self.submit_together([image])[0]

    def submit_together(self, images: Sequence[ImageSource]) -> list[Future[Scored]]:
        """Thumbnails are decoded here and now: that is all Python, which threads only slow down."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._start()
        now, futures, queued = time.perf_counter(), [], []
        ready: list[_Job] = []
        for image in images:
            futures.append(future := Future[Scored]())
            if len(images) > 1 and is_thumbnail(image):
                ready += self._decode(image, future, now)
            else:
                queued.append((image, future, now))
        with self._lock:
            self._queued += queued
            self._ready += ready
            wanted = len(queued) + math.ceil(len(ready) / self._engine.max_batch)
            woken = min(wanted, self._threads - self._working)
            self._working += woken
        for _ in range(woken):
            self._pool.submit(self._work)
        return futures

    def stream(self, images: Iterable[ImageSource]) -> Iterator[Future[Scored]]:
        """Yield a future for each image, in order, with only a few in memory at a time."""
        window = 2 * self._engine.streams * self._engine.max_batch + self._threads
        return submit_ahead(self.submit, images, window)

    def _start(self) -> None:
        self._pool, self._cores = ThreadPoolExecutor(self._threads, "batcher"), Cores(self._threads)
        self._queued: deque[tuple[ImageSource, Future[Scored], float]] = deque()
        self._ready: deque[_Job] = deque()
        self._lock, self._working, self._running = threading.Lock(), 0, 0
        self._process = os.getpid()

    def _work(self) -> None:
        while len(self._queued) <= self._threads:
            if not self._take_turn():
                return
        with self._cores.keep_one():
            while self._take_turn():
                pass

    def _take_turn(self) -> bool:
        """Run a batch if one is due, else decode. With neither to do, the thread rests."""
        jobs, waiting = [], None
        with self._lock:
            if self._batch_is_due():
                self._running += 1
                size = min(len(self._ready), self._engine.max_batch)
                jobs = [self._ready.popleft() for _ in range(size)]
            elif self._queued:
                waiting = self._queued.popleft()
            else:
                self._working -= 1
                return False
        if waiting:
            self._ready.extend(self._decode(*waiting))
        else:
            self._run_batch(jobs)
        return True

    def _batch_is_due(self) -> bool:
        if not self._ready or self._running >= self._engine.streams:
            return False
        return (
            len(self._ready) >= self._engine.max_batch
            or len(self._queued) < self._threads
            or time.perf_counter() - self._ready[0].ready_at >= LONGEST_HOLD_SECONDS
        )

    def _decode(self, image: ImageSource, future: Future[Scored], queued_at: float) -> list[_Job]:
        """No job, if the image is bad or no longer wanted."""
        if not future.set_running_or_notify_cancel():
            return []
        started = self._record("queue", queued_at)
        try:
            pixels = decode(image, self._spec)
        except Exception as error:
            future.set_exception(error)
            return []
        return [_Job(future, pixels, self._record("decode", started))]

    def _run_batch(self, jobs: list[_Job]) -> None:
        try:
            self._run(jobs)
        except Exception as error:
            for job in jobs:
                if not job.future.done():
                    job.future.set_exception(error)
        finally:
            with self._lock:
                self._running -= 1

    def _run(self, jobs: list[_Job]) -> None:
        self._record("batch_wait", jobs[0].ready_at)
        results = score_batch(self._engine, [job.pixels for job in jobs], self._observer)
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, Scored):
                job.future.set_result(result)
            else:
                job.future.set_exception(result)

    def _record(self, stage: str, since: float) -> float:
        now = time.perf_counter()
        if self._observer:
            self._observer.stage(stage, now - since)
        return now


def score_batch(
    engine: Engine, images: Sequence[Pixels] | Pixels, observer: Observer | None
) -> list[Scored | ScoreError]:
    started = time.perf_counter()
    outputs = engine.outputs(np.asarray(images))
    logits, scores = outputs["logits"], outputs["score"]
    embeddings = outputs.get("embedding", logits)  # Logits, too, tell which images are alike.
    if observer:
        observer.stage("inference", time.perf_counter() - started)
        observer.batch(len(images))
    finite = np.isfinite(scores) & np.isfinite(logits).all(axis=1)
    return [
        Scored(images[index], logits[index], score, embeddings[index])
        if is_finite
        else ScoreError("The model gave a score that is not finite.")
        for index, (score, is_finite) in enumerate(
            zip(scores.tolist(), finite.tolist(), strict=True)
        )
    ]


def submit_ahead[Item, Result](
    submit: Callable[[Item], Future[Result]], items: Iterable[Item], window: int
) -> Iterator[Future[Result]]:
    """Yield futures in order, keeping at most `window` submitted ahead of the reader."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            if len(pending) >= window:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        for future in pending:
            future.cancel()
