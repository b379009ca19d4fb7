"""A guard whose score is never below a certified detector's, and so has a proven lower bound."""

from copy import deepcopy
from typing import Self

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from oodguard.bundle import Bundle
from oodguard.bundle.files import CERTIFIED
from oodguard.images import InputSpec, Pixels
from oodguard_training.attacks.pgd import LEVELS
from oodguard_training.guards.base import Stages, TorchGuard
from oodguard_training.models.interval import Box, IntervalNetwork, Shape, rounding_error


class CertifiedScore(nn.Module):
    """The small network's log-odds of an outlier, on the scale of the guard's own score."""

    slope: Tensor
    intercept: Tensor

    def __init__(self, network: IntervalNetwork) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("slope", torch.ones(()))
        self.register_buffer("intercept", torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        odds: Tensor = self.network(images)
        return self.intercept - self.slope * odds

    @torch.no_grad()
    def lower_bound(self, pixels: Pixels, levels: int) -> Tensor:
        """No image within `levels` of each of these scores less in a single-precision graph."""
        images = torch.tensor(pixels, dtype=torch.float64).permute(0, 3, 1, 2) / LEVELS
        exact = deepcopy(self).double()
        odds = exact.network.highest(Box.around(images, levels / LEVELS), rounding=True)
        margin = rounding_error(2, exact.intercept.abs() + exact.slope * odds.abs())
        return exact.intercept - exact.slope * odds - margin

    def to_file(self) -> bytes:
        tensors = {**self.state_dict(), "shapes": torch.tensor(self.network.shapes)}
        return save({name: each.contiguous() for name, each in tensors.items()})

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> Self:
        tensors = load(bundle.read(CERTIFIED))
        score = cls(IntervalNetwork([Shape(*row) for row in tensors.pop("shapes").tolist()]))
        score.load_state_dict(tensors)
        return score.eval().requires_grad_(False)


class HardenedGuard(TorchGuard):
    def __init__(self, guard: TorchGuard, certified: CertifiedScore) -> None:
        super().__init__()
        self.guard, self.certified = guard, certified

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, score = self.guard(images)
        return logits, torch.maximum(score, self.certified(images))

    def logits(self, images: Tensor) -> Tensor:
        return self.guard.logits(images)

    def stages(self, spec: InputSpec) -> Stages:
        return self.guard.stages(spec)
