"""Choosing how to combine scores, by leaving whole classes out of the training photos."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.auto.members import NAMES, Members
from oodguard_training.detectors.summary import Summary, balanced_sample
from oodguard_training.detectors.tuning import accepted_share

FOLDS = 3
PHOTOS_COMPARED, FEWEST_PER_CLASS = 1024, 3
# Novelty and remoteness always have weight 1: they stop far outliers, which no class stands for.
MISFIT_WEIGHTS = (0.3, 0.15, 0.5)
OUTLIER_WEIGHTS = (0.25, 0.0, 0.5, 1.0)
# A few classes make a noisy test, so the first choice stands unless another is clearly better.
MARGIN = 0.03
REFERENCE = "nearest neighbour, for reference"


@dataclass(frozen=True)
class Mix:
    depth: int
    weights: tuple[float, ...]

    def __str__(self) -> str:
        terms = [
            name if weight == 1 else f"{weight:g} {name}"
            for weight, name in zip(self.weights, NAMES, strict=True)
            if weight
        ]
        layers = "the final layer" if self.depth == 1 else f"{self.depth} layers"
        return f"{' + '.join(terms)}, on {layers}"


@dataclass(frozen=True)
class Impostor:
    """What became of a class while it was left out."""

    label: int
    accepted: float
    taken_for: int


@dataclass(frozen=True)
class Selection:
    chosen: Mix
    accepted_by_score: dict[str, float]
    impostors: list[Impostor]


@dataclass(frozen=True)
class _Trial:
    inside: Tensor
    outside: Tensor
    labels: Tensor
    taken_for: Tensor

    def accepted(self, mix: Mix) -> float:
        weights = torch.tensor(mix.weights)
        return accepted_share(self.inside @ weights, self.outside @ weights)

    def impostors(self, mix: Mix) -> list[Impostor]:
        weights = torch.tensor(mix.weights)
        return [
            Impostor(
                label,
                accepted_share(self.inside @ weights, self.outside[own] @ weights, [0.05]),
                int(self.taken_for[own].mode().values),
            )
            for label in self.labels.unique().tolist()
            for own in [self.labels == label]
        ]


def select(summary: Summary) -> Selection:
    depths = sorted({1, len(summary.widths)})
    outlier_weights = OUTLIER_WEIGHTS if len(summary.outliers) else (0.0,)
    mixes = [
        Mix(depth, (1.0, misfit, outlier, 1.0))
        for depth, misfit, outlier in product(depths, MISFIT_WEIGHTS, outlier_weights)
    ]
    class_count = len(summary.gaussians.counts)
    if class_count < FOLDS:
        return Selection(mixes[0], {}, [])

    layers, labels = small_sample(summary)
    outliers = list(summary.outliers.split(summary.widths, dim=1))
    fold_of = _folds(summary.gaussians.means - summary.gaussians.centre)
    trials: dict[int, list[_Trial]] = defaultdict(list)
    reference = []
    for fold in range(FOLDS):
        seen = fold_of[labels] != fold
        reference.append(_nearest_neighbour_accepts(layers[-1], seen))
        for depth in depths:
            trials[depth].append(_leave_out(depth, layers, labels, seen, outliers))

    alone = [Mix(depths[0], (1.0, 0.0, 0.0, 0.0)), Mix(depths[0], (0.0, 1.0, 0.0, 0.0))]
    accepted = {m: fmean(t.accepted(m) for t in trials[m.depth]) for m in [*mixes, *alone]}
    chosen = min(mixes, key=lambda mix: accepted[mix] + MARGIN * (mix != mixes[0]))
    impostors = [each for trial in trials[chosen.depth] for each in trial.impostors(chosen)]
    table = {str(mix): share for mix, share in accepted.items()} | {REFERENCE: fmean(reference)}
    return Selection(chosen, table, sorted(impostors, key=lambda each: -each.accepted))


def small_sample(summary: Summary) -> tuple[list[Tensor], Tensor]:
    """The layers and labels of few enough photos for an exact Gaussian process."""
    count = max(PHOTOS_COMPARED, FEWEST_PER_CLASS * len(summary.gaussians.counts))
    kept = balanced_sample(summary.labels, count)
    return [layer[kept] for layer in summary.layers], summary.labels[kept]


def _folds(means: Tensor) -> Tensor:
    """Part lookalikes: left out together, neither would show that it can pass for the other."""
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


def _leave_out(
    depth: int, layers: list[Tensor], labels: Tensor, seen: Tensor, outliers: list[Tensor]
) -> _Trial:
    classes, renumbered = labels[seen].unique(return_inverse=True)
    members, unseen = Members(depth), [layer[~seen] for layer in layers]
    inside = members.fit([layer[seen] for layer in layers], renumbered, outliers, exact=True)
    return _Trial(inside, members(unseen), labels[~seen], classes[members.likeliest_class(unseen)])


def _nearest_neighbour_accepts(final: Tensor, seen: Tensor) -> float:
    points = functional.normalize(final)
    among_seen = (points[seen] @ points[seen].T).fill_diagonal_(-1)
    return accepted_share(-among_seen.amax(1), -(points[~seen] @ points[seen].T).amax(1))
