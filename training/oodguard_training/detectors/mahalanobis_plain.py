"""The Mahalanobis score as Lee et al. (2018) define it: raw final features, and no shrinkage."""

from torch import Tensor

from oodguard.errors import UsageError
from oodguard_training.detectors.base import (
    NO_INPUTS,
    Detector,
    Features,
    FitInputs,
)
from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.detectors.mahalanobis import NearestMean


class PlainMahalanobis(Detector):
    def __init__(self, layer_count: int = 1) -> None:
        super().__init__()
        self.distance = NearestMean()

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        final = features.layers[-1]
        needed = final.shape[1] + len(labels.unique())
        if len(final) < needed:
            raise UsageError(
                f"mahalanobis-plain needs at least {needed} photos to fit on, or its covariance "
                f"is singular, and there are {len(final)}. Use mahalanobis, which shrinks it."
            )
        gaussians = Gaussians.of(final, labels)
        self.distance.fit(gaussians.means, gaussians.covariance)

    def forward(self, features: Features) -> Tensor:
        scores: Tensor = self.distance(features.layers[-1])
        return scores
