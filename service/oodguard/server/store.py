"""γ's history in a database, keyed by the bundle's digest. Rows are only ever added."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
import sqlalchemy as sql

from oodguard.calibration import Calibration
from oodguard.errors import StateError

STATE_VERSION = 1
DATABASE_FILE = "state.sqlite3"
SCORE_TYPE = "<f8"

_schema = sql.MetaData()
_versions = sql.Table(
    "state_version", _schema, sql.Column("version", sql.Integer, primary_key=True)
)
_revisions = sql.Table(
    "revisions",
    _schema,
    sql.Column("bundle_digest", sql.String(64), primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("created_at", sql.String(40), nullable=False),
    sql.Column("source", sql.String(40), nullable=False),
    sql.Column("threshold", sql.Double, nullable=False),
    sql.Column("reject_rate", sql.Double, nullable=False),
    sql.Column("confidence", sql.Double),
    sql.Column("by_hand", sql.Boolean, nullable=False),
    sql.Column("scores", sql.LargeBinary, nullable=False),
)


@dataclass(frozen=True)
class Revision:
    number: int
    calibration: Calibration
    source: str
    created_at: datetime

    @classmethod
    def now(cls, number: int, calibration: Calibration, source: str) -> Self:
        return cls(number, calibration, source, datetime.now(UTC))


class ThresholdStore:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StateError(f"The state folder cannot be made: {error}.") from error
        self._place = folder / DATABASE_FILE
        self._engine = sql.create_engine(sql.URL.create("sqlite", database=str(self._place)))
        sql.event.listen(self._engine, "connect", _make_commits_durable)
        self._prepare()

    def add(self, digest: str, revision: Revision) -> bool:
        """Commit `revision` durably, or return False if its number is already taken."""
        calibration = revision.calibration
        row = _revisions.insert().values(
            bundle_digest=digest,
            number=revision.number,
            created_at=revision.created_at.isoformat(),
            source=revision.source,
            threshold=calibration.threshold,
            reject_rate=calibration.reject_rate,
            confidence=calibration.confidence,
            by_hand=calibration.by_hand,
            scores=calibration.scores.astype(SCORE_TYPE).tobytes(),
        )
        return self._insert(row)

    def latest(self, digest: str) -> Revision | None:
        return next(iter(self._select(_history_of(digest).limit(1))), None)

    def get(self, digest: str, number: int) -> Revision | None:
        query = _history_of(digest).where(_revisions.c.number == number)
        return next(iter(self._select(query)), None)

    def history(self, digest: str) -> list[Revision]:
        """Return all revisions, oldest first."""
        return self._select(_history_of(digest))[::-1]

    def _prepare(self) -> None:
        with self._transaction() as connection:
            for table in _schema.sorted_tables:
                connection.execute(sql.schema.CreateTable(table, if_not_exists=True))
            found = connection.scalar(sql.select(sql.func.max(_versions.c.version)))
        if found is None:
            self._insert(_versions.insert().values(version=STATE_VERSION))
        elif found > STATE_VERSION:
            raise StateError(
                f"{self._place} has state format {found}, and this oodguard reads format "
                f"{STATE_VERSION}: upgrade oodguard."
            )

    def _insert(self, row: sql.Insert) -> bool:
        try:
            with self._transaction() as connection:
                connection.execute(row)
        except sql.exc.IntegrityError:
            return False
        return True

    def _select(self, query: sql.Select[Any]) -> list[Revision]:
        with self._transaction() as connection:
            return [_to_revision(row) for row in connection.execute(query)]

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sql.exc.IntegrityError:
            raise
        except sql.exc.DBAPIError as error:
            raise StateError(f"The threshold store cannot be used: {error.orig}.") from error


def _make_commits_durable(connection: Any, _: object) -> None:
    # FULL leaves the journal's deletion, which is the commit, unsynced.
    connection.execute("PRAGMA synchronous = EXTRA")


def _history_of(digest: str) -> sql.Select[Any]:
    mine = _revisions.select().where(_revisions.c.bundle_digest == digest)
    return mine.order_by(_revisions.c.number.desc())


def _to_revision(row: sql.Row[Any]) -> Revision:
    scores = np.frombuffer(row.scores, SCORE_TYPE)
    calibration = Calibration(row.threshold, row.reject_rate, scores, row.confidence, row.by_hand)
    return Revision(row.number, calibration, row.source, datetime.fromisoformat(row.created_at))
