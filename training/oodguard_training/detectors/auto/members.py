"""The scores that `auto` combines, each scaled by its spread on left-out training photos."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.detectors.auto.kernel import GaussianProcess, Ridge, Standardise
from oodguard_training.detectors.base import Fitted

NAMES = ("posterior variance", "best class mean", "outlier regression", "cosine distance")
FINAL_LAYER_SHARE = 0.75
# The cosine distance counts only from this many deviations up: below, it blurs the others.
DISTANCE_ONSET = 2
OUTLIER_PENALTY = 1.0


@dataclass(frozen=True)
class Sample:
    layers: list[Tensor]
    labels: Tensor
    groups: Tensor

    def take(self, rows: Tensor) -> "Sample":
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

    def fit(self, sample: Sample, outliers: list[Tensor], *, exact: bool) -> Tensor:
        """Fit, and return the photos' own scores, each as if its group had been left out."""
        layers, labels, groups = sample.layers, sample.labels, sample.groups
        used = layers[-len(self.standardise) :]
        self.standardise = nn.ModuleList(Standardise().fit(layer) for layer in used)
        points = self._embed(layers)
        variance, means = self.process.fit(points, labels, groups, exact=exact)
        likeness = self._fit_outliers(points, self._embed(outliers), groups)
        distance = self._fit_directions(functional.normalize(layers[-1]), labels, groups)
        scores = torch.stack([variance, -means.amax(1), likeness, distance], dim=1)
        spread = scores.std(0, correction=0)
        # With one class every photo has the same mean, but for what the variance already says.
        informative = (spread > 1e-6) & torch.tensor([True, means.shape[1] > 1, True, True])
        self.keep(centre=scores.mean(0), scale=torch.where(informative, 1 / spread, 0))
        return self._scaled(scores)

    def forward(self, layers: list[Tensor]) -> Tensor:
        points = self._embed(layers)
        variance, means = self.process(points)
        likeness = (points * self.outlier_weights[:-1]).sum(1) + self.outlier_weights[-1]
        distance = -(functional.normalize(layers[-1]) @ self.class_directions).amax(1)
        return self._scaled(torch.stack([variance, -means.amax(1), likeness, distance], dim=1))

    def likeliest_class(self, layers: list[Tensor]) -> Tensor:
        means: Tensor = self.process(self._embed(layers))[1]
        return means.argmax(1)

    def _embed(self, layers: list[Tensor]) -> Tensor:
        pairs = zip(self.standardise, layers[-len(self.standardise) :], strict=True)
        parts: list[Tensor] = [standardise(layer) for standardise, layer in pairs]
        *earlier, final = parts
        if not earlier:
            return final
        weight = math.sqrt((1 - FINAL_LAYER_SHARE) / len(earlier))
        return torch.cat([*(part * weight for part in earlier), final * FINAL_LAYER_SHARE**0.5], 1)

    def _scaled(self, scores: Tensor) -> Tensor:
        deviations = (scores - self.centre) * self.scale
        return torch.cat(
            [deviations[:, :-1], (deviations[:, -1:] - DISTANCE_ONSET).clamp_min(0)], dim=1
        )

    def _fit_directions(self, directions: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Standardising forgets how far away a photo is; its angle to the class means does not."""
        sums = functional.one_hot(labels).T.float() @ directions
        self.keep(class_directions=functional.normalize(sums).T)
        similarity = directions @ self.class_directions
        cells = (groups * len(sums) + labels).unique(return_inverse=True)[1]
        own_group = torch.zeros_like(directions).index_add_(0, cells, directions)[cells]
        without_itself = (directions * functional.normalize(sums[labels] - own_group)).sum(1, True)
        return -similarity.scatter(1, labels[:, None], without_itself).amax(1)

    def _fit_outliers(self, points: Tensor, outliers: Tensor, groups: Tensor) -> Tensor:
        if not len(outliers):
            self.keep(outlier_weights=torch.zeros(points.shape[1] + 1))
            return torch.zeros(len(points))
        inputs = functional.pad(torch.cat([points, outliers]), (0, 1), value=1)
        is_outlier = (torch.arange(len(inputs)) >= len(points)).float()
        groups = torch.cat([groups, -1 - torch.arange(len(outliers))])
        ridge = Ridge.solve(inputs, is_outlier[:, None], OUTLIER_PENALTY, groups)
        self.keep(outlier_weights=ridge.weights[:, 0])
        return ridge.left_out[: len(points), 0]
