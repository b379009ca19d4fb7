"""Tuning a detector against negatives: outliers, or adversarial copies of held-out photos."""

from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oodguard_training.detectors.base import Fitted

# Around the usual 5%: the share accepted at one threshold alone is too noisy to choose by.
REJECT_RATES = (0.02, 0.05, 0.08, 0.11)


def accepted_share(inside: Tensor, outside: Tensor, rates: Iterable[float] = REJECT_RATES) -> float:
    """The share of `outside` accepted, averaged over thresholds that reject `rates` of `inside`."""
    thresholds = inside.quantile(1 - torch.tensor(list(rates)).to(inside))
    return float((outside[:, None] <= thresholds).float().mean())


def least_accepted(candidates: Iterable[Tensor], labels: Tensor) -> int:
    """Return the index of the scores that let the fewest negatives (label 1) through."""
    return int(np.argmin([accepted_share(s[labels == 0], s[labels == 1]) for s in candidates]))


class LayerRegression(Fitted):
    """The log-odds of being a negative, by logistic regression on one score from each layer."""

    weights: Tensor
    bias: Tensor

    def fit(self, scores: Tensor, labels: Tensor) -> Self:
        # The layers' scores differ in scale by orders of magnitude, and one penalty covers all.
        centre, spread = scores.mean(0), scores.std(0).clamp_min(1e-12)
        from sklearn.linear_model import LogisticRegression  # slow to import, and seldom used

        regression = LogisticRegression(max_iter=1000).fit((scores - centre) / spread, labels)
        weights = torch.tensor(regression.coef_[0]).float() / spread
        return self.keep(weights=weights, bias=float(regression.intercept_[0]) - weights @ centre)

    def forward(self, scores: Tensor) -> Tensor:
        return (scores * self.weights).sum(1) + self.bias
