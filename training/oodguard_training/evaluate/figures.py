"""From each image's score to the figures."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from oodguard.guard import Guard
from oodguard_training.evaluate.config import EvalConfig, Family
from oodguard_training.evaluate.results import (
    ClassFigures,
    Condition,
    ForcedRejection,
    IdFigures,
    Outcome,
    Row,
)
from oodguard_training.evaluate.sets import ScoredSet
from oodguard_training.metrics import Scores, detection, paper_threshold, risk_coverage, share


class Figures:
    """Computes figures at the two thresholds, which only clean ID images ever set."""

    def __init__(self, id_scores: Scores, gamma: float, effort: EvalConfig) -> None:
        self.id_scores, self.gamma, self.effort = id_scores, gamma, effort
        self.threshold_at_5 = paper_threshold(id_scores)

    def id_figures(self, inside: ScoredSet, guard: Guard) -> IdFigures:
        at_5, at_gamma = self._rejected(self.id_scores)
        truth = np.array([label for path in inside.paths if (label := inside.class_of(path))])
        if not len(truth) or len(guard.manifest.classes) < 2:
            unknown = (None,) * 6
            return IdFigures(inside.name, len(at_5), share(at_5), share(at_gamma), *unknown, (), ())
        correct = truth == np.array(inside.predictions)
        members = {label: truth == label for label in sorted(set(truth.tolist()))}
        wrong, confidences = ~correct[~at_gamma], inside.confidences[~at_gamma]
        errors = guard.calibration.errors
        uncertain, bounded = confidences < errors.min_confidence, errors.max_error is not None
        return IdFigures(
            name=inside.name,
            images=len(truth),
            rejected_at_5=share(at_5),
            rejected_at_gamma=share(at_gamma),
            accuracy=share(correct),
            end_to_end_at_5=share(correct & ~at_5),
            end_to_end_at_gamma=share(correct & ~at_gamma),
            wrong_among_accepted=share(wrong) if len(wrong) else None,
            uncertain=share(uncertain) if bounded and len(wrong) else None,
            wrong_among_certain=share(wrong[~uncertain])
            if bounded and not uncertain.all()
            else None,
            classes=tuple(
                ClassFigures(label, int(mask.sum()), share(correct[mask]), share(at_gamma[mask]))
                for label, mask in members.items()
            ),
            risk_coverage=risk_coverage(wrong, confidences, len(truth)),
        )

    def rows(
        self, outside: Mapping[str, Mapping[Condition, Outcome]], in_mean: Sequence[str]
    ) -> Iterator[Row]:
        for condition in next(iter(outside.values()), ()):
            rows = {
                name: self._row(condition, name, [outcomes[condition]])
                for name, outcomes in outside.items()
            }
            yield from (rows[name] for name in in_mean)
            yield self._row(condition, None, [outside[name][condition] for name in in_mean])
            yield from (row for name, row in rows.items() if name not in in_mean)

    def forced_rejection(self, condition: Condition, outcome: Outcome) -> ForcedRejection:
        at_5, at_gamma = self._rejected(outcome.scores)
        return ForcedRejection(condition, len(at_5), share(at_5), share(at_gamma))

    def _row(self, condition: Condition, name: str | None, outcomes: Sequence[Outcome]) -> Row:
        sets = [outcome.scores for outcome in outcomes]
        accepted_by: Counter[str] = Counter()
        for outcome in outcomes:
            accepted_by.update(compress(outcome.found_by, outcome.scores < self.threshold_at_5))
        stopped_early = condition.family is Family.STRONG and not self.effort.exhaustive
        return Row(
            condition=condition,
            ood_set=name,
            images=sum(map(len, sets)),
            figures=detection(self.id_scores, sets, self.gamma, self.effort.seed),
            areas_are_upper_bounds=stopped_early,
            accepted_by=dict(accepted_by.most_common()),
        )

    def _rejected(self, scores: Scores) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return scores >= self.threshold_at_5, scores >= self.gamma
