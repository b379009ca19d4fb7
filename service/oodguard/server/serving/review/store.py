"""The kept images, in the state database, where every replica sees them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import sqlalchemy as sql
from numpy.typing import NDArray

from oodguard.errors import NotFoundError
from oodguard.server.state.database import Database
from oodguard.server.state.tables import kept_images

EMBEDDING_TYPE = "<f2"

_column = kept_images.c


@dataclass(frozen=True)
class KeptImage:
    """A labelled image with no `label` belongs to no class."""

    id: int
    pixel_digest: str
    seen_at: float
    name: str
    score: float
    predicted: int
    rejected: bool
    sampled: bool
    labelled: bool
    label: str | None


class ReviewStore:
    """Holds at most `size` sampled images and `size` other rejects, over all models together."""

    def __init__(self, database: Database, size: int) -> None:
        self._database, self.size = database, size

    def add(self, digest: str, rows: Sequence[dict[str, Any]]) -> None:
        mine_first = (_column.bundle_digest == digest).desc()
        # A full sample takes no newcomers, so its labelling can end. Rejects make way for newer
        # ones, the unlabelled first.
        keeping_orders = (
            (_column.sampled, [_column.id]),
            (~_column.sampled, [_column.labelled.desc(), _column.id.desc()]),
        )
        with self._database.transaction() as connection:
            connection.execute(kept_images.insert(), rows)
            for pool, order in keeping_orders:
                ranked = sql.select(_column.id).where(pool).order_by(mine_first, *order)
                surplus = ranked.offset(self.size)
                connection.execute(kept_images.delete().where(_column.id.in_(surplus)))

    def images(self, digest: str) -> list[KeptImage]:
        """List one model's images, oldest first."""
        query = _select(digest, *(field.name for field in fields(KeptImage)))
        return [KeptImage(**row._asdict()) for row in self._database.rows(query)]

    def reject_embeddings(self, digest: str) -> dict[int, NDArray[np.float16]]:
        rows = self._database.rows(_select(digest, "id", "embedding").where(_column.rejected))
        return {row.id: np.frombuffer(row.embedding, EMBEDDING_TYPE) for row in rows}

    def png(self, digest: str, image_id: int) -> bytes | None:
        rows = self._database.rows(_select(digest, "png").where(_column.id == image_id))
        return bytes(rows[0].png) if rows else None

    def label(self, digest: str, ids: Sequence[int], label: str | None) -> int:
        """Label those of the images that are still kept, and count them."""
        chosen = kept_images.update().where(_live(digest), _column.id.in_(ids))
        if not (count := self._change(chosen.values(labelled=True, label=label))):
            raise NotFoundError("None of these images is kept any longer.")
        return count

    def discard(self, *, sampled: bool) -> int:
        """Empty a whole pool: taking single images out of the sample would bias it."""
        return self._change(kept_images.delete().where(_column.sampled == sampled))

    def expire(self) -> None:
        expired = _column.expires_at <= time.time()
        # Looking first spares a read-only or busy store a write.
        if self._database.rows(sql.select(_column.id).where(expired).limit(1)):
            self._change(kept_images.delete().where(expired))

    def _change(self, statement: sql.Update | sql.Delete) -> int:
        with self._database.transaction() as connection:
            return connection.execute(statement).rowcount


def _live(digest: str) -> sql.ColumnElement[bool]:
    return (_column.bundle_digest == digest) & (_column.expires_at > time.time())


def _select(digest: str, *names: str) -> sql.Select[Any]:
    return sql.select(*(_column[name] for name in names)).where(_live(digest)).order_by(_column.id)
