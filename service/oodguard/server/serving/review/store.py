"""The kept images, in the state database, where every replica sees them.

A labelled image is deleted only when it expires or an operator asks for that. A photo can have
two rows, as when a kept reject is later drawn for the sample: its rows share one label.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import sqlalchemy as sql
from numpy.typing import NDArray

from oodguard.errors import ConflictError, NotFoundError
from oodguard.server.protocol.review_schemas import Reason
from oodguard.server.serving.review.labels import spelt_as
from oodguard.server.state.database import Database
from oodguard.server.state.tables import kept_images

EMBEDDING_TYPE = "<f2"
REVIEW_LOCK = 0x00D6A2E

Condition = sql.ColumnElement[bool]

_column = kept_images.c
_pooled_reject = _column.rejected & ~_column.sampled
_queued = _column.reason.is_not(None)


@dataclass(frozen=True)
class KeptImage:
    """A labelled image with no `label` belongs to no class."""

    id: int
    bundle_digest: str
    pixel_digest: str
    seen_at: float
    expires_at: float
    name: str
    score: float
    predicted: int
    rejected: bool
    sampled: bool
    labelled: bool
    label: str | None
    reason: Reason | None
    priority: float | None


def distinct(images: Iterable[KeptImage]) -> list[KeptImage]:
    """Keep one row of each photo: the first that has a label, or else the first."""
    chosen: dict[str, KeptImage] = {}
    for image in images:
        if image.labelled > chosen.setdefault(image.pixel_digest, image).labelled:
            chosen[image.pixel_digest] = image
    return list(chosen.values())


class ReviewStore:
    """Holds `size` sampled images, `size` other rejects, a queue, and labelled images beyond those.

    A queued image has a row of its own, which is never part of the sample.
    """

    def __init__(self, database: Database, size: int, queue_size: int) -> None:
        self._database, self.size = database, size
        queue_size = min(queue_size, size)
        half = queue_size // 2
        self.queue_room: dict[Reason, int] = {"cluster": half, "near_threshold": queue_size - half}

    def add(self, digest: str, rows: Sequence[dict[str, Any]]) -> int:
        """Store images, and count the model's rejects that were deleted for want of room."""
        names = ("pixel_digest", "sampled", "rejected", "reason", "labelled", "label")
        query = _select(_live(digest), *names)
        with self._changing() as connection:
            kept = connection.execute(query).all()
            labels = {each.pixel_digest: each.label for each in kept if each.labelled}
            in_sample = {each.pixel_digest for each in kept if each.sampled}
            in_rejects = {each.pixel_digest for each in kept if each.rejected}
            in_queue = {each.pixel_digest for each in kept if each.reason}
            newcomers = [
                {**row, "labelled": photo in labels, "label": labels.get(photo)}
                for row in rows
                # Another replica may have stored it since the caller looked.
                if (photo := row["pixel_digest"])
                not in (in_sample if row["sampled"] else in_queue if row["reason"] else in_rejects)
            ]
            if newcomers:
                connection.execute(kept_images.insert(), newcomers)
            return self._trim(connection, digest)

    def images(self, digest: str) -> list[KeptImage]:
        """List one model's images, oldest first."""
        return self._images(_live(digest))

    def hidden_images(self, digest: str) -> list[KeptImage]:
        """List every other model's images, oldest first."""
        return self._images(_unexpired() & (_column.bundle_digest != digest))

    def embeddings(self, digest: str) -> dict[int, NDArray[np.float16]]:
        """Of the rejected and the queued images."""
        wanted = _live(digest) & (_column.rejected | _queued)
        rows = self._database.rows(_select(wanted, "id", "embedding"))
        return {row.id: np.frombuffer(row.embedding, EMBEDDING_TYPE) for row in rows}

    def png(self, digest: str, image_id: int) -> bytes | None:
        rows = self._database.rows(_select(_live(digest) & (_column.id == image_id), "png"))
        return bytes(rows[0].png) if rows else None

    def label(
        self, digest: str, ids: Sequence[int], label: str | None, *, is_new: bool, replace: bool
    ) -> tuple[int, str | None]:
        """Label the images that are still kept. Return their number, and the spelling used."""
        with self._changing() as connection:
            chosen = _photos(connection, digest, ids, unlabelled_only=not replace)
            if label is not None and is_new:
                # Less the chosen ones, so that relabelling a whole class can respell it.
                others = _unexpired() & _column.label.is_not(None) & ~chosen
                label = spelt_as(label, connection.scalars(_select(others, "label")).all())
            return _update(connection, chosen, ids, labelled=True, label=label), label

    def unlabel(self, digest: str, ids: Sequence[int]) -> int:
        with self._changing() as connection:
            chosen = _photos(connection, digest, ids)
            count = _update(connection, chosen, ids, labelled=False, label=None)
            _delete_unlisted(connection)
            return count

    def discard_sample(self, digest: str) -> int:
        """Empty the sample whole: taking single images out would bias it."""
        with self._changing() as connection:
            count = _take_out_of_sample(connection, _live(digest))
            self._trim(connection, digest)
            return count

    def discard_rejects(self, digest: str, *, keep_labelled: bool) -> int:
        pool = _live(digest) & _pooled_reject
        with self._changing() as connection:
            return _delete(connection, pool & ~_column.labelled if keep_labelled else pool)

    def discard_queue(self, digest: str) -> int:
        with self._changing() as connection:
            return _delete(connection, _live(digest) & _queued & ~_column.labelled)

    def discard_labelled(self, digest: str, expected: int | None) -> int:
        """Delete the labelled images outside the sample, if `expected` are labelled in all."""
        labelled = _live(digest) & _column.labelled
        with self._changing() as connection:
            count = len(set(connection.scalars(_select(labelled, "pixel_digest"))))
            if expected not in (None, count):
                raise ConflictError(
                    f"Nothing was deleted: {count} images are labelled by now, not {expected}."
                )
            return _delete(connection, labelled & ~_column.sampled)

    def expire(self) -> None:
        # Looking first spares a read-only or busy store a write.
        if self._database.rows(_select(~_unexpired(), "id").limit(1)):
            with self._changing() as connection:
                _delete(connection, ~_unexpired())

    def _changing(self) -> AbstractContextManager[sql.Connection]:
        return self._database.exclusive_transaction(REVIEW_LOCK)

    def _images(self, where: Condition) -> list[KeptImage]:
        query = _select(where, *(field.name for field in fields(KeptImage)))
        return [KeptImage(**row._asdict()) for row in self._database.rows(query)]

    def _trim(self, connection: sql.Connection, digest: str) -> int:
        mine = _column.bundle_digest == digest

        def surplus(pool: Condition, size: int, *order: sql.ColumnElement[Any]) -> Condition:
            ranked = sql.select(_column.id).where(pool).order_by(mine.desc(), *order)
            return _column.id.in_(ranked.offset(size))

        for reason, room in self.queue_room.items():
            waiting = (_column.reason == reason) & ~_column.labelled
            _delete(connection, surplus(waiting, room, _column.priority.desc(), _column.id))
        # A full sample takes no newcomers, so its labelling can end. Going by id alone keeps what
        # is left of an earlier model's sample random.
        _take_out_of_sample(connection, surplus(_column.sampled, self.size, _column.id))
        pool = _pooled_reject & (mine | ~_column.labelled)
        oldest = surplus(pool, self.size, _column.labelled.desc(), _column.id.desc())
        oldest &= ~_column.labelled
        _delete(connection, oldest & ~mine)
        return _delete(connection, oldest)


