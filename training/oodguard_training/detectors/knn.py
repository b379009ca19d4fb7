"""Deep nearest neighbours (Sun et al. 2022): s = min_i |h - h_i| on L2-normalised features.

The paper takes the 50th neighbour among 50,000; with a hundred photos a class the first is better.
"""

from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.base import (
    NO_INPUTS,
    Detector,
    Features,
    FitInputs,
)
from oodguard_training.detectors.sampling import balanced_sample


class NearestNeighbour(Detector):
    rejects_far_outliers = True
    bank: Tensor

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        self.keep(bank=functional.normalize(features.layers[-1][balanced_sample(labels)]).T)

    def forward(self, features: Features) -> Tensor:
        similarity = (functional.normalize(features.layers[-1]) @ self.bank).amax(1)
        # The floor keeps rounding noise, and the root's gradient, small on a photo of the bank.
        return (2 - 2 * similarity).clamp_min(1e-4).sqrt()
