"""γ's history for one bundle, keyed by its digest. Rows are only ever added."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import sqlalchemy as sql

from oodguard.calibration import Calibration
from oodguard.calibration.error_bound import ANSWER, ErrorBound
from oodguard.calibration.packed import Packed
from oodguard.calibration.taught import Taught
from oodguard.errors import StateError
from oodguard.server.state.database import Database
from oodguard.server.state.tables import packed_arrays, revisions

SCORE_TYPE = "<f8"


@dataclass(frozen=True)
class Revision:
    """`class_counts` says how many of the calibration images were predicted as each class."""

    number: int
    calibration: Calibration
    class_counts: list[int] | None
    source: str
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))


class ThresholdStore:
    """`own` is the bundle's calibration."""

    def __init__(self, database: Database, digest: str, own: Calibration) -> None:
        self._database, self._digest, self._own = database, digest, own
        mine = revisions.select().where(revisions.c.bundle_digest == digest)
        self._newest_first = mine.order_by(revisions.c.number.desc())
        self._latest_time = self._newest_first.with_only_columns(revisions.c.created_at).limit(1)

    def add(self, revision: Revision) -> bool:
        """Commit `revision` durably, or return False if its number is already taken."""
        calibration, taught = revision.calibration, revision.calibration.taught
        row = revisions.insert().values(
            bundle_digest=self._digest,
            number=revision.number,
            created_at=revision.created_at.isoformat(),
            source=revision.source,
            threshold=calibration.threshold,
            reject_rate=calibration.reject_rate,
            confidence=calibration.confidence,
            by_hand=calibration.by_hand,
            class_counts=revision.class_counts,
            scores=calibration.scores.astype(SCORE_TYPE).tobytes(),
            group_count=calibration.groups,
            answers=calibration.errors.answers.tobytes(),
            max_error=calibration.errors.max_error,
            min_confidence=calibration.errors.min_confidence,
            lessons=taught.to_file() if taught else None,
            taught_score_key=self._save(taught.packed_score) if taught else None,
            embeddings_key=self._save(calibration.embeddings) if calibration.embeddings else None,
        )
        return self._database.insert(row)

    def is_latest(self, revision: Revision) -> bool:
        """A cheap poll. It goes by the time too, since a restored backup may reuse a number."""
        rows = self._database.rows(self._latest_time.add_columns(revisions.c.number))
        return [tuple(row) for row in rows] == [(revision.created_at.isoformat(), revision.number)]

    def latest(self) -> Revision | None:
        return next(iter(self._select(self._newest_first.limit(1))), None)

    def get(self, number: int) -> Revision | None:
        query = self._newest_first.where(revisions.c.number == number)
        return next(iter(self._select(query)), None)

    def history(self, last: int | None = None) -> list[Revision]:
        """Return all revisions, or the `last` ones, oldest first."""
        return self._select(self._newest_first.limit(last))[::-1]

    def _select(self, query: sql.Select[Any]) -> list[Revision]:
        return [self._to_revision(row) for row in self._database.rows(query)]

    def _to_revision(self, row: sql.Row[Any]) -> Revision:
        scores, answers = np.frombuffer(row.scores, SCORE_TYPE), row.answers
        if answers is None and np.array_equal(scores, self._own.scores):  # Format 1 kept none.
            answers = self._own.errors.answers.tobytes()
        calibration = Calibration(
            row.threshold,
            row.reject_rate,
            scores,
            row.confidence,
            row.by_hand,
            row.group_count,
            ErrorBound(
                np.frombuffer(answers or b"", ANSWER), row.max_error, row.min_confidence or 0
            ),
            Taught.from_file(row.lessons, self._packed(row.taught_score_key))
            if row.lessons
            else None,
            self._packed(row.embeddings_key) if row.embeddings_key else None,
        )
        created_at = datetime.fromisoformat(row.created_at)
        return Revision(row.number, calibration, row.class_counts, row.source, created_at)

    def _save(self, packed: Packed) -> str:
        """Commit arrays ahead of the first revision that names them."""
        key = packed_arrays.c.key
        if not self._database.rows(sql.select(key).where(key == packed.key)):
            row = packed_arrays.insert().values(key=packed.key, content=packed.read())
            self._database.insert(row)
        return packed.key

    def _packed(self, key: str) -> Packed:
        return Packed(key, partial(self._read, key))

    def _read(self, key: str) -> bytes:
        query = sql.select(packed_arrays.c.content).where(packed_arrays.c.key == key)
        for row in self._database.rows(query):
            return bytes(row.content)
        raise StateError(f"The state store has lost a row of {packed_arrays.name}: restore it.")
