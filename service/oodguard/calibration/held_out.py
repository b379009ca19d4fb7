"""From the guard's outputs on held-out photos to γ."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oodguard.calibration.conformal import Calibration, images_needed
from oodguard.calibration.embeddings import NO_FOLD, HeldOutEmbeddings
from oodguard.calibration.error_bound import ErrorBound, answers_of
from oodguard.calibration.groups import position_in_group
from oodguard.calibration.neighbours import Indices, Points

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class HeldOut:
    """In-distribution photos that the model that scored them was not fitted on.

    Within a group they must be in an order that has nothing to do with their scores.
    """

    names: list[str]
    logits: NDArray[Any]
    scores: NDArray[Any]
    labels: Indices
    groups: Indices
    points: Points | None = None
    """Their embeddings, if the graph gives any."""

    def calibrate(
        self, reject_rate: float, confidence: float | None = None, max_error: float | None = None
    ) -> tuple[Calibration, list[int]]:
        """Also count the photos behind γ that are predicted as each class."""
        rows = self.calibration_rows(reject_rate, confidence)
        groups = len(np.unique(self.groups))
        calibration = Calibration.at_rate(
            self.scores[rows], reject_rate, confidence, groups if groups < len(rows) else None
        )
        labelled = self.answer_rows()
        answers = answers_of(self.logits[labelled], self.scores[labelled], self.labels[labelled])
        counts = np.bincount(self.logits[rows].argmax(1), minlength=self.logits.shape[1])
        return calibration.with_errors(ErrorBound(answers, max_error)), counts.tolist()

    def embeddings(
        self, reject_rate: float, confidence: float | None, folds: Indices | None = None
    ) -> HeldOutEmbeddings | None:
        """Line the photos' embeddings up with the scores and answers that `calibrate` gives."""
        if self.points is None:
            return None
        rows = self.calibration_rows(reject_rate, confidence)
        by_score = rows[self.scores[rows].argsort()]
        folds = np.full(len(self.points), NO_FOLD) if folds is None else folds
        return HeldOutEmbeddings(self.points, folds, by_score, self.answer_rows())

    def under(self, calibration: Calibration) -> Self:
        """With the scores that its lessons give."""
        if calibration.taught is None or self.points is None:
            return self
        return replace(self, scores=calibration.taught.applied(self.points, self.scores))

    def calibration_rows(self, reject_rate: float, confidence: float | None) -> Indices:
        return balanced_over_groups(self.groups, images_needed(reject_rate, confidence))

    def answer_rows(self) -> Indices:
        """One labelled photo of each group, since the bound on errors needs independent ones."""
        labelled = np.flatnonzero(self.labels != UNLABELLED)
        return np.compress(position_in_group(self.groups[labelled]) == 0, labelled)

    def least_typical(self, count: int = 10) -> list[str]:
        return [self.names[at] for at in np.argsort(-self.scores)[:count]]


def balanced_over_groups(groups: Indices, fewest: int) -> Indices:
    """As many rows of each group as the median group has, or more if that makes under `fewest`.

    Where most photos stand alone, that is one of each group, and the guarantee is exact.
    """
    positions = position_in_group(groups)
    usual = int(np.median(np.unique(groups, return_counts=True)[1]))
    enough = np.sort(positions)[min(fewest, len(groups)) - 1] + 1
    return np.flatnonzero(positions < max(usual, enough))
