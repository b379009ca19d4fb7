"""Which bundle the replicas should serve, as a log in the state store."""

from dataclasses import dataclass
from datetime import UTC, datetime

from oodguard.server.state.database import Database
from oodguard.server.state.tables import swaps

_NEWEST = swaps.select().order_by(swaps.c.number.desc()).limit(1)


@dataclass(frozen=True)
class Choice:
    """A folder in the models folder, or None for the BUNDLE that the server was started with."""

    folder: str | None
    digest: str


class SwapLog:
    """A swap holds among the replicas that were started with the same bundle."""

    def __init__(self, database: Database, started_digest: str) -> None:
        self._database = database
        self.started = Choice(None, started_digest)
        self._mine = _NEWEST.where(swaps.c.started_digest == started_digest)

    def wanted(self) -> Choice:
        rows = self._database.rows(self._mine)
        return Choice(rows[0].folder, rows[0].bundle_digest) if rows else self.started

    def override_others(self) -> None:
        """Note a start with a new BUNDLE, so that going back to the old one revives no swap."""
        rows = self._database.rows(_NEWEST)
        if rows and rows[0].started_digest != self.started.digest:
            self.record(self.started)

    def record(self, choice: Choice) -> None:
        row = swaps.insert().values(
            created_at=datetime.now(UTC).isoformat(),
            started_digest=self.started.digest,
            folder=choice.folder,
            bundle_digest=choice.digest,
        )
        while True:  # until no other replica takes the number first
            rows = self._database.rows(_NEWEST)
            if self._database.insert(row.values(number=rows[0].number + 1 if rows else 1)):
                return
