"""The coordinator's side of a prediction: all workers' images in common batches, at the one γ.

A worker sends `Asked`, and gets lists of (ticket, answer). An answer is an exception,
None if the model has been swapped, or for each image a ScoreError or an `Answered`.
"""

import selectors
import socket
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oodguard.errors import ScoreError
from oodguard.runtime.batcher import Scored, score_batch
from oodguard.server.service import Service
from oodguard.server.serving.deployment import Served
from oodguard.server.workers.link import Frames, frame, portable
from oodguard.server.workers.memory import PixelReader

# Plain tuples, which pickle several times faster than named ones.
# The ticket, the model's digest, the time, and each image's offset and name.
Asked = tuple[int, str, float, list[int], list[str]]
# The fields of a Decision, and the logits' type and bytes.
Answered = tuple[tuple[Any, ...], str, bytes]
Answer = list[Answered | ScoreError] | Exception | None

READ_BYTES = 65_536


class _Worker:
    def __init__(self, channel: socket.socket, pixels: PixelReader) -> None:
        self.channel, self.pixels, self.frames = channel, pixels, Frames()
        self._sending = threading.Lock()

    def send(self, answers: list[tuple[int, Answer]]) -> None:
        with self._sending, suppress(OSError):  # It has died.
            self.channel.sendall(frame(answers))

    def close(self) -> None:
        with self._sending:
            self.channel.close()
        self.pixels.close()


@dataclass(eq=False, slots=True)
class _Request:
    """Its images may be scored in several batches, but by one model and at one γ."""

    worker: _Worker
    ticket: int
    served: Served
    sent_at: float
    names: list[str]
    results: dict[int, Scored | Exception] = field(default_factory=dict)


_Image = tuple[_Request, int, memoryview]


class Scoring:
    """One thread for each of the engine's streams.

    They take turns to read from the workers, and the reader runs the batch itself, since a
    hand-over would cost a context switch. While all are busy, the next batch grows.
    """

    def __init__(self, service: Service) -> None:
        self._service, self._selector = service, selectors.DefaultSelector()
        self._waiting: deque[_Image] = deque()
        self._reading, self._finishing = threading.Lock(), threading.Lock()
        self._threads: list[threading.Thread] = []
        self._is_stopped = False
        self._alarm, self._bell = socket.socketpair()
        self._selector.register(self._alarm, selectors.EVENT_READ)
        with self._reading:
            self._add_thread()

    def add(self, channel: socket.socket, pixels: PixelReader) -> None:
        """Both are closed when the worker ends."""
        self._selector.register(channel, selectors.EVENT_READ, _Worker(channel, pixels))

    def stop(self) -> None:
        """The interpreter must not end while a thread is inside the engine."""
        self._is_stopped = True
        self._bell.close()
        for thread in self._threads.copy():
            thread.join()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="scoring", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _work(self) -> None:
        while True:
            with self._reading:
                # A swapped-in model may run on another device.
                streams = self._service.deployment.current.guard.engine.streams
                if self._is_stopped or len(self._threads) > streams:
                    self._threads.remove(threading.current_thread())
                    return
                if len(self._threads) < streams:
                    with suppress(RuntimeError):  # no thread could be started
                        self._add_thread()
                self._read()
                batch = self._next_batch()
            if batch:
                self._answer(batch, self._score(batch))
                del batch  # It would keep a retired model in memory.

    def _read(self) -> None:
        for key, _ in self._selector.select(0 if self._waiting else None):
            worker: _Worker | None = key.data
            if worker is None:
                continue
            try:
                data = worker.channel.recv(READ_BYTES)
            except OSError:
                data = b""
            if not data:
                self._selector.unregister(worker.channel)
                worker.close()
            for asked in worker.frames.feed(data):
                try:
                    self._queue(worker, asked)
                except Exception as error:
                    worker.send([(asked[0], portable(error))])

    def _queue(self, worker: _Worker, asked: Asked) -> None:
        ticket, digest, sent_at, offsets, names = asked
        served = self._service.served
        if digest != served.guard.bundle.digest:
            return worker.send([(ticket, None)])
        spec, request = (
            served.guard.manifest.input,
            _Request(worker, ticket, served, sent_at, names),
        )
        size = spec.height * spec.width * 3
        self._waiting += [(request, i, worker.pixels.at(at, size)) for i, at in enumerate(offsets)]

    def _next_batch(self) -> list[_Image]:
        waiting, batch = self._waiting, list[_Image]()
        if waiting:
            guard = waiting[0][0].served.guard
            most = guard.engine.max_batch
            while waiting and len(batch) < most and waiting[0][0].served.guard is guard:
                batch.append(waiting.popleft())
        return batch

    def _score(self, batch: list[_Image]) -> list[Scored | ScoreError] | list[Exception]:
        first, metrics = batch[0][0], self._service.metrics
        spec = first.served.guard.manifest.input
        metrics.stage("batch_wait", time.perf_counter() - first.sent_at)
        try:
            # One copy under the GIL: numpy would let go of it for each image, and wait for it.
            pixels = np.frombuffer(bytearray().join([view for _, _, view in batch]), np.uint8)
            images = pixels.reshape(len(batch), spec.height, spec.width, 3)
            return score_batch(first.served.guard.engine, images, metrics)
        except Exception as error:
            return [portable(error)] * len(batch)

    def _answer(self, batch: list[_Image], results: list[Any]) -> None:
        answers = defaultdict[_Worker, list[tuple[int, Answer]]](list)
        with self._finishing:
            for (request, index, _), result in zip(batch, results, strict=True):
                request.results[index] = result
                if len(request.results) == len(request.names):
                    try:
                        answer = self._decide(request)
                    except Exception as error:
                        answer = portable(error)
                    answers[request.worker].append((request.ticket, answer))
        for worker, own in answers.items():
            worker.send(own)

    def _decide(self, request: _Request) -> Answer:
        service, revision = self._service, request.served.revision
        answers: list[Answered | ScoreError] = []
        for index, name in enumerate(request.names):
            result = request.results[index]
            if isinstance(result, Scored):
                if service.collector:  # It would otherwise keep the whole batch.
                    result = replace(result, pixels=result.pixels.copy())
                decision = service.decide(request.served, revision, name, result)
                answers.append((tuple(decision), result.logits.dtype.char, result.logits.tobytes()))
            elif isinstance(result, ScoreError):
                answers.append(result)
            else:
                return result
        return answers
