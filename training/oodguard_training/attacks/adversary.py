"""The attack that outliers are trained against.

A network that only ever meets one radius, one step size and a noisy start learns what that attack
looks like, and falls to small steps from the clean image. So the varied attack draws all three for
each image. Small steps need many iterations to get anywhere, which is too costly for one training
step; so an image comes back several times, and its attack goes on from where it stopped.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from oodguard_training.attacks.pgd import LEVELS, Loss, per_image, pgd, random_start
from oodguard_training.transforms.randomness import Draw

RADIUS_RANGE = (0.125, 1.5)  # Times the recipe's radius, and then capped at that radius.
STEP_RANGE = (0.15, 0.6)  # Times the image's own radius.
NOISY_START_SHARE = 0.25


@dataclass(frozen=True)
class TrainingAttack:
    """The attack on outliers in training. The defaults are the paper's."""

    share: float = 0.0  # Of each batch's outliers.
    radius: float = 8 / 255
    step: float = 2 / 255
    steps: int = 5
    varied: bool = False  # Each image draws its own radius, start and step size.
    visits: int = 1  # How often an image returns, its attack going on from where it stopped.


class Adversary:
    """One round's uint8 outliers, and how far the attack on each has come."""

    def __init__(self, outliers: Tensor, attack: TrainingAttack, draw: Draw) -> None:
        self.outliers, self.attack, self.draw = outliers, attack, draw
        count = len(outliers)
        self.radii = torch.full((count,), attack.radius, device=draw.device)
        self.step_sizes = torch.full((count,), attack.step, device=draw.device)
        self.noisy = torch.ones(count, dtype=torch.bool, device=draw.device)
        if attack.varied:
            self.radii *= draw.uniform((count,), *RADIUS_RANGE).clamp(max=1)
            self.step_sizes = self.radii * draw.uniform((count,), *STEP_RANGE)
            self.noisy = draw.uniform((count,)) < NOISY_START_SHARE
        self.reached: dict[int, Tensor] = {}
        self.served = 0

    def next_batch(self, count: int, loss: Loss) -> Tensor:
        """The next `count` outliers as floats, the recipe's share of them attacked."""
        rows = (self.served + torch.arange(count)) % len(self.outliers)
        self.served += count
        images = self.outliers[rows].to(self.draw.device) / LEVELS
        attacked = round(self.attack.share * count)
        if attacked:
            images[:attacked] = self._attack(images[:attacked], rows[:attacked], loss)
        return images

    def _attack(self, images: Tensor, rows: Tensor, loss: Loss) -> Tensor:
        radii = self.radii[rows]
        noise_radii = per_image(radii * self.noisy[rows], images)
        fresh = random_start(images, noise_radii, self.draw.generator)
        keys = rows.tolist()
        start = torch.stack([self.reached.get(*pair) for pair in zip(keys, fresh, strict=True)])
        step, steps = self.step_sizes[rows], self.attack.steps
        points = pgd(loss, images, radius=radii, step=step, steps=steps, start=start)
        if self.attack.visits > 1:
            self.reached.update(zip(keys, points, strict=True))
        return points
