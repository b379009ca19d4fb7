"""The live γ of one bundle: every change is stored first, then takes effect in one step."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from oodguard.bundle import Bundle
from oodguard.calibration import Calibration
from oodguard.errors import InvalidValueError
from oodguard.guard import BUNDLE_REVISION
from oodguard.server.store import Revision, ThresholdStore


@dataclass(frozen=True)
class Change:
    before: Revision
    after: Revision


class LiveThreshold:
    """Read `current` once per request: a revision is immutable, so its parts always agree."""

    def __init__(self, store: ThresholdStore, bundle: Bundle) -> None:
        self._store, self._digest = store, bundle.digest
        self._changing = threading.Lock()
        self.current = Revision.now(BUNDLE_REVISION, bundle.calibration, "bundle")
        if store.latest(self._digest) is None:
            store.add(self._digest, self.current)
        self._refresh()

    def change(
        self, derive: Callable[[Calibration], Calibration], source: str, *, dry_run: bool
    ) -> Change:
        """Derive the next revision from the latest stored one."""
        with self._changing:
            while True:  # until no other process on this store takes the number first
                before = self._refresh()
                number = before.number if dry_run else before.number + 1
                after = Revision.now(number, derive(before.calibration), source)
                if dry_run:
                    return Change(before, after)
                if self._store.add(self._digest, after):
                    self.current = after
                    return Change(before, after)

    def roll_back(self, number: int, *, dry_run: bool) -> Change:
        earlier = self._store.get(self._digest, number)
        if earlier is None:
            raise InvalidValueError(
                f"There is no revision {number}; the latest is {self.current.number}."
            )
        return self.change(lambda _: earlier.calibration, f"rollback to {number}", dry_run=dry_run)

    def history(self) -> list[Revision]:
        return self._store.history(self._digest)

    def _refresh(self) -> Revision:
        self.current = self._store.latest(self._digest) or self.current
        return self.current
