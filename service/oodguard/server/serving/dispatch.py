"""Between the event loop and a batcher's threads, with as few hand-overs as can be."""

import asyncio
from collections import deque
from concurrent.futures import Future
from functools import partial

from oodguard.guard import Guard
from oodguard.images import ImageSource
from oodguard.runtime.batcher import Scored

Outcome = Scored | BaseException
Waiter = asyncio.Future[Outcome]


class Dispatcher:
    """Passes on together the images that arrive in one turn of the loop, and so their results."""

    def __init__(self, guard: Guard) -> None:
        self._batcher, self._most = guard.batcher, guard.engine.max_batch
        self._arrived: list[tuple[ImageSource, Waiter]] = []
        self._finished: deque[tuple[Future[Scored], Waiter]] = deque()
        self._delivery_is_due = False

    def score(self, image: ImageSource) -> Waiter:
        loop = asyncio.get_running_loop()
        self._arrived.append((image, waiter := loop.create_future()))
        if len(self._arrived) >= self._most:
            self._submit()
        elif len(self._arrived) == 1:
            loop.call_soon(self._submit)
        return waiter

    def _submit(self) -> None:
        arrived, self._arrived = self._arrived, []
        try:
            futures = self._batcher.submit_together([image for image, _ in arrived])
        except RuntimeError as error:  # no thread could be started
            futures = [failed := Future[Scored]()] * len(arrived)
            failed.set_exception(error)
        for future, (_, waiter) in zip(futures, arrived, strict=True):
            future.add_done_callback(partial(self._finish, waiter))

    def _finish(self, waiter: Waiter, future: Future[Scored]) -> None:
        self._finished.append((future, waiter))
        if not self._delivery_is_due and not waiter.cancelled():
            self._delivery_is_due = True
            waiter.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_is_due = False
        while self._finished:
            future, waiter = self._finished.popleft()
            if not waiter.cancelled():
                waiter.set_result(future.exception() or future.result())
