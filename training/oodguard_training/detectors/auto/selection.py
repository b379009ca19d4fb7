"""Choosing how to combine scores, by leaving whole classes out of the training photos."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.auto.kernel import class_sums
from oodguard_training.detectors.auto.members import NAMES, Members, Sample, from_onset, onsets
from oodguard_training.detectors.base import LeftOutClass, Selection
from oodguard_training.detectors.sampling import balanced_sample
from oodguard_training.detectors.tuning import accepted_share

FOLDS = 3
PHOTOS_COMPARED, FEWEST_PER_CLASS = 1024, 3
# Variance and distance always have weight 1: they stop far outliers, which no class stands for.
CLASS_MEAN_WEIGHTS = (0.3, 0.15, 0.5)
OUTLIER_WEIGHTS = (0.25, 0.0, 0.5, 1.0)
# A few classes make a noisy test, so the first choice stands unless another is clearly better.
MARGIN = 0.03
# Scores that stop most photos of a left-out class stop unrelated ones with less help.
MOST_FOR_LATE_ONSET = 0.5
REFERENCE = "nearest neighbour, for reference"


@dataclass(frozen=True)
class Mix:
    depth: int
    weights: tuple[float, ...]
    onset: float

    def scores(self, deviations: Tensor) -> Tensor:
        return from_onset(deviations, self.onset) @ torch.tensor(self.weights)

    def __str__(self) -> str:
        terms = [
            name if weight == 1 else f"{weight:g} {name}"
            for weight, name in zip(self.weights, NAMES, strict=True)
            if weight
        ]
        layers = "the final layer" if self.depth == 1 else f"{self.depth} layers"
        onset = f" past {self.onset:g} deviations" if self.weights[-1] else ""
        return f"{' + '.join(terms)}{onset}, on {layers}"


@dataclass(frozen=True)
class _Trial:
    inside: Tensor
    outside: Tensor
    labels: Tensor
    taken_for: Tensor

    def accepted(self, mix: Mix) -> float:
        return accepted_share(mix.scores(self.inside), mix.scores(self.outside))

    def left_out_classes(self, mix: Mix) -> list[LeftOutClass]:
        inside, outside = mix.scores(self.inside), mix.scores(self.outside)
        return [
            LeftOutClass(
                label,
                outside[own],
                accepted_share(inside, outside[own], [0.05]),
                int(self.taken_for[own].mode().values),
            )
            for label in self.labels.unique().tolist()
            for own in [self.labels == label]
        ]


def select(bank: Sample, outliers: list[Tensor]) -> tuple[Mix, Selection]:
    depths = sorted({1, len(bank.layers)})
    outlier_weights = OUTLIER_WEIGHTS if len(outliers[-1]) else (0.0,)
    usual, *later = onsets(bank)
    default = Mix(depths[0], (1.0, CLASS_MEAN_WEIGHTS[0], outlier_weights[0], 1.0), usual)
    if bank.labels.max() + 1 < FOLDS:
        reason = f"With fewer than {FOLDS} classes there is no comparison."
        return default, Selection(str(default), reason, {}, [])

    sample, fold_of = exact_sample(bank), _folds(bank)
    trials: dict[int, list[_Trial]] = defaultdict(list)
    reference = []
    for fold in range(FOLDS):
        seen = fold_of[sample.labels] != fold
        reference.append(_nearest_neighbour_accepts(sample, seen))
        for depth in depths:
            trials[depth].append(_leave_out(depth, sample, seen, outliers))

    def share(mix: Mix) -> float:
        return fmean(trial.accepted(mix) for trial in trials[mix.depth])

    for onset in later:
        candidate = replace(default, onset=onset)
        if share(candidate) < min(MOST_FOR_LATE_ONSET, share(default) + MARGIN):
            default = candidate
    _, *others = mixes = [
        Mix(depth, (1.0, class_mean, outlier, 1.0), default.onset)
        for depth, class_mean, outlier in product(depths, CLASS_MEAN_WEIGHTS, outlier_weights)
    ]
    alone = [replace(default, weights=only) for only in ((1.0, 0, 0, 0), (0, 1.0, 0, 0))]
    accepted = {mix: share(mix) for mix in [*mixes, *alone]}
    best = min(others, key=accepted.__getitem__)
    chosen = best if accepted[best] + MARGIN < accepted[default] else default
    table = {str(mix): value for mix, value in accepted.items()} | {REFERENCE: fmean(reference)}
    classes = [each for trial in trials[chosen.depth] for each in trial.left_out_classes(chosen)]
    classes.sort(key=lambda each: -each.accepted)
    reason = _reason(accepted[chosen], accepted[best], min(table.values()))
    return chosen, Selection(str(chosen), reason, table, classes)


def exact_sample(bank: Sample) -> Sample:
    """Few enough photos for an exact Gaussian process."""
    count = max(PHOTOS_COMPARED, FEWEST_PER_CLASS * (int(bank.labels.max()) + 1))
    return bank.take(balanced_sample(bank.labels, count))


def _reason(chosen: float, best_other_mix: float, best_of_all: float) -> str:
    reasons = []
    if best_other_mix < chosen:
        reasons.append(
            f"The default mix stands unless another is {100 * MARGIN:g} points better, since a "
            "smaller lead on so few classes is mostly chance."
        )
    if best_of_all < min(chosen, best_other_mix):
        reasons.append(
            "A single score is listed for comparison only: alone, it would let more unrelated "
            "photos through, which this test cannot show."
        )
    return " ".join(reasons) or "It let the fewest through."


def _folds(bank: Sample) -> Tensor:
    """Part lookalikes: left out together, neither would show that it can pass for the other."""
    points = functional.normalize(bank.layers[-1])
    means = class_sums(points - points.mean(0), bank.labels)
    directions = functional.normalize(means)
    similarity = (directions @ directions.T).fill_diagonal_(-1)
    members: list[list[int]] = [[] for _ in range(FOLDS)]
    fold_of = torch.zeros(len(means), dtype=torch.long)
    for label in similarity.amax(1).argsort(descending=True).tolist():
        clashes = [
            (len(own) * FOLDS >= len(means), max(similarity[label, own].tolist(), default=-2))
            for own in members
        ]
        fold_of[label] = fold = clashes.index(min(clashes))
        members[fold].append(label)
    return fold_of


def _leave_out(depth: int, sample: Sample, seen: Tensor, outliers: list[Tensor]) -> _Trial:
    known, unseen, members = sample.take(seen), sample.take(~seen), Members(depth)
    classes, renumbered = known.labels.unique(return_inverse=True)
    inside = members.fit(replace(known, labels=renumbered), outliers)
    taken_for = classes[members.likeliest_class(unseen.layers)]
    return _Trial(inside, members.deviations(unseen.layers), unseen.labels, taken_for)


def _nearest_neighbour_accepts(sample: Sample, seen: Tensor) -> float:
    points = functional.normalize(sample.layers[-1])
    similarity = points @ points[seen].T
    nearest = similarity.masked_fill(sample.groups[:, None] == sample.groups[seen], -1).amax(1)
    return accepted_share(-nearest[seen], -nearest[~seen])
