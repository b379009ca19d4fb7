"""What the routes that judge images need, in the main process or in a worker."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from starlette.requests import Request

from oodguard.errors import OodguardError
from oodguard.guard import Verdict
from oodguard.server.monitoring.metrics import Metrics
from oodguard.server.protocol.access import Access
from oodguard.server.protocol.budget import Budget
from oodguard.server.protocol.uploads import MAX_REQUEST_BYTES, Body, NamedFile, read_body
from oodguard.server.settings import Settings

ANY_MODEL = "oodguard"


class Predictor(ABC):
    def __init__(self, settings: Settings, metrics: Metrics, access: Access) -> None:
        self.settings, self.metrics, self.access = settings, metrics, access
        self.queue = Budget(settings.max_queue, "The queue of images is full; retry shortly.")
        self.uploads = Budget(
            settings.upload_budget_mb * 1_000_000, "Too many uploads are waiting; retry shortly."
        )
        self.max_batch = min(settings.max_batch, settings.max_queue)
        self.stopping = False

    def admit(self, request: Request) -> None:
        """Refuse a request for predictions before paying for its upload."""
        if self.access.needs_key:
            self.access.check_key(request.headers)
        self.queue.check(1)

    def body(
        self, request: Request, *, max_bytes: int = MAX_REQUEST_BYTES, max_files: int = 0
    ) -> AbstractAsyncContextManager[Body]:
        patience = self.settings.idle_seconds
        return read_body(request, self.uploads, max_bytes, max_files, patience)

    @abstractmethod
    async def predict(
        self, files: Sequence[NamedFile], top_k: int
    ) -> list[Verdict | OodguardError]:
        """Judge images with one model at one γ. A bad image gives its error in its place."""

    @abstractmethod
    async def model_names(self, asked: str) -> set[str]:
        """The names of the live model and the starting one, or just `asked` if it is always valid.

        The starting bundle's name outlives a swap, or the swap would break every client.
        """
