"""The embeddings that are kept in place of photos, so that a guard can be taught and extended."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oodguard.calibration.neighbours import Indices, Points, unit
from oodguard.calibration.packed import Arrays

STORED_TYPE = np.float16
NO_FOLD = -1


@dataclass(frozen=True, eq=False)
class Bank:
    """A sample of the training photos. A row is left out while its fold is scored."""

    points: Points
    labels: Indices
    folds: Indices

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {"bank": self.points.astype(STORED_TYPE), "labels": self.labels, "folds": self.folds}

    @classmethod
    def from_arrays(cls, stored: Arrays, width: int) -> Self:
        """The first release's files have earlier layers in the bank too, and no folds."""
        labels = stored["labels"]
        folds = stored.get("folds", np.full(len(labels), NO_FOLD))
        return cls(unit(stored["bank"][:, -width:].astype(np.float32)), labels, folds)

    def joined(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]
        return type(self)(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    def without(self, fold: int) -> Self:
        kept = self.folds != fold
        return type(self)(self.points[kept], self.labels[kept], self.folds[kept])


@dataclass(frozen=True, eq=False)
class HeldOutEmbeddings:
    """Those of the photos behind γ. A photo has a fold only if its group is in the bank too."""

    points: NDArray[np.floating]
    folds: Indices
    calibration_rows: Indices
    """One for each calibration score, in their order before any lesson."""
    answer_rows: Indices

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        used = np.union1d(self.calibration_rows, self.answer_rows)
        return {
            "held_out.points": self.points[used].astype(STORED_TYPE),
            "held_out.folds": self.folds[used],
            "held_out.calibration_rows": used.searchsorted(self.calibration_rows),
            "held_out.answer_rows": used.searchsorted(self.answer_rows),
        }

    @classmethod
    def from_arrays(cls, stored: Arrays) -> Self | None:
        """The first release's files have none."""
        names = [f"held_out.{field.name}" for field in fields(cls)]
        return cls(*(stored[name] for name in names)) if names[0] in stored else None

    def with_answers(self, points: NDArray[np.floating], folds: Indices) -> Self:
        """Add rows for answers that follow the present ones."""
        return type(self)(
            np.concatenate([self.points, points]),
            np.concatenate([self.folds, folds]),
            self.calibration_rows,
            np.concatenate([self.answer_rows, len(self.points) + np.arange(len(points))]),
        )
