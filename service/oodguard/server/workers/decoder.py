"""Decoding in a worker: photos on threads, and thumbnails on the event loop."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from oodguard.errors import ImageError
from oodguard.images import ImageSource, InputSpec, Pixels, decode, is_thumbnail
from oodguard.server.monitoring.metrics import Metrics
from oodguard.server.protocol.middleware import without_frames

Decoded = Pixels | ImageError


class Decoder:
    def __init__(self, threads: int, metrics: Metrics) -> None:
        self._pool, self._metrics = ThreadPoolExecutor(threads, "decoder"), metrics

    async def decode(self, images: Sequence[ImageSource], spec: InputSpec) -> list[Decoded]:
        arrived_at = time.perf_counter()
        run = asyncio.get_running_loop().run_in_executor
        # A thumbnail is all Python, which threads only slow down.
        started = [
            self._decode(image, spec, arrived_at)
            if is_thumbnail(image)
            else run(self._pool, self._decode, image, spec, arrived_at)
            for image in images
        ]
        return [await each if isinstance(each, asyncio.Future) else each for each in started]

    def _decode(self, image: ImageSource, spec: InputSpec, arrived_at: float) -> Decoded:
        self._metrics.stage("queue", (started := time.perf_counter()) - arrived_at)
        try:
            pixels = decode(image, spec)
        except ImageError as error:
            return without_frames(error)
        self._metrics.stage("decode", time.perf_counter() - started)
        return pixels
