"""Maximum softmax probability (Hendrycks and Gimpel 2017): s = -max_k p_k."""

from torch import Tensor

from oodguard_training.detectors.base import (
    Detector,
    Features,
    Needs,
)


class MaxSoftmax(Detector):
    needs = Needs(classes=2)

    def forward(self, features: Features) -> Tensor:
        return -features.logits.softmax(1).amax(1)
