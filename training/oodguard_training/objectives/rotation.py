"""Self-supervised rotation (Hendrycks et al., 2019).

Loss: CE(class) + CE(rotation). Score: -KL(uniform || p) + the mean CE of the four rotations.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.objectives.base import Batch, Objective

TURNS = 4


class Rotation(Objective):
    """A second head guesses by how many quarter turns the image was rotated."""

    outliers = "unused"

    @property
    def outputs(self) -> int:
        return self.classes + TURNS

    def loss(self, network: nn.Module, batch: Batch, outlier_weight: float) -> Tensor:
        logits, rotation_loss = self._run(network, batch.inliers)
        return functional.cross_entropy(logits, batch.labels) + rotation_loss.mean()

    def logits_and_score(self, network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, rotation_loss = self._run(network, images)
        divergence = self.outlier_loss(logits) - math.log(self.classes)
        return logits, rotation_loss - divergence

    def _run(self, network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """The upright images' class logits, and each image's mean rotation loss."""
        turned = [images]
        for _ in range(TURNS - 1):
            turned.append(turned[-1].flip(3).transpose(2, 3))
        outputs = network(torch.cat(turned)).reshape(TURNS, -1, self.outputs)
        guesses = outputs[:, :, self.classes :].log_softmax(dim=2)
        right = torch.stack([guesses[turn, :, turn] for turn in range(TURNS)])
        return outputs[0, :, : self.classes], -right.mean(dim=0)
