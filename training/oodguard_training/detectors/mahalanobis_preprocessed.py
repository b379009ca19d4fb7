"""Lee et al.'s input pre-processing: a step towards the nearest class mean, then the score.

    x' = x - e sign(grad min_c d_c(x)),  s = min_c d_c(x')

Each layer takes its own step. All share one size e, the best of a grid against the negatives.
"""

from functools import partial

import torch
from torch import Tensor

from oodguard_training.detectors.base import (
    NO_INPUTS,
    FeatureFn,
    Features,
    FitInputs,
    Needs,
    descent_direction,
)
from oodguard_training.detectors.mahalanobis_ensemble import MahalanobisEnsemble
from oodguard_training.detectors.tuning import LayerRegression, least_accepted

STEPS = (0.0, 0.0005, 0.001, 0.002, 0.005, 0.01)


class PreprocessedEnsemble(MahalanobisEnsemble):
    """The paper's full method."""

    needs = Needs(layers="stages", gradients=True, outliers="tuning", tuning=True)
    step: Tensor

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        tuning, steps = inputs.required_tuning(), torch.tensor(STEPS)
        self.fit_layers(features.layers, labels)
        negative = tuning.is_negative
        by_step = tuning.map(lambda x: self._stepped(x, inputs.feature_fn, steps)).unbind(1)
        # As in the paper, one half fits the regression and the other chooses the step.
        trials = (self._joined(LayerRegression(), s[::2], negative[::2])(s[1::2]) for s in by_step)
        best = least_accepted(trials, negative[1::2])
        self._joined(self.regression, by_step[best], negative)
        self.keep(step=torch.tensor([STEPS[best]]))

    def score(self, features: Features, images: Tensor, feature_fn: FeatureFn) -> Tensor:
        scores: Tensor = self.regression(self._stepped(images, feature_fn, self.step)[:, 0])
        return scores

    def _joined(
        self, regression: LayerRegression, scores: Tensor, labels: Tensor
    ) -> LayerRegression:
        return regression.fit(scores, labels)

    def _stepped(self, images: Tensor, feature_fn: FeatureFn, steps: Tensor) -> Tensor:
        """Return scores [N, steps, layers]."""

        def distance(index: int, points: Tensor) -> Tensor:
            layer = feature_fn(points).layers[index - self.layer_count]
            distances: Tensor = self.by_layer[index](layer)
            return distances

        scores = []
        for index in range(len(self.by_layer)):
            direction = descent_direction(partial(distance, index), images)
            moved = [distance(index, images + step * direction) for step in steps]
            scores.append(torch.stack(moved, dim=1))
        return torch.stack(scores, dim=2)


class Preprocessed(PreprocessedEnsemble):
    """The final layer alone, whose distance is the score as it is."""

    needs = Needs(gradients=True, outliers="tuning", tuning=True)

    def _joined(
        self, regression: LayerRegression, scores: Tensor, labels: Tensor
    ) -> LayerRegression:
        return regression.keep(weights=torch.eye(scores.shape[1])[-1], bias=torch.zeros(()))
