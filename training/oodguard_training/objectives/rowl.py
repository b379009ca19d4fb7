"""ROWL (Sehwag et al., 2019): adversarial training with a fixed outlier sample as class K+1."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.attacks.adversary import TrainingAttack
from oodguard_training.attacks.pgd import project, random_start
from oodguard_training.objectives.base import Batch, Objective


class Rowl(Objective):
    """CE(clean) + CE(attacked), where inliers are attacked too."""

    @property
    def outputs(self) -> int:
        return self.classes + 1

    def perturb(
        self,
        network: nn.Module,
        batch: Batch,
        attack: TrainingAttack,
        generator: torch.Generator | None,
    ) -> Batch:
        """Every image and its attacked copy, all labelled."""
        clean = torch.cat([batch.inliers, batch.outliers])
        labels = functional.pad(batch.labels, (0, len(batch.outliers)), value=self.classes)
        radius = attack.radius
        # Not `pgd`: the target changes at each step, so there is no best iterate to keep.
        attacked = random_start(clean, radius, generator)
        for _ in range(attack.steps):
            wrong = (labels + torch.randint_like(labels, 1, self.outputs)) % self.outputs
            loss = functional.cross_entropy(network(attacked.requires_grad_()), wrong)
            (gradient,) = torch.autograd.grad(loss, attacked)
            moved = attacked.detach() - attack.step * gradient.sign()
            attacked = project(moved, clean, radius)
        return Batch(torch.cat([clean, attacked]), labels.repeat(2), batch.outliers[:0])

    def loss(self, network: nn.Module, batch: Batch, outlier_weight: float) -> Tensor:
        return 2 * super().loss(network, batch, outlier_weight)

    def score(self, outputs: Tensor) -> Tensor:
        """The margin of class K+1. The paper uses only its sign, which cannot be calibrated."""
        return outputs[:, self.classes] - outputs[:, : self.classes].amax(dim=1)
