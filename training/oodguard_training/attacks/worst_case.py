"""The worst version of each image that any attack has found, as the served graph scores it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from oodguard_training.attacks.pgd import LEVELS, Loss
from oodguard_training.tensors import to_levels


@dataclass(frozen=True)
class AttackTarget:
    """A score to lower, on float [N, 3, H, W] images.

    `served` has the last word. `differentiable` is its network in torch, where there is one.
    """

    served: Loss
    differentiable: Loss | None
    device: torch.device
    batch_size: int
    side: int  # The shorter one, of the served input.

    def negated(self) -> AttackTarget:
        """The target of an attacker who wants images rejected."""
        served, network = self.served, self.differentiable
        return replace(
            self,
            served=lambda images: -served(images),
            differentiable=None if network is None else lambda images: -network(images),
        )


@dataclass(frozen=True)
class Attack:
    """`run(clean, worst so far)` proposes a new version of each image in a batch."""

    name: str
    run: Callable[[Tensor, Tensor], Tensor]


@dataclass
class WorstCase:
    """uint8 [N, 3, H, W] images, their lowest-scoring versions, and the attack behind each."""

    clean: Tensor
    pixels: Tensor
    scores: Tensor
    found_by: list[str]

    @classmethod
    def unattacked(cls, clean: Tensor, scores: Tensor) -> WorstCase:
        return cls(clean, clean.clone(), scores.double().clone(), ["clean"] * len(clean))

    def copy(self) -> WorstCase:
        return WorstCase(self.clean, self.pixels.clone(), self.scores.clone(), [*self.found_by])

    def short_of(self, goal: float) -> Tensor:
        """The indices of the images that do not yet score below `goal`."""
        return (self.scores >= goal).nonzero()[:, 0]

    def attempt(self, attack: Attack, target: AttackTarget, batch: Tensor) -> None:
        """Attack the images with these indices, and keep what is worse."""
        clean, worst = (p[batch].to(target.device) / LEVELS for p in (self.clean, self.pixels))
        # Only what can be uploaded counts: whole levels, judged by the graph that is served.
        pixels = to_levels(attack.run(clean, worst))
        self._keep_worse(batch, pixels.cpu(), target.served(pixels / LEVELS).cpu(), attack.name)

    def absorb(self, other: WorstCase, name: str) -> None:
        """Count what another search found on the same images."""
        self._keep_worse(torch.arange(len(self.clean)), other.pixels, other.scores, name)

    def _keep_worse(self, batch: Tensor, pixels: Tensor, scores: Tensor, name: str) -> None:
        worse = scores < self.scores[batch]
        self.pixels[batch[worse]], self.scores[batch[worse]] = pixels[worse], scores[worse].double()
        for index in batch[worse].tolist():
            self.found_by[index] = name
