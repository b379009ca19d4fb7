"""The photos of lessons, which a swapped-in model needs in order to learn them afresh.

They are never deleted, since a rollback can bring any lesson back.
"""

from collections.abc import Collection, Mapping

import sqlalchemy as sql

from oodguard.server.state.database import Database
from oodguard.server.state.tables import taught_examples

EXAMPLES_LOCK = 0x00D6A2F

_column = taught_examples.c


class ExampleStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, photos: Mapping[str, tuple[str, bytes]]) -> None:
        """Commit a name and a PNG for each id that has none yet."""
        with self._database.exclusive_transaction(EXAMPLES_LOCK) as connection:
            kept = set(connection.scalars(sql.select(_column.id).where(_column.id.in_(photos))))
            rows = [
                {"id": id_, "name": name, "png": png}
                for id_, (name, png) in photos.items()
                if id_ not in kept
            ]
            if rows:
                connection.execute(taught_examples.insert(), rows)

    def names(self, ids: Collection[str]) -> dict[str, str]:
        """Examples that came in a bundle are not here."""
        query = sql.select(_column.id, _column.name).where(_column.id.in_(ids))
        return {row.id: row.name for row in self._database.rows(query)}

    def pngs(self, ids: Collection[str]) -> dict[str, bytes]:
        query = sql.select(_column.id, _column.png).where(_column.id.in_(ids))
        return {row.id: bytes(row.png) for row in self._database.rows(query)}
