"""The live γ of one bundle: every change is stored first, then takes effect in one step."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from oodguard.bundle import Bundle
from oodguard.calibration import Calibration
from oodguard.errors import ConflictError, InvalidValueError
from oodguard.guard import BUNDLE_REVISION
from oodguard.server.protocol.schemas import ChangeRequest
from oodguard.server.state.database import Database, in_turn
from oodguard.server.state.revisions import Revision, ThresholdStore

ROLLBACK_TO = "rollback to "

Derive = Callable[[Revision], tuple[Calibration, list[int] | None]]


@dataclass(frozen=True)
class Change:
    before: Revision
    after: Revision


class LiveThreshold:
    """Read `current` once per request: a revision is immutable, so its parts always agree.

    It is the bundle's own until the first `refresh`.
    """

    def __init__(self, database: Database, bundle: Bundle, history: str) -> None:
        self.store = ThresholdStore(database, history, bundle.calibration)
        self._changing = threading.Lock()
        self._is_supposed = False
        counts = bundle.manifest.calibration.class_counts
        self.current = self._own = Revision(BUNDLE_REVISION, bundle.calibration, counts, "bundle")

    def refresh(self) -> None:
        """Take up what another replica has stored."""
        with in_turn(self._changing):
            self._refresh()

    def change(self, derive: Derive, source: str, asked: ChangeRequest) -> Change:
        """Derive the next revision's γ and class counts from the latest stored revision."""
        with in_turn(self._changing):
            while True:  # until no other process on this store takes the number first
                before = self._refresh()
                if asked.expected_revision not in (None, before.number):
                    raise ConflictError(
                        f"Nothing was changed: revision {before.number} is live, not the expected "
                        f"{asked.expected_revision}."
                    )
                if asked.dry_run:
                    return Change(before, Revision(before.number, *derive(before), source))
                after = _ready(Revision(before.number + 1, *derive(before), source))
                if self.store.add(after):
                    self.current = after
                    return Change(before, after)

    def roll_back(self, number: int, asked: ChangeRequest) -> Change:
        earlier = self.store.get(number)
        if earlier is None:
            raise InvalidValueError(
                f"There is no revision {number}; the latest is {self.current.number}."
            )
        restored = earlier.calibration, earlier.class_counts
        return self.change(lambda _: restored, f"{ROLLBACK_TO}{number}", asked)

    def suppose(self, revision: Revision) -> None:
        """Go on from a dry run's result, not from the store: for a model that will not serve."""
        self.current, self._is_supposed = revision, True

    def _refresh(self) -> Revision:
        if not self._is_supposed and not self.store.is_latest(self.current):
            while (latest := self.store.latest()) is None:
                self.store.add(self._own)
            self.current = _ready(latest)
        return self.current


def _ready(revision: Revision) -> Revision:
    """Load its taught score now, so that no verdict waits for the state store."""
    if taught := revision.calibration.taught:
        _ = taught.score.directions
    return revision
