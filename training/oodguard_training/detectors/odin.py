"""ODIN (Liang et al. 2018): a step towards the predicted class, then a flattened softmax.

    x' = x - e sign(grad CE(z(x) / T, argmax z)),  s = -max softmax(z(x') / T),  T = 1000

The step e is 0.0014, or the best of a grid against the user's outliers.
"""

import torch
from torch import Tensor

from oodguard_training.detectors.base import (
    NO_INPUTS,
    Detector,
    FeatureFn,
    Features,
    FitInputs,
    Needs,
    descent_direction,
)
from oodguard_training.detectors.tuning import least_accepted

TEMPERATURE = 1000
DEFAULT_STEP = 0.0014
STEPS = (0.0, 0.0005, 0.001, 0.0014, 0.002, 0.003, 0.004)


class Odin(Detector):
    needs = Needs(gradients=True, outliers="tuning", classes=2)
    step: Tensor

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        step = DEFAULT_STEP
        if tuning := inputs.tuning:
            scores = tuning.map(lambda x: _scores(x, inputs.feature_fn, torch.tensor(STEPS)))
            step = STEPS[least_accepted(scores.unbind(1), tuning.is_negative)]
        self.keep(step=torch.tensor([step]))

    def score(self, features: Features, images: Tensor, feature_fn: FeatureFn) -> Tensor:
        return _scores(images, feature_fn, self.step)[:, 0]


def _scores(images: Tensor, feature_fn: FeatureFn, steps: Tensor) -> Tensor:
    def flattened(points: Tensor) -> Tensor:
        return feature_fn(points).logits / TEMPERATURE

    direction = descent_direction(lambda x: -flattened(x).log_softmax(1).max(1).values, images)
    scores = [-flattened(images + step * direction).softmax(1).amax(1) for step in steps]
    return torch.stack(scores, dim=1)
