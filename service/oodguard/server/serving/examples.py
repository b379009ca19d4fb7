"""The folder of --examples, indexed in the background for whichever model is in service."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

from oodguard.errors import UnavailableError, UsageError
from oodguard.examples import Examples
from oodguard.guard import Guard
from oodguard.runtime.batcher import Scored
from oodguard.server.monitoring.logs import log
from oodguard.server.serving.deployment import Deployment

# The most of its time that indexing works while predictions are under way.
SHARE_WHEN_BUSY = 0.1
RETRY_SECONDS = 10


class _SupersededError(Exception):
    """Another model is in service, or the server is stopping."""


class ExampleIndex:
    def __init__(
        self,
        folder: Path,
        deployment: Deployment,
        is_busy: Callable[[], bool],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._folder, self._deployment = folder, deployment
        self._is_busy, self._is_stopping = is_busy, is_stopping
        self._by_digest: dict[str, Examples] = {}
        self._progress, self._retry_at = "", 0.0
        self._problem: str | None = None

    def of(self, guard: Guard) -> Examples:
        if examples := self._by_digest.get(guard.bundle.digest):
            return examples
        waiting = f"The training photos are being indexed{self._progress}; retry shortly."
        raise UnavailableError(self._problem or waiting)

    def follow(self) -> None:
        """Index for the model in service, if that is still to do."""
        guard, started = self._deployment.current.guard, self._deployment.started.bundle.digest
        if guard.bundle.digest in self._by_digest:
            return
        time.sleep(max(0.0, self._retry_at - time.monotonic()))
        with suppress(_SupersededError):
            try:
                examples = Examples.index(guard, self._folder, partial(self._one_by_one, guard))
            except UsageError as error:  # It may be a volume that is not mounted yet.
                self._problem, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
                raise
            finally:
                self._progress = ""
            # The starting model's index stays, as that model does, for an undo.
            kept = {digest: each for digest, each in self._by_digest.items() if digest == started}
            self._by_digest = kept | {guard.bundle.digest: examples}
            log("examples indexed", photos=len(examples.photos), fitted=examples.fitted)

    def _one_by_one(self, guard: Guard, paths: Sequence[Path]) -> Iterator[Future[Scored]]:
        """So a prediction never waits behind more than one of them."""
        for done, path in enumerate(paths):
            if self._is_stopping() or self._deployment.current.guard is not guard:
                raise _SupersededError
            self._progress, self._problem = f" ({done} of {len(paths)})", None
            began = time.monotonic()
            wait([future := guard.batcher.submit(path)])
            if self._is_busy():
                time.sleep((time.monotonic() - began) * (1 / SHARE_WHEN_BUSY - 1))
            yield future
