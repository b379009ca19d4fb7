"""A copy of a shipped bundle in the state store, since an upgrade replaces the package's own."""

import io
import zipfile
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sql

from oodguard.bundle import Bundle
from oodguard.bundle.files import MANIFEST, WEIGHTS
from oodguard.errors import BundleError
from oodguard.server.state.database import Database
from oodguard.server.state.tables import shipped_copies


class ShippedCopy:
    """At most one for each shipped name. A γ that an operator set is valid for that model only."""

    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name
        self._mine = shipped_copies.c.name == name

    def digest(self) -> str | None:
        rows = self._database.rows(sql.select(shipped_copies.c.bundle_digest).where(self._mine))
        return rows[0].bundle_digest if rows else None

    def save(self, bundle: Bundle) -> None:
        """Store the files that a server needs, unless they are there or are replaced on disk."""
        if self.digest() == bundle.digest:
            return
        with suppress(BundleError, sql.exc.IntegrityError):  # or another replica was first
            if Bundle.open(bundle.path).digest != bundle.digest:
                return
            row = {"name": self._name, "bundle_digest": bundle.digest, "archive": _zipped(bundle)}
            with self._database.transaction() as connection:
                connection.execute(shipped_copies.delete().where(self._mine))
                connection.execute(shipped_copies.insert().values(row))

    def extract(self, folder: Path) -> Bundle:
        for row in self._database.rows(sql.select(shipped_copies.c.archive).where(self._mine)):
            zipfile.ZipFile(io.BytesIO(row.archive)).extractall(folder)
        return Bundle.open(folder)

    def discard_unless(self, digest: str) -> None:
        outdated = self._mine & (shipped_copies.c.bundle_digest != digest)
        with self._database.transaction() as connection:
            connection.execute(shipped_copies.delete().where(outdated))


def _zipped(bundle: Bundle) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(MANIFEST, (bundle.path / MANIFEST).read_bytes())
        for name in filter(bundle.has, bundle.manifest.checksums.keys() - {WEIGHTS}):
            archive.writestr(name, bundle.read(name))
    return content.getvalue()