def _photos(
    connection: sql.Connection, digest: str, ids: Sequence[int], *, unlabelled_only: bool = False
) -> Condition:
    """Match every row of the photos that have these ids."""
    query = _select(_live(digest) & _column.id.in_(ids), "pixel_digest", "labelled")
    if not (rows := connection.execute(query).all()):
        raise NotFoundError("None of these images is kept any longer.")
    photos = [row.pixel_digest for row in rows if not (unlabelled_only and row.labelled)]
    return _live(digest) & _column.pixel_digest.in_(photos)


def _update(
    connection: sql.Connection, where: Condition, ids: Sequence[int], **values: object
) -> int:
    """Change rows, and count those of `ids` among them."""
    changed = set(connection.scalars(_select(where, "id")))
    connection.execute(kept_images.update().where(where).values(**values))
    return len(changed.intersection(ids))


def _take_out_of_sample(connection: sql.Connection, where: Condition) -> int:
    """Rejected and labelled images stay on, as such."""
    leaving = kept_images.update().where(where, _column.sampled).values(sampled=False)
    count = connection.execute(leaving).rowcount
    _delete_unlisted(connection)
    return count


def _delete_unlisted(connection: sql.Connection) -> None:
    _delete(connection, ~(_column.sampled | _column.rejected | _queued | _column.labelled))


def _delete(connection: sql.Connection, where: Condition) -> int:
    """Delete rows, and count their photos."""
    photos = set(connection.scalars(_select(where, "pixel_digest")))
    connection.execute(kept_images.delete().where(where))
    return len(photos)


def _unexpired() -> Condition:
    return _column.expires_at > time.time()


def _live(digest: str) -> Condition:
    return (_column.bundle_digest == digest) & _unexpired()


def _select(where: Condition, *names: str) -> sql.Select[Any]:
    return sql.select(*(_column[name] for name in names)).where(where).order_by(_column.id)
