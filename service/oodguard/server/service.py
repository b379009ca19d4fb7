"""What the routes share: the guard, its live γ, the budgets and the metrics."""

import asyncio
import secrets
from collections.abc import Sequence

from starlette.requests import Request

from oodguard.bundle import Bundle
from oodguard.errors import ImageError, OodguardError, ScoreError, UnauthorizedError
from oodguard.guard import Guard, Verdict
from oodguard.server.budget import Budget
from oodguard.server.metrics import Metrics
from oodguard.server.settings import Settings
from oodguard.server.store import ThresholdStore
from oodguard.server.thresholds import LiveThreshold
from oodguard.server.token import ensure_token


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.guard = Guard(Bundle.open(settings.bundle), settings.device, self.metrics)
        self.threshold = LiveThreshold(ThresholdStore(settings.state_folder), self.guard.bundle)
        configured = settings.admin_token
        token = configured.get_secret_value() if configured else ensure_token(settings.state_folder)
        self._token = token.encode()
        self.queue = Budget(settings.max_queue, "The queue of images is full; retry shortly.")
        self.uploads = Budget(
            settings.upload_budget_mb * 1_000_000, "Too many uploads are waiting; retry shortly."
        )
        self.max_batch = min(settings.max_batch, settings.max_queue)
        self._publish_gauges()

    async def judge(self, images: Sequence[bytes], top_k: int) -> list[Verdict | OodguardError]:
        """Judge images at one revision of γ. A bad image gives its error in its place."""
        with self.queue.account() as take:
            take(len(images))
            futures = [asyncio.wrap_future(self.guard.batcher.submit(image)) for image in images]
            results = await asyncio.gather(*futures, return_exceptions=True)
        revision = self.threshold.current
        outcomes: list[Verdict | OodguardError] = []
        for result in results:
            if isinstance(result, ImageError | ScoreError):
                outcomes.append(result)
            elif isinstance(result, BaseException):
                raise result
            else:
                verdict = self.guard.judge(result, revision.calibration, revision.number, top_k)
                self.metrics.verdict(verdict)
                outcomes.append(verdict)
        return outcomes

    def check_token(self, given: str | None) -> None:
        if given is None:
            raise UnauthorizedError("This route needs the header `Authorization: Bearer <token>`.")
        if not secrets.compare_digest(given.encode(), self._token):
            raise UnauthorizedError("The admin token is wrong.")

    def _publish_gauges(self) -> None:
        guard, gauge, live = self.guard, self.metrics.gauge, self.threshold
        self.metrics.model.info(
            {
                "model": guard.manifest.name,
                "method": guard.manifest.method,
                "digest": guard.bundle.digest,
                "device": guard.engine.device,
            }
        )
        gauge("threshold", "The live γ.", lambda: live.current.calibration.threshold)
        gauge("threshold_revision", "The revision of γ.", lambda: live.current.number)
        gauge(
            "target_reject_rate",
            "The share of in-distribution images that γ is meant to reject.",
            lambda: live.current.calibration.reject_rate,
        )
        gauge("queue_depth", "Images waiting or at work.", lambda: self.queue.used)
        gauge("queue_capacity", "The depth at which requests get 503.", lambda: self.queue.capacity)
        gauge("upload_bytes", "Bytes of uploads held in memory.", lambda: self.uploads.used)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
