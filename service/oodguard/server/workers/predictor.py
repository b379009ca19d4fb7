"""A worker's side of a prediction: decode, have the coordinator score, and write the verdict."""

import asyncio
import itertools
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oodguard.errors import ImageError, OodguardError
from oodguard.guard import Decision, Verdict, verdict_of
from oodguard.images import InputSpec, Pixels
from oodguard.server.monitoring.metrics import Metrics
from oodguard.server.protocol.access import Access
from oodguard.server.protocol.uploads import NamedFile
from oodguard.server.serving.predictor import ANY_MODEL, Predictor
from oodguard.server.settings import Settings
from oodguard.server.workers.decoder import Decoder
from oodguard.server.workers.link import Frames, Link, frame
from oodguard.server.workers.memory import PixelWriter
from oodguard.server.workers.scoring import Answer, Asked


class Model(NamedTuple):
    """All that a worker knows of the model in service."""

    digest: str
    name: str
    classes: Sequence[str]
    input: InputSpec
    started_name: str


class ScoringClient(asyncio.Protocol):
    def __init__(self, pixels: PixelWriter) -> None:
        self._pixels, self._frames, self._tickets = pixels, Frames(), itertools.count()
        self._waiting: dict[int, tuple[asyncio.Future[Answer], list[int], int]] = {}

    async def connect(self, end: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=end)

    def score(self, digest: str, images: list[Pixels], names: list[str]) -> asyncio.Future[Answer]:
        ticket, offsets = next(self._tickets), list(map(self._pixels.put, images))
        answer: asyncio.Future[Answer] = self._loop.create_future()
        self._waiting[ticket] = answer, offsets, images[0].size
        asked: Asked = ticket, digest, time.perf_counter(), offsets, names
        self._transport.write(frame(asked))  # uvloop sends a turn's writes together.
        return answer

    def data_received(self, data: bytes) -> None:
        for message in self._frames.feed(data):
            for ticket, content in message:
                answer, offsets, size = self._waiting.pop(ticket)
                self._pixels.release(offsets, size)
                if not answer.cancelled():
                    answer.set_result(content)
        if not self._waiting:
            self._pixels.trim()


class WorkerPredictor(Predictor):
    def __init__(
        self, settings: Settings, access: Access, link: Link, scoring: ScoringClient, threads: int
    ) -> None:
        super().__init__(settings, Metrics(), access)
        self._link, self._scoring, self._decoder = link, scoring, Decoder(threads, self.metrics)
        self._model: Model | None = None

    async def model_names(self, asked: str) -> set[str]:
        if self._model and asked in (ANY_MODEL, self._model.started_name):
            return {asked}
        model = await self._live_model()
        return {model.started_name, model.name}

    async def predict(
        self, files: Sequence[NamedFile], top_k: int
    ) -> list[Verdict | OodguardError]:
        model = self._model or await self._live_model()
        with self.queue.account() as take:
            take(len(files))
            while (outcomes := await self._judge(files, model, top_k)) is None:
                model = await self._live_model()
        return outcomes

    async def _live_model(self) -> Model:
        model: Model = await self._link.call("model")
        self._model = model
        return model

    async def _judge(
        self, files: Sequence[NamedFile], model: Model, top_k: int
    ) -> list[Verdict | OodguardError] | None:
        """None if `model` is no longer in service."""
        decoded = await self._decoder.decode([file.content for file in files], model.input)
        images, names = [], []
        for file, pixels in zip(files, decoded, strict=True):
            if not isinstance(pixels, ImageError):
                images.append(pixels)
                names.append(file.name)
        answer = await self._scoring.score(model.digest, images, names) if images else []
        if answer is None:
            return None
        if isinstance(answer, Exception):
            raise answer
        answers, outcomes = iter(answer), list[Verdict | OodguardError]()
        for pixels in decoded:
            result = pixels if isinstance(pixels, ImageError) else next(answers)
            if isinstance(result, OodguardError):
                outcomes.append(result)
                continue
            decision, logits = Decision._make(result[0]), np.frombuffer(result[2], result[1])
            verdict = verdict_of(decision, logits, model.name, model.classes, top_k)
            self.metrics.verdict(verdict)
            outcomes.append(verdict)
        return outcomes
