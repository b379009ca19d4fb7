"""The model in service, and its replacement while requests are under way."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from oodguard.bundle import Bundle
from oodguard.errors import BundleError, ConflictError, OodguardError, StateError, UnavailableError
from oodguard.guard import Guard
from oodguard.server.monitoring.logs import log
from oodguard.server.monitoring.metrics import Metrics
from oodguard.server.serving.dispatch import Dispatcher
from oodguard.server.serving.lessons import LiveLessons
from oodguard.server.serving.models_folder import open_named, open_swapped
from oodguard.server.serving.thresholds import LiveThreshold
from oodguard.server.serving.traffic import Traffic
from oodguard.server.settings import Settings
from oodguard.server.state.database import Database, in_turn
from oodguard.server.state.examples import ExampleStore
from oodguard.server.state.histories import Histories
from oodguard.server.state.revisions import Revision
from oodguard.server.state.shipped_copy import ShippedCopy
from oodguard.server.state.swaps import Choice, SwapLog

RETRY_SECONDS = 5


@dataclass(frozen=True)
class Served:
    """A model with all that belongs to it. A request keeps one from start to end."""

    guard: Guard
    threshold: LiveThreshold
    traffic: Traffic
    dispatcher: Dispatcher
    lessons: LiveLessons

    @property
    def revision(self) -> Revision:
        return self.threshold.current


class Deployment:
    """`ready` once it serves what the store names; `problem` says why a swap was not followed.

    The starting model stays loaded, so that an undo does not depend on its folder.
    """

    def __init__(
        self, started: Guard, settings: Settings, database: Database, metrics: Metrics
    ) -> None:
        self._settings, self._database, self._metrics = settings, database, metrics
        self.started, bundle = started, started.bundle
        # A shipped bundle is given by its name, and found elsewhere.
        shipped = None if bundle.path == Path(settings.bundle) else settings.bundle
        self._swaps = SwapLog(database, bundle.digest, shipped)
        self._copy = ShippedCopy(database, shipped) if shipped else None
        self._extracted: TemporaryDirectory[str] | None = None
        self._histories = Histories(
            database, shipped or bundle.digest, separate=settings.state_is_default
        )
        # Two locks, since preparing can take minutes, and following must go on meanwhile.
        self._preparing, self._swapping = threading.Lock(), threading.Lock()
        self.ready = False
        self.problem: str | None = None
        self._failed: tuple[Choice, float] | None = None
        self.current = self._served(started, bundle.digest)
        try:
            self.follow()
        except StateError:
            if not database.remote:  # no waiting will mend a local file
                raise

    def check_ready(self) -> None:
        if self.ready:
            return
        if self.problem:
            raise UnavailableError(self.problem)
        raise StateError(
            "This replica has not yet read γ from its state store; its log has the cause."
        )

    def follow(self) -> None:
        """Serve what the store names. If that cannot be loaded, keep the present model."""
        with in_turn(self._swapping):
            wanted = self._wanted()
            if self.ready and wanted.digest == self.current.guard.bundle.digest:
                self.problem = self._failed = None
            elif not self._just_failed(wanted):
                self._switch_to(wanted)

    def agreed(self) -> Served:
        """Return the model that all replicas serve, so that no change lands on a retired one."""
        self.follow()
        if self.problem:
            raise ConflictError(f"Nothing was changed. {self.problem}")
        served = self.current
        if self._copy and served.guard is self.started:
            self._copy.save(self.started.bundle)
        return served

    def swap[Prepared](
        self, folder: str | None, prepare: Callable[[Served, Served], Prepared], *, dry_run: bool
    ) -> Prepared:
        """Verify and warm a bundle, store the choice, then serve it.

        `prepare` gets the old model and the new before the choice is stored, and may refuse it.
        """
        with in_turn(self._preparing):
            models = self._settings.models
            guard = self.started if folder is None else self._load(open_named(models, folder))
            after = self._at_stored_threshold(guard, dry_run=dry_run)
            self.follow()  # Another replica may have just swapped or recalibrated.
            before = self.current
            if self.ready:
                before.threshold.refresh()
            # A replica that could not follow the last swap does not know the live lessons.
            if carries := self.ready and not self.problem:
                after.lessons.take_over(before.lessons, dry_run=dry_run)
            prepared = prepare(before, after)
            if not dry_run:
                with in_turn(self._swapping):
                    if folder is None and self._copy:
                        self._copy.discard_unless(guard.bundle.digest)
                        if after.revision.number > 1:  # `prepare` may have set its γ.
                            self._copy.save(guard.bundle)
                    self._swaps.record(Choice(folder, guard.bundle.digest, _storable(models)))
                    self._install(after)
                if carries:  # Another replica may have taught one meanwhile.
                    with suppress(OodguardError):
                        after.lessons.take_over(before.lessons, dry_run=False)
            return prepared

    def _wanted(self) -> Choice:
        """The last swap; else a shipped model's earlier release, if its γ was set; else BUNDLE."""
        if swap := self._swaps.in_force():
            return swap
        started, copied = self.started.bundle.digest, self._copy.digest() if self._copy else None
        if copied and copied != started and self._histories.is_recalibrated(copied):
            return Choice(None, copied)
        return Choice(None, started)

    def _just_failed(self, wanted: Choice) -> bool:
        choice, at = self._failed or (None, 0.0)
        return choice == wanted and time.monotonic() < at + RETRY_SECONDS

    def _switch_to(self, wanted: Choice) -> None:
        is_started = wanted.digest == self.started.bundle.digest
        try:
            guard = self.started if is_started else self._load(self._open(wanted))
        except BundleError as error:
            problem = (
                f"This replica cannot load the swapped-in model: {error} Restore that bundle, "
                "or swap again; `oodguard swap --undo` returns to BUNDLE."
            )
            if problem != self.problem:
                log(problem, logging.ERROR)
            self.problem, self._failed = problem, (wanted, time.monotonic())
            return
        self._install(self._at_stored_threshold(guard))
        if self._copy and is_started and self.current.revision.number > 1:
            with suppress(StateError):  # A store that cannot be written can still be served.
                self._copy.save(guard.bundle)

    def _open(self, wanted: Choice) -> Bundle:
        if wanted.folder is not None or self._copy is None:
            return open_swapped(self._settings.models, wanted)
        log(
            "The shipped model has changed. Its earlier release is served, since you set its γ; "
            "`oodguard swap --undo` moves to the new one.",
            logging.WARNING,
        )
        try:
            self._extracted = TemporaryDirectory(prefix="oodguard-")
            return self._copy.extract(Path(self._extracted.name))
        except OSError as error:
            raise BundleError(f"Its stored copy cannot be unpacked: {error}.") from error

    def _install(self, served: Served) -> None:
        guard, earlier = served.guard, self.current.guard
        self.current, self.problem, self._failed, self.ready = served, None, None, True
        if guard is not earlier:
            log("model swapped", model=guard.manifest.name, digest=guard.bundle.digest)

    def _load(self, bundle: Bundle) -> Guard:
        try:
            guard = Guard(bundle, self._settings.device, self._metrics)
            _try_out(guard)
        except Exception as error:  # whatever is wrong with it, the old model must go on
            cause = error if isinstance(error, OodguardError) else f"It does not load: {error!r}."
            raise BundleError(str(cause)) from error
        return guard

    def _at_stored_threshold(self, guard: Guard, *, dry_run: bool = False) -> Served:
        history_of = self._histories.find if dry_run else self._histories.claim
        served = self._served(guard, history_of(guard.bundle.digest))
        served.threshold.refresh()
        return served

    def _served(self, guard: Guard, history: str) -> Served:
        threshold = LiveThreshold(self._database, guard.bundle, history)
        lessons = LiveLessons(guard, threshold, ExampleStore(self._database))
        return Served(guard, threshold, Traffic(), Dispatcher(guard), lessons)


def _storable(folder: Path) -> str | None:
    """The absolute path, unless it has bytes that a database's text cannot hold."""
    path = str(folder.absolute())
    return path if path.isprintable() else None


def _try_out(guard: Guard) -> None:
    spec = guard.manifest.input
    noise = np.random.default_rng(0).integers(256, size=(2, spec.height, spec.width, 3))
    logits, scores = guard.engine.run(noise.astype(np.uint8))
    if scores.shape != (2,) or not (np.isfinite(scores).all() and np.isfinite(logits).all()):
        raise BundleError("The model's graph does not give one finite score for each image.")
