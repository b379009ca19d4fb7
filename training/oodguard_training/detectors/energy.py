"""The energy score (Liu et al. 2020): s = -logsumexp(z)."""

from torch import Tensor

from oodguard_training.detectors.base import Detector, Features


class Energy(Detector):
    def forward(self, features: Features) -> Tensor:
        return -features.logits.logsumexp(1)
