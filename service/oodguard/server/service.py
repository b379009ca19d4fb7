"""What the routes share: the model in service, the state, the budgets and the metrics."""

from collections.abc import Sequence
from functools import partial

from starlette.requests import Request

from oodguard.bundle import Bundle
from oodguard.errors import ImageError, OodguardError, ScoreError
from oodguard.guard import Decision, Guard, Verdict, decide, verdict_of
from oodguard.runtime.batcher import Scored
from oodguard.server.monitoring.metrics import Metrics
from oodguard.server.protocol.access import Access
from oodguard.server.protocol.middleware import without_frames
from oodguard.server.protocol.uploads import NamedFile
from oodguard.server.serving.deployment import Deployment, Served
from oodguard.server.serving.examples import ExampleIndex
from oodguard.server.serving.periodic import PeriodicTask
from oodguard.server.serving.predictor import Predictor
from oodguard.server.serving.review.collector import Collector
from oodguard.server.serving.review.queue import Arrival
from oodguard.server.serving.review.store import ReviewStore
from oodguard.server.serving.traffic import RECENT_IMAGES, SIGNALS
from oodguard.server.settings import Settings
from oodguard.server.state.database import Database
from oodguard.server.state.revisions import Revision

POLL_SECONDS = 0.4


class Service(Predictor):
    def __init__(self, settings: Settings) -> None:
        metrics = Metrics()
        # First, so that a bad bundle or device leaves the state untouched.
        guard = Guard(Bundle.open(settings.bundle), settings.device, metrics)
        self.database = Database(settings.state_place)
        super().__init__(settings, metrics, Access(settings))
        self.deployment = deployment = Deployment(guard, settings, self.database, self.metrics)
        self.kept = ReviewStore(self.database, settings.review_size, settings.review_queue_size)
        self.collector = Collector(self.kept, settings) if settings.review else None
        self._reading = PeriodicTask("reading γ", POLL_SECONDS, self._read_threshold)
        self.tasks = [
            self._reading,
            PeriodicTask("following swaps", POLL_SECONDS, deployment.follow),
            PeriodicTask("watching for drift", POLL_SECONDS, self._watch_drift),
            # Even without --review: images kept by an earlier run must still expire.
            PeriodicTask("deleting expired images", 5, self.kept.expire),
        ]
        if self.collector:
            self.tasks.append(PeriodicTask("keeping images for review", 1, self.collector.write))
        self.examples: ExampleIndex | None = None
        if settings.examples:
            self.examples = ExampleIndex(
                settings.examples, deployment, lambda: self.queue.used > 0, lambda: self.stopping
            )
            self.tasks.append(PeriodicTask("indexing examples", POLL_SECONDS, self.examples.follow))
        self._publish_gauges()

    @property
    def served(self) -> Served:
        self.deployment.check_ready()
        return self.deployment.current

    async def model_names(self, asked: str) -> set[str]:
        return {self.deployment.started.manifest.name, self.served.guard.manifest.name}

    async def predict(
        self, files: Sequence[NamedFile], top_k: int
    ) -> list[Verdict | OodguardError]:
        served = self.served
        model = served.guard.manifest
        with self.queue.account() as take:
            take(len(files))
            waiters = [served.dispatcher.score(file.content) for file in files]
            results = [await waiter for waiter in waiters]
        revision = served.revision
        outcomes: list[Verdict | OodguardError] = []
        for file, result in zip(files, results, strict=True):
            if isinstance(result, ImageError | ScoreError):
                outcomes.append(without_frames(result))
            elif isinstance(result, BaseException):
                raise result
            else:
                decision = self.decide(served, revision, file.name, result)
                verdict = verdict_of(decision, result.logits, model.name, model.classes, top_k)
                self.metrics.verdict(verdict)
                outcomes.append(verdict)
        return outcomes

    def decide(self, served: Served, revision: Revision, name: str, scored: Scored) -> Decision:
        """Apply γ to an image, and show it to the drift alarms and the review."""
        calibration = revision.calibration
        decision = decide(scored, calibration, revision.number)
        served.traffic.add(decision.ood_score, scored.predicted, calibration)
        if self.collector:
            rate = calibration.reject_rate
            self.collector.offer(Arrival(served.guard.bundle, name, scored, decision, rate))
        return decision

    def _read_threshold(self) -> None:
        if self.deployment.ready:
            self.deployment.current.threshold.refresh()

    def _watch_drift(self) -> None:
        served = self.deployment.current
        served.traffic.watch(served.revision)

    def _drift(self, signal: str, reading: str) -> float:
        return float(getattr(self.deployment.current.traffic.alarms.get(signal), reading, 0))

    def _publish_gauges(self) -> None:
        gauge, live = self.metrics.gauge, self.deployment
        gauge("threshold", "The live γ.", lambda: live.current.revision.calibration.threshold)
        gauge("threshold_revision", "The revision of γ.", lambda: live.current.revision.number)
        gauge(
            "target_reject_rate",
            "The share of in-distribution images that γ is meant to reject.",
            lambda: live.current.revision.calibration.reject_rate,
        )
        gauge(
            "recent_ood_rate",
            f"The share of the last {RECENT_IMAGES} images that the live γ rejects.",
            lambda: live.current.traffic.ood_rate(live.current.revision.calibration.threshold),
        )
        gauge(
            "state_up",
            "1 if the state store answered its last poll.",
            lambda: self._reading.working and (live.ready or live.problem is not None),
        )
        gauge("model_in_sync", "0 if a swap could not be followed.", lambda: not live.problem)
        for signal in SIGNALS:
            read = partial(self._drift, signal)
            gauge("drift_alarm", "1 while traffic drifts.", partial(read, "ringing"), signal=signal)
            gauge("drift_evidence", "It alarms at 1.", partial(read, "evidence"), signal=signal)
        gauge("queue_depth", "Images waiting or at work.", lambda: self.queue.used)
        gauge("queue_capacity", "The depth at which requests get 503.", lambda: self.queue.capacity)
        gauge("upload_bytes", "Bytes of uploads held in memory.", lambda: self.uploads.used)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def predictor_of(request: Request) -> Predictor:
    """For the routes that also run in a worker, which has no more of the service than this."""
    predictor: Predictor = request.app.state.service
    return predictor
