"""Which history of γ a service uses for a bundle, when several services share one store."""

from contextlib import suppress

import sqlalchemy as sql

from oodguard.bundle.files import checksum
from oodguard.server.state.database import Database
from oodguard.server.state.tables import histories, revisions


class Histories:
    """A history is the revisions under one key: the bundle's digest, for its first service.

    With `separate`, a later service gets a copy under a key of its own, so that neither moves
    the other's γ.
    """

    def __init__(self, database: Database, service: str, *, separate: bool) -> None:
        self._database, self._service, self._separate = database, service, separate

    def find(self, digest: str) -> str:
        """Return this service's key, or else that of the bundle's history that changed last."""
        keys = self._keys(digest)
        if self._service in keys or not keys:
            return keys.get(self._service, digest)
        key = revisions.c.bundle_digest
        newest = sql.select(key).where(key.in_(keys.values()))
        rows = self._database.rows(newest.order_by(revisions.c.created_at.desc()).limit(1))
        return rows[0].bundle_digest if rows else digest

    def claim(self, digest: str) -> str:
        """Return the key to serve and change."""
        while self._separate and self._service not in (keys := self._keys(digest)):
            key = checksum(f"{self._service} {digest}".encode()) if keys else digest
            source = revisions.c.bundle_digest == self.find(digest)
            copied = [sql.literal(key) if c.name == "bundle_digest" else c for c in revisions.c]
            row = histories.insert().values(key=key, service=self._service, bundle_digest=digest)
            # If another server took the key first, look again.
            with suppress(sql.exc.IntegrityError), self._database.transaction() as connection:
                connection.execute(row)
                if keys:
                    rows = sql.select(*copied).where(source)
                    connection.execute(revisions.insert().from_select(list(revisions.c), rows))
        return self.find(digest)

    def is_recalibrated(self, digest: str) -> bool:
        later = (revisions.c.bundle_digest == self.find(digest)) & (revisions.c.number > 1)
        return bool(self._database.rows(sql.select(revisions.c.number).where(later).limit(1)))

    def _keys(self, digest: str) -> dict[str, str]:
        rows = self._database.rows(histories.select().where(histories.c.bundle_digest == digest))
        return {row.service: row.key for row in rows}
