"""The Mahalanobis score (Lee et al. 2018), on L2-normalised features.

    s = min_c (h - mu_c)' inv(S) (h - mu_c),  h = f(x) / |f(x)|

S is the covariance that all classes share, shrunk towards a sphere by Ledoit and Wolf's rule.
Without shrinkage the score fails silently when there are fewer photos than dimensions.
"""

from typing import Self

from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.base import (
    NO_INPUTS,
    Detector,
    Features,
    FitInputs,
    Fitted,
    Needs,
)
from oodguard_training.detectors.gaussians import Gaussians, whitening


class NearestMean(Fitted):
    """The squared Mahalanobis distance to the nearest of some means."""

    centre: Tensor
    whitening: Tensor
    means: Tensor

    def fit(self, means: Tensor, covariance: Tensor) -> Self:
        # Centring keeps the expanded square below from cancelling in single precision.
        centre, matrix = means.mean(0), whitening(covariance)
        return self.keep(centre=centre, whitening=matrix, means=((means - centre) @ matrix).T)

    def fit_shrunk(self, gaussians: Gaussians) -> Self:
        return self.fit(gaussians.means, gaussians.shrunk_covariance)

    def forward(self, points: Tensor) -> Tensor:
        white = (points - self.centre) @ self.whitening
        nearest = (self.means.square().sum(0) - 2 * white @ self.means).min(1).values
        return white.square().sum(1) + nearest


class Mahalanobis(Detector):
    rejects_far_outliers = True

    def __init__(self, layer_count: int = 1) -> None:
        super().__init__()
        self.distance = NearestMean()

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        self.distance.fit_shrunk(Gaussians.of(functional.normalize(features.layers[-1]), labels))

    def forward(self, features: Features) -> Tensor:
        scores: Tensor = self.distance(functional.normalize(features.layers[-1]))
        return scores


class Generative(Mahalanobis):
    """The same score, with the nearest mean as the label in place of the classifier's."""

    needs = Needs(nearest_mean_labels=True)
