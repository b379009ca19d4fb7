"""The energy score (Liu et al. 2020): s = -logsumexp(z)."""

from torch import Tensor

from oodguard_training.detectors.base import (
    Detector,
    Features,
    Needs,
)


class Energy(Detector):
    needs = Needs(classes=2)

    def forward(self, features: Features) -> Tensor:
        return -features.logits.logsumexp(1)
