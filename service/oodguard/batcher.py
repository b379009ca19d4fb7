"""Decodes images on every core and runs whatever is ready as one batch, never waiting for more."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from oodguard.engine import Engine, Floats
from oodguard.errors import ScoreError
from oodguard.images import ImageSource, InputSpec, Pixels, decode
from oodguard.machine import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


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
    """Its threads start on first use and end when it is dropped."""

    def __init__(self, engine: Engine, spec: InputSpec, observer: Observer | None = None) -> None:
        self._engine, self._spec, self._observer = engine, spec, observer
        self._make_pools()

    def submit(self, image: ImageSource) -> Future[Scored]:
        """Queue one image. A bad image fails its own future and no other."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._make_pools()
        future: Future[Scored] = Future()
        self._decoders.submit(self._decode, image, future, time.perf_counter())
        return future

    def stream(self, images: Iterable[ImageSource]) -> Iterator[Future[Scored]]:
        """Yield a future for each image, in order, with only a few in memory at a time."""
        window = 2 * self._engine.streams * self._engine.max_batch + usable_cores()
        return submit_ahead(self.submit, images, window)

    def _make_pools(self) -> None:
        self._decoders = ThreadPoolExecutor(usable_cores(), "decode")
        self._runners = ThreadPoolExecutor(self._engine.streams, "infer")
        self._ready: deque[_Job] = deque()
        self._process = os.getpid()

    def _decode(self, image: ImageSource, future: Future[Scored], queued_at: float) -> None:
        if not future.set_running_or_notify_cancel():
            return
        started = self._record("queue", queued_at)
        try:
            pixels = decode(image, self._spec)
        except Exception as error:
            future.set_exception(error)
            return
        self._ready.append(_Job(future, pixels, self._record("decode", started)))
        self._runners.submit(self._run_ready)

    def _run_ready(self) -> None:
        jobs: list[_Job] = []
        with suppress(IndexError):  # an earlier call may have taken this one's job along
            while len(jobs) < self._engine.max_batch:
                jobs.append(self._ready.popleft())
        if not jobs:
            return
        started = self._record("batch_wait", jobs[0].ready_at)
        try:
            pixels = np.stack([job.pixels for job in jobs])
            logits, scores, embeddings = self._engine.run_with_embeddings(pixels)
        except Exception as error:
            for job in jobs:
                job.future.set_exception(error)
            return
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
