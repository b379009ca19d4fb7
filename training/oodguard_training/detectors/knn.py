"""Deep nearest neighbours (Sun et al. 2022): s = min_i |h - h_i| on L2-normalised features.

The paper takes the 50th neighbour among 50,000; with a hundred photos a class the first is better.
"""

from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.base import Features, SummaryDetector
from oodguard_training.detectors.summary import Summary


class NearestNeighbour(SummaryDetector):
    bank: Tensor

    def refit(self, summary: Summary) -> None:
        self.keep(bank=functional.normalize(summary.layers[-1]).T)

    def forward(self, features: Features) -> Tensor:
        similarity = (functional.normalize(features.layers[-1]) @ self.bank).amax(1)
        # The floor keeps rounding noise, and the root's gradient, small on a photo of the bank.
        return (2 - 2 * similarity).clamp_min(1e-4).sqrt()
