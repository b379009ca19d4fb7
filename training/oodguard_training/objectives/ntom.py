"""NTOM (Chen et al., 2021): CE + CE(outliers, K+1), on outliers mined by their score."""

from torch import Tensor

from oodguard_training.objectives.base import Objective, reject_log_odds


class Ntom(Objective):
    """Gives outliers a class of their own, and scores by its log-odds."""

    @property
    def outputs(self) -> int:
        return self.classes + 1

    def outlier_loss(self, outputs: Tensor) -> Tensor:
        return -outputs.log_softmax(dim=1)[:, self.classes]

    def score(self, outputs: Tensor) -> Tensor:
        return reject_log_odds(outputs, self.classes)
