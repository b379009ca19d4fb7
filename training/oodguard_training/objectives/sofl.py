"""SOFL (Mohseni et al., 2020): CE + 5 CE(outliers, one of M self-assigned reject classes)."""

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.objectives.base import Objective, reject_log_odds


class Sofl(Objective):
    """Scores by the log-odds of the reject classes together."""

    @property
    def outputs(self) -> int:
        return self.classes + (10 if self.classes >= 100 else 5)

    def outlier_loss(self, outputs: Tensor) -> Tensor:
        predicted = outputs.argmax(dim=1)
        drawn = torch.randint_like(predicted, self.classes, self.outputs)
        labels = torch.where(predicted >= self.classes, predicted, drawn)
        return functional.cross_entropy(outputs, labels, reduction="none")

    def score(self, outputs: Tensor) -> Tensor:
        return reject_log_odds(outputs, self.classes)
