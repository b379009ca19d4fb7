"""Decodes images on every core and runs whatever is ready as one batch, never waiting for more."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from oodguard.engine import Engine, Floats
from oodguard.errors import ScoreError
from oodguard.images import ImageSource, InputSpec, Pixels, decode
from oodguard.machine import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# A decoded image is not held back for a batch once it has waited this long.
LONGEST_HOLD_SECONDS = 0.01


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
        if self._process != os.getpid():  # threads do not survive a fork
            self._start()
        future: Future[Scored] = Future()
        self._queued.append((image, future, time.perf_counter()))
        self._pool.submit(self._work)
        return future

    def stream(self, images: Iterable[ImageSource]) -> Iterator[Future[Scored]]:
        """Yield a future for each image, in order, with only a few in memory at a time."""
        window = 2 * self._engine.streams * self._engine.max_batch + self._threads
        return submit_ahead(self.submit, images, window)

    def _start(self) -> None:
        self._pool = ThreadPoolExecutor(self._threads, "judge")
        self._queued: deque[tuple[ImageSource, Future[Scored], float]] = deque()
        self._ready: deque[_Job] = deque()
        self._lock, self._running = threading.Lock(), 0
        self._process = os.getpid()

    def _work(self) -> None:
        self._decode(*self._queued.popleft())
        while jobs := self._take_batch():
            try:
                self._run(jobs)
            except Exception as error:
                for job in jobs:
                    if not job.future.done():
                        job.future.set_exception(error)
            finally:
                with self._lock:
                    self._running -= 1

    def _decode(self, image: ImageSource, future: Future[Scored], queued_at: float) -> None:
        if not future.set_running_or_notify_cancel():
            return
        started = self._record("queue", queued_at)
        try:
            pixels = decode(image, self._spec)
        except Exception as error:
            future.set_exception(error)
        else:
            self._ready.append(_Job(future, pixels, self._record("decode", started)))

    def _take_batch(self) -> list[_Job]:
        """Take nothing if another call is sure to come: after a run, or for a queued image."""
        with self._lock:
            size = min(len(self._ready), self._engine.max_batch)
            if not size or self._running >= self._engine.streams:
                return []
            held = time.perf_counter() - self._ready[0].ready_at
            backlog = len(self._queued) >= self._threads
            if size < self._engine.max_batch and backlog and held < LONGEST_HOLD_SECONDS:
                return []
            self._running += 1
            return [self._ready.popleft() for _ in range(size)]

    def _run(self, jobs: list[_Job]) -> None:
        started = self._record("batch_wait", jobs[0].ready_at)
        pixels = np.array([job.pixels for job in jobs])
        logits, scores, embeddings = self._engine.run_with_embeddings(pixels)
        self._record("inference", started)
        if self._observer:
            self._observer.batch(len(jobs))
        finite = np.isfinite(scores) & np.isfinite(logits).all(axis=1)
        for index, job in enumerate(jobs):
            if finite[index]:
                scored = Scored(job.pixels, logits[index], float(scores[index]), embeddings[index])
                job.future.set_result(scored)
            else:
                job.future.set_exception(ScoreError("The model gave a score that is not finite."))

    def _record(self, stage: str, since: float) -> float:
        now = time.perf_counter()
        if self._observer:
            self._observer.stage(stage, now - since)
        return now


def submit_ahead(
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
