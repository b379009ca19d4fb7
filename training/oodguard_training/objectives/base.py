"""What every training objective provides, and the formulas that several of them share."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.attacks.adversary import TrainingAttack


@dataclass(frozen=True)
class Batch:
    """One step's images, as floats in [0, 1]. `outliers` is empty for methods that use none."""

    inliers: Tensor
    labels: Tensor
    outliers: Tensor
    progress: float = 1.0  # The share of the run's steps that are done.


class Objective(nn.Module):
    """A loss, and the score that goes with it. Its own parameters serve training alone."""

    outliers: ClassVar[Literal["unused", "optional", "required"]] = "required"

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    @property
    def outputs(self) -> int:
        """How many numbers the network gives: the class logits first, then the method's own."""
        return self.classes

    def prepare(self, inliers: Tensor, outliers: Tensor, generator: torch.Generator) -> None:
        """Look at uint8 samples of both sides before training, if the recipe asks for that."""

    def perturb(
        self,
        network: nn.Module,
        batch: Batch,
        attack: TrainingAttack,
        generator: torch.Generator | None,
    ) -> Batch:
        """Change the batch before the step, with the network in evaluation mode."""
        return batch

    def loss(self, network: nn.Module, batch: Batch, outlier_weight: float) -> Tensor:
        """Cross-entropy on the inliers plus the weighted outlier term."""
        # One pass for both sides: with separate batch statistics, BatchNorm would tell them apart.
        outputs = network(torch.cat([batch.inliers, batch.outliers]))
        count = len(batch.inliers)
        loss = functional.cross_entropy(outputs[:count], batch.labels)
        if len(batch.outliers):
            loss = loss + outlier_weight * self.outlier_loss(outputs[count:]).mean()
        return loss

    def outlier_loss(self, outputs: Tensor) -> Tensor:
        """The loss of each outlier; by default, the cross-entropy to the uniform distribution."""
        return torch.logsumexp(outputs, dim=1) - outputs.mean(dim=1)

    def attack_loss(self, outputs: Tensor) -> Tensor:
        """What an attack on an outlier minimises in training."""
        return -self.outlier_loss(outputs)

    def score(self, outputs: Tensor) -> Tensor:
        """The OOD score; by default, the log-odds against the most probable class.

        That ranks images as the negated maximum softmax probability does, and does not saturate.
        """
        top = outputs.topk(self.classes, dim=1).values
        return torch.logsumexp(top[:, 1:], dim=1) - top[:, 0]

    def logits_and_score(self, network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """The class logits and the OOD score, as they are served."""
        outputs = network(images)
        return outputs[:, : self.classes], self.score(outputs)


def reject_log_odds(outputs: Tensor, classes: int) -> Tensor:
    """The log-odds of the outputs that follow the first `classes`, taken together."""
    return torch.logsumexp(outputs[:, classes:], 1) - torch.logsumexp(outputs[:, :classes], 1)
