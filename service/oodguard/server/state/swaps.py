"""Which bundle a service's replicas should serve, as a log in the state store."""

from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sql

from oodguard.server.state.database import Database
from oodguard.server.state.tables import swaps

# Format 1 knew a shipped bundle by its digest alone. These are the ones of that format.
FORMAT_1_DIGESTS = {
    "clothing": (
        "99b9d8ff3fd2ad4c25f6696442fc1179ff742810a4963abbf3c4ace0995d2f1f",
        "43cabf4e8588b800567c919ee043f0dc9f0e7a78aa5d3f62573e55656cac6731",
    ),
    "cifar10-atom": (
        "8a48c000f9c78774af499e90cd505e6b23bf7b16d38e421004f0f00b73dc6030",
        "42580eb5dd70ca1fdc84c1d70b2ecb95e2a97f7236fafcaee3573e75dd6bbb3a",
        "649dbad7922916a77a3ea065cfd3d89ffee2f55d23cf0062edd7716cab074b83",
    ),
}

_NEWEST = swaps.select().order_by(swaps.c.number.desc()).limit(1)


@dataclass(frozen=True)
class Choice:
    """A folder in the models folder, or None for the service's BUNDLE.

    `models_path` is the models folder as an absolute path, on the replica that made the swap.
    """

    folder: str | None
    digest: str
    models_path: str | None = None


class SwapLog:
    """A swap holds among the servers started with the same BUNDLE, and only a swap ends it.

    A shipped bundle is the same by its name, since an upgrade may change its content.
    """

    def __init__(self, database: Database, started_digest: str, shipped_name: str | None) -> None:
        self._database = database
        self._service = {"started_digest": started_digest, "shipped_name": shipped_name}
        digests = [started_digest, *FORMAT_1_DIGESTS.get(shipped_name or "", ())]
        mine: sql.ColumnElement[bool] = swaps.c.started_digest.in_(digests)
        if shipped_name:
            mine |= swaps.c.shipped_name == shipped_name
        self._mine = _NEWEST.where(mine)

    def in_force(self) -> Choice | None:
        """Return the last swap, unless it was undone."""
        rows = self._database.rows(self._mine)
        if not rows or rows[0].folder is None:
            return None
        return Choice(rows[0].folder, rows[0].bundle_digest, rows[0].models_path)

    def record(self, choice: Choice) -> None:
        row = swaps.insert().values(
            created_at=datetime.now(UTC).isoformat(),
            folder=choice.folder,
            bundle_digest=choice.digest,
            models_path=choice.models_path,
            **self._service,
        )
        while True:  # until no other replica takes the number first
            rows = self._database.rows(_NEWEST)
            if self._database.insert(row.values(number=rows[0].number + 1 if rows else 1)):
                return
