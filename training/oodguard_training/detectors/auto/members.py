"""The scores that `auto` combines, each scaled by its spread on left-out training photos."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.detectors.auto.kernel import GaussianProcess, Standardise, class_sums, ridge
from oodguard_training.detectors.base import Fitted

NAMES = ("posterior variance", "best class mean", "outlier regression", "cosine distance")
FINAL_LAYER_SHARE = 0.75
# The cosine distance counts only from some deviations up, its onset: below, it blurs the others.
# Stored bundles all count from this one, and the stored centre makes up the difference.
STORED_ONSET = 2.0
EARLIEST_ONSET, LATE_ONSETS = 1.0, (3.5, 4.0)
LEAST_FOR_UNRELATED = 1.5  # What an unrelated photo's distance must still add to its score.
OUTLIER_PENALTY = 1.0


@dataclass(frozen=True)
class Sample:
    layers: list[Tensor]
    labels: Tensor
    groups: Tensor

    def take(self, rows: Tensor) -> Sample:
        return Sample([layer[rows] for layer in self.layers], self.labels[rows], self.groups[rows])


class Members(Fitted):
    """Maps the last `depth` layers to one column for each of NAMES."""

    outlier_weights: Tensor
    class_directions: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.standardise = nn.ModuleList(Standardise() for _ in range(depth))
        self.process = GaussianProcess()

    def fit(self, sample: Sample, outliers: list[Tensor]) -> Tensor:
        """Fit, and return the photos' own `deviations`, each as if its group had been left out."""
        points, likeness, distance = self._fit_all_but_process(sample, outliers)
        variance, means = self.process.fit(points, sample.labels, sample.groups)
        scores = torch.stack([variance, -means.amax(1), likeness, distance], dim=1)
        spread = scores.std(0, correction=0)
        # With one class every photo has the same mean, but for what the variance already says.
        informative = (spread > 1e-6) & torch.tensor([True, means.shape[1] > 1, True, True])
        self.keep(centre=scores.mean(0), scale=torch.where(informative, 1 / spread, 0))
        return (scores - self.centre) * self.scale

    def extend(self, sample: Sample, outliers: list[Tensor]) -> None:
        """Fit on more photos than `fit` can take. The scores' spread stays as that found it."""
        self.process.fit_projected(self._fit_all_but_process(sample, outliers)[0], sample.labels)

    def move_onset(self, onset: float) -> None:
        """Call it once after a fit."""
        if self.scale[-1] > 0:
            self.centre[-1] += (onset - STORED_ONSET) / self.scale[-1]

    def forward(self, layers: list[Tensor]) -> Tensor:
        return from_onset(self.deviations(layers), STORED_ONSET)

    def deviations(self, layers: list[Tensor]) -> Tensor:
        points = self._embed(layers)
        variance, means = self.process(points)
        likeness = (points * self.outlier_weights[:-1]).sum(1) + self.outlier_weights[-1]
        distance = -(functional.normalize(layers[-1]) @ self.class_directions).amax(1)
        scores = torch.stack([variance, -means.amax(1), likeness, distance], dim=1)
        return (scores - self.centre) * self.scale

    def likeliest_class(self, layers: list[Tensor]) -> Tensor:
        return self.process.likeliest_class(self._embed(layers))

    def _fit_all_but_process(
        self, sample: Sample, outliers: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the photos' points, and their left-out likeness to outliers and distance."""
        used = sample.layers[-len(self.standardise) :]
        self.standardise = nn.ModuleList(Standardise().fit(layer) for layer in used)
        points = self._embed(sample.layers)
        directions, distance = _class_directions(sample)
        self.keep(class_directions=directions)
        return points, self._fit_outliers(points, self._embed(outliers), sample.groups), distance

    def _embed(self, layers: list[Tensor]) -> Tensor:
        pairs = zip(self.standardise, layers[-len(self.standardise) :], strict=True)
        parts: list[Tensor] = [standardise(layer) for standardise, layer in pairs]
        *earlier, final = parts
        if not earlier:
            return final
        weight = math.sqrt((1 - FINAL_LAYER_SHARE) / len(earlier))
        return torch.cat([*(part * weight for part in earlier), final * FINAL_LAYER_SHARE**0.5], 1)

    def _fit_outliers(self, points: Tensor, outliers: Tensor, groups: Tensor) -> Tensor:
        if not len(outliers):
            self.keep(outlier_weights=torch.zeros(points.shape[1] + 1))
            return torch.zeros(len(points))
        inputs = functional.pad(torch.cat([points, outliers]), (0, 1), value=1)
        is_outlier = (torch.arange(len(inputs)) >= len(points)).float()
        groups = torch.cat([groups, -1 - torch.arange(len(outliers))])
        weights, left_out = ridge(inputs, is_outlier[:, None], OUTLIER_PENALTY, groups)
        self.keep(outlier_weights=weights[:, 0])
        return left_out[: len(points), 0]


def from_onset(deviations: Tensor, onset: float) -> Tensor:
    return torch.cat([deviations[:, :-1], (deviations[:, -1:] - onset).clamp_min(0)], dim=1)


def onsets(sample: Sample) -> list[float]:
    """The usual onset, and any later one that unrelated photos would still pass.

    Photos with their features in reverse order stand in for unrelated ones. Where those are few
    deviations away, as with varied photos and a small network, the distance counts from halfway.
    """
    directions, own = _class_directions(sample)
    unrelated = -(functional.normalize(sample.layers[-1]).flip(1) @ directions).amax(1).median()
    room = float((unrelated - own.mean()) / own.std(correction=0).clamp_min(1e-6))
    usual = round(min(max(room / 2, EARLIEST_ONSET), STORED_ONSET), 1)
    latest = round(min(room - LEAST_FOR_UNRELATED, LATE_ONSETS[1]), 1)
    return [usual, latest] if latest >= LATE_ONSETS[0] else [usual]


def _class_directions(sample: Sample) -> tuple[Tensor, Tensor]:
    """The class means' directions [D, K], and each photo's distance to them without its group.

    Standardising forgets how far away a photo is; its angle to the class means does not.
    """
    points, labels = functional.normalize(sample.layers[-1]), sample.labels
    sums = class_sums(points, labels)
    directions = functional.normalize(sums).T
    cells = (sample.groups * len(sums) + labels).unique(return_inverse=True)[1]
    own_group = torch.zeros_like(points).index_add_(0, cells, points)[cells]
    without_itself = (points * functional.normalize(sums[labels] - own_group)).sum(1, True)
    return directions, -(points @ directions).scatter_(1, labels[:, None], without_itself).amax(1)
