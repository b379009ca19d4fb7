"""The classifier on frozen features: logistic regression with calibrated probabilities.

The penalty and the temperature are both chosen on cross-validated logits of the training photos,
so the photos that calibrate γ play no part.
"""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.data.splits import NEVER_LEFT_OUT, group_folds
from oodguard_training.detectors.base import Fitted
from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.guards.logistic import Spectrum, logits_of, regress, zeros

PENALTIES = (1.0, 0.1, 0.01)
UNTUNED_PENALTY = 0.03
FOLDS = 3
MOST_TUNING_PHOTOS = 10_000
ENOUGH_HELD_OUT = 3000  # To choose two numbers on. A fold of this size is the only one.


class LinearHead(Fitted):
    """Class logits from L2-normalised features."""

    weight: Tensor
    bias: Tensor

    def forward(self, directions: Tensor) -> Tensor:
        return functional.linear(directions, self.weight, self.bias)

    def fit(self, features: Tensor, labels: Tensor, groups: Tensor) -> Self:
        class_count = int(labels.max()) + 1
        inputs, centre, spread = _standardised(features)
        spectrum = Spectrum.of(inputs)
        penalty, inverse_temperature, start = _tune(inputs, labels, groups, class_count, spectrum)
        solution = regress(inputs, labels, penalty, start, spectrum)
        return self._keep_solution(solution * inverse_temperature, centre, spread)

    def fit_weighted(self, directions: Tensor, labels: Tensor, class_weights: Tensor) -> Self:
        """With a fixed penalty, for classes too small to choose one on."""
        inputs, centre, spread = _standardised(directions)
        start, spectrum = zeros(inputs, len(class_weights)), Spectrum.of(inputs)
        solution = regress(inputs, labels, UNTUNED_PENALTY, start, spectrum, class_weights)
        return self._keep_solution(solution, centre, spread)

    def _keep_solution(self, solution: Tensor, centre: Tensor, spread: Tensor) -> Self:
        weight = solution[:, :-1] / spread
        return self.keep(weight=weight, bias=solution[:, -1] - weight @ centre)

    def fit_generative(self, features: Tensor, labels: Tensor, groups: Tensor) -> Self:
        """Label by the nearest Gaussian instead (Lee et al. 2018), which needs no training."""
        directions, held = functional.normalize(features), _folds(labels, groups) == 0
        self._fit_gaussians(Gaussians.of(directions[~held], labels[~held]))
        inverse_temperature = _best_inverse_temperature(self(directions[held]), labels[held])[1]
        self._fit_gaussians(Gaussians.of(directions, labels))
        return self.keep(
            weight=self.weight * inverse_temperature, bias=self.bias * inverse_temperature
        )

    def _fit_gaussians(self, gaussians: Gaussians) -> None:
        offsets = gaussians.means - gaussians.centre
        weight = torch.linalg.solve(gaussians.shrunk_covariance, offsets.T).T
        self.keep(weight=weight, bias=-(weight * (gaussians.centre + offsets / 2)).sum(1))


def _standardised(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centred directions of unit spread, which makes one grid of penalties suit every backbone."""
    inputs = functional.normalize(features)
    centre = inputs.mean(0)
    inputs -= centre
    spread = (inputs.norm() / math.sqrt(len(inputs))).clamp_min(1e-6)
    return inputs.div_(spread), centre, spread


def _tune(
    inputs: Tensor, labels: Tensor, groups: Tensor, class_count: int, spectrum: Spectrum
) -> tuple[float, float, Tensor]:
    """The penalty and inverse temperature with the lowest held-out cross-entropy, and the folds'
    mean solution, from which the full fit has less far to go.
    """
    sample = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    sample = sample[:MOST_TUNING_PHOTOS]
    inputs, labels = inputs[sample], labels[sample]
    fold_of = _folds(labels, groups[sample])
    logits = inputs.new_empty(len(PENALTIES), len(labels), class_count)
    means = [zeros(inputs, class_count) for _ in PENALTIES]
    folds = 1 if (fold_of == 0).sum() >= ENOUGH_HELD_OUT else FOLDS
    for fold in range(folds):
        held = fold_of == fold
        rows, solution = inputs[~held], zeros(inputs, class_count)
        for index, penalty in enumerate(PENALTIES):
            solution = regress(rows, labels[~held], penalty, solution, spectrum)
            logits[index, held] = logits_of(inputs[held], solution)
            means[index] += solution / folds
    tested = (fold_of != NEVER_LEFT_OUT) & (fold_of < folds)
    fits = [_best_inverse_temperature(candidate[tested], labels[tested]) for candidate in logits]
    best = min(range(len(PENALTIES)), key=lambda index: fits[index][0])
    return PENALTIES[best], fits[best][1], means[best]


def _folds(labels: Tensor, groups: Tensor) -> Tensor:
    return torch.from_numpy(group_folds(labels.numpy(), groups.numpy(), FOLDS))


def _best_inverse_temperature(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    from scipy.optimize import minimize_scalar  # slow to import

    if not len(labels):
        return 0.0, 1.0
    # Platt's smoothing: n photos with no error justify odds of about n to 1, not certainty.
    smoothing = 1 / (len(labels) + 2)

    def loss(log_scale: float) -> float:
        scaled = logits * math.exp(log_scale)
        return float(functional.cross_entropy(scaled, labels, label_smoothing=smoothing))

    result = minimize_scalar(loss, bounds=(-9, 3), method="bounded", options={"xatol": 0.01})
    return float(result.fun), math.exp(result.x)
