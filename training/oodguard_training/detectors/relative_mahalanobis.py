"""Relative Mahalanobis distance (Ren et al. 2021): s = min_c d_c - d_0.

d_0 is the distance under one Gaussian for all photos. Its covariance is the shrunk one within
classes plus the one between them: shrunk apart, the two disagree and the score falls below chance.
"""

from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.base import (
    NO_INPUTS,
    Features,
    FitInputs,
    Needs,
)
from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.detectors.mahalanobis import Mahalanobis, NearestMean


class RelativeMahalanobis(Mahalanobis):
    needs = Needs(classes=2)
    rejects_far_outliers = False

    def __init__(self, layer_count: int = 1) -> None:
        super().__init__()
        self.background = NearestMean()

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        gaussians = Gaussians.of(functional.normalize(features.layers[-1]), labels)
        self.distance.fit_shrunk(gaussians)
        total = gaussians.shrunk_covariance + gaussians.between_classes()
        self.background.fit(gaussians.centre[None], total)

    def forward(self, features: Features) -> Tensor:
        background: Tensor = self.background(functional.normalize(features.layers[-1]))
        return super().forward(features) - background
