"""What the server tells Prometheus."""

from collections.abc import Awaitable, Callable
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    Metric,
    ProcessCollector,
    generate_latest,
)

from oodguard.errors import OverloadedError, ScoreError, ServerError
from oodguard.guard import Guard, Verdict
from oodguard.server.monitoring.totals import Totals

SECONDS = (
    *(0.00025, 0.0005, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03),
    *(0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30),
)
P_VALUES = (0.001, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
BATCH_SIZES = (1, 2, 4, 8, 16, 32)


@cache
def _series[Labelled: (Counter, Histogram)](metric: Labelled, *labels: object) -> Labelled:
    """The library checks the labels, under a lock, at every look-up."""
    return metric.labels(*labels)


class Metrics:
    """Labels take a fixed set of values; nothing that a client sends becomes one."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._model = Info("oodguard_model", "The bundle and its device.", registry=self.registry)
        self._predictions = self._counter("predictions", "Images judged.", "verdict")
        self._uncertain = self._counter("uncertain", "Accepted images that are uncertain.")
        self._requests = self._counter("requests", "HTTP requests.", "route", "status")
        self._errors = self._counter("errors", "Failed requests and batch items.", "code")
        self._durations = self._histogram(
            "request_duration_seconds", "From a request's headers to its answer.", SECONDS, "route"
        )
        self._stages = self._histogram("stage_duration_seconds", "Time by stage.", SECONDS, "stage")
        self._batches = self._histogram("batch_size", "Images in a run of the graph.", BATCH_SIZES)
        self._p_values = self._histogram("p_value", "Uniform on in-distribution images.", P_VALUES)
        self.worker_restarts = self._counter("worker_restarts", "Workers that ended early.")
        self._gauges: dict[str, Gauge] = {}
        self.of_workers: Callable[[], Awaitable[list[Metric]]] | None = None
        for verdict in ("accepted", "rejected"):
            self._predictions.labels(verdict)
        # A counter that first appears above zero hides its first rise from the alert rules.
        for fault in (ServerError, ScoreError, OverloadedError):
            self._errors.labels(fault.code)

    def gauge(self, name: str, meaning: str, read: Callable[[], float], **labels: str) -> None:
        if name not in self._gauges:
            self._gauges[name] = Gauge(f"oodguard_{name}", meaning, labels, registry=self.registry)
        gauge = self._gauges[name]
        (gauge.labels(**labels) if labels else gauge).set_function(read)

    def workers(self, count: Callable[[], int]) -> None:
        self.gauge("workers", "Processes that take requests.", count)

    async def exposition(self, guard: Guard) -> bytes:
        self._model.info(
            {
                "model": guard.manifest.name,
                "method": guard.manifest.method,
                "digest": guard.bundle.digest,
                "device": guard.engine.device,
            }
        )
        if self.of_workers is None:
            return generate_latest(self.registry)
        others = await self.of_workers()
        return generate_latest(Totals([*self.registry.collect(), *others]))

    def stage(self, name: str, seconds: float) -> None:
        _series(self._stages, name).observe(seconds)

    def batch(self, size: int) -> None:
        self._batches.observe(size)

    def verdict(self, verdict: Verdict) -> None:
        _series(self._predictions, "rejected" if verdict.rejected else "accepted").inc()
        if verdict.uncertain and not verdict.rejected:
            self._uncertain.inc()
        self._p_values.observe(verdict.p_value)

    def error(self, code: str) -> None:
        self._errors.labels(code).inc()

    def request(self, route: str, status: int, seconds: float) -> None:
        _series(self._requests, route, status).inc()
        _series(self._durations, route).observe(seconds)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"oodguard_{name}", meaning, labels, registry=self.registry)

    def _histogram(
        self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(
            f"oodguard_{name}", meaning, labels, buckets=buckets, registry=self.registry
        )
