"""The model in service, and its replacement while requests are under way."""

import logging
import threading
import time
from dataclasses import dataclass

import numpy as np

from oodguard.bundle import Bundle
from oodguard.errors import BundleError, ConflictError, OodguardError, StateError
from oodguard.guard import Guard
from oodguard.server.monitoring.logs import log
from oodguard.server.monitoring.metrics import Metrics
from oodguard.server.serving.dispatch import Dispatcher
from oodguard.server.serving.models_folder import open_named
from oodguard.server.serving.thresholds import LiveThreshold
from oodguard.server.serving.traffic import Traffic
from oodguard.server.settings import Settings
from oodguard.server.state.database import Database, in_turn
from oodguard.server.state.revisions import Revision
from oodguard.server.state.swaps import Choice, SwapLog

RETRY_SECONDS = 5


@dataclass(frozen=True)
class Served:
    """A model with all that belongs to it. A request keeps one from start to end."""

    guard: Guard
    threshold: LiveThreshold
    traffic: Traffic
    dispatcher: Dispatcher

    @property
    def revision(self) -> Revision:
        return self.threshold.current


class Deployment:
    """`ready` once the store has been read; `problem` says why a swap could not be followed."""

    def __init__(self, settings: Settings, database: Database, metrics: Metrics) -> None:
        self._settings, self._database, self._metrics = settings, database, metrics
        self.started = Bundle.open(settings.bundle)
        self._swaps = SwapLog(database, self.started.digest)
        self._swapping = threading.Lock()
        self.ready = False
        self.problem: str | None = None
        self._failed: tuple[Choice, float] | None = None
        self.current = self._serve(self.started)
        try:
            self.follow()
        except StateError:
            if not database.remote:  # no waiting will mend a local file
                raise

    def follow(self) -> None:
        """Serve what the store names. If that cannot be loaded, keep the present model."""
        with in_turn(self._swapping):
            if not self.ready:
                self._swaps.override_others()
            wanted = self._swaps.wanted()
            if wanted.digest == self.current.guard.bundle.digest:
                self.problem = None
            elif not self._just_failed(wanted):
                self._switch_to(wanted)
            if not self.ready:
                self.current.threshold.refresh()
                self.ready = True

    def agreed(self) -> Served:
        """Return the model that all replicas serve, so that no change lands on a retired one."""
        self.follow()
        if self.problem:
            raise ConflictError(f"Nothing was changed. {self.problem}")
        return self.current

    def swap(self, folder: str | None, *, dry_run: bool) -> tuple[Served, Served]:
        """Verify and warm a bundle, store the choice, then serve it. Return the old and the new."""
        with in_turn(self._swapping):
            before, after = self.current, self._load(folder)
            if not dry_run:
                self._swaps.record(Choice(folder, after.guard.bundle.digest))
                self._install(after)
            return before, after

    def _just_failed(self, wanted: Choice) -> bool:
        choice, at = self._failed or (None, 0.0)
        return choice == wanted and time.monotonic() < at + RETRY_SECONDS

    def _switch_to(self, wanted: Choice) -> None:
        try:
            self._install(self._load(wanted.folder, wanted.digest))
        except BundleError as error:
            problem = f"This replica cannot load the swapped-in model: {error}"
            if problem != self.problem:
                log(problem, logging.ERROR, serving=self.current.guard.manifest.name)
            self.problem, self._failed = problem, (wanted, time.monotonic())

    def _install(self, served: Served) -> None:
        self.current, self.problem, self._failed = served, None, None
        log("model swapped", model=served.guard.manifest.name, digest=served.guard.bundle.digest)

    def _load(self, folder: str | None, digest: str | None = None) -> Served:
        try:
            bundle = self.started if folder is None else open_named(self._settings.models, folder)
            if digest not in (None, bundle.digest):
                raise BundleError(f"{folder} has changed since it was swapped in; swap it again.")
            served = self._serve(bundle)
            _try_out(served.guard)
        except Exception as error:  # whatever is wrong with it, the old model must go on
            cause = error if isinstance(error, OodguardError) else f"It does not load: {error!r}."
            raise BundleError(str(cause)) from error
        served.threshold.refresh()
        return served

    def _serve(self, bundle: Bundle) -> Served:
        guard = Guard(bundle, self._settings.device, self._metrics)
        return Served(guard, LiveThreshold(self._database, bundle), Traffic(), Dispatcher(guard))


def _try_out(guard: Guard) -> None:
    spec = guard.manifest.input
    noise = np.random.default_rng(0).integers(256, size=(2, spec.height, spec.width, 3))
    logits, scores = guard.engine.run(noise.astype(np.uint8))
    if scores.shape != (2,) or not (np.isfinite(scores).all() and np.isfinite(logits).all()):
        raise BundleError("The model's graph does not give one finite score for each image.")
