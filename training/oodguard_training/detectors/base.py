"""What a detector is, and what it may learn from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from oodguard.images import Pixels
from oodguard_training.detectors.summary import Summary
from oodguard_training.networks.trunk import Taps
from oodguard_training.tensors import to_images

TORCH_BATCH = 16


@dataclass(frozen=True)
class Features:
    """`layers` are pooled, with the network's final features last."""

    layers: list[Tensor]
    logits: Tensor
    head_input: Tensor
    """The final features as the last linear layer takes them."""


See = Callable[[Tensor], Features]
"""Runs the network in torch, on images in [0, 1]."""


@dataclass(frozen=True)
class Contrast:
    """Photos kept out of the fit, and as many that should score higher, to tune on."""

    inliers: Pixels
    negatives: Pixels

    @property
    def labels(self) -> Tensor:
        return torch.cat([torch.zeros(len(self.inliers)), torch.ones(len(self.negatives))])

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to the images in small batches: the inliers, then the negatives."""
        pixels = torch.cat([torch.from_numpy(self.inliers), torch.from_numpy(self.negatives)])
        return torch.cat([function(to_images(part)) for part in pixels.split(TORCH_BATCH)])


@dataclass(frozen=True)
class Material:
    summary: Summary
    train: Features
    labels: Tensor
    last_linear: tuple[Tensor, Tensor] | None = None
    contrast: Contrast | None = None
    contrast_features: Features | None = None
    see: See | None = None


class Fitted(nn.Module):
    """A module whose buffers get their shapes from the data, or from the weights loaded."""

    def keep(self, **tensors: Tensor) -> Self:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float().contiguous())
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        names = {name.removeprefix(prefix): name for name in state_dict if name.startswith(prefix)}
        self.keep(**{own: state_dict[name] for own, name in names.items() if "." not in own})
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)


class Detector(Fitted):
    """Maps features to a score [N]."""

    taps: ClassVar[Taps] = "final"
    needs_contrast: ClassVar[bool] = False
    takes_outliers: ClassVar[bool] = False
    """Whether `--outliers` is of use to it."""

    def __init__(self, layer_count: int = 1) -> None:
        super().__init__()
        self.layer_count = layer_count

    def fit(self, material: Material) -> None:
        """Learn what the score needs. A function of the logits alone needs nothing."""

    def score(self, features: Features, images: Tensor, see: See) -> Tensor:
        scores: Tensor = self(features)
        return scores


class SummaryDetector(Detector):
    """Fitted on the summary alone, so that it can take new classes without the old photos."""

    def fit(self, material: Material) -> None:
        self.refit(material.summary)

    def refit(self, summary: Summary) -> None:
        raise NotImplementedError


class SteppingDetector(Detector):
    """Overrides `score` to move the image along a gradient first."""


def descent_direction(loss: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Minus the sign of the gradient, with zero counted as positive, as in the papers' code."""
    with torch.enable_grad():
        # Channels-last strides would put operators with no ONNX form in the backward pass.
        points = images.detach().contiguous().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(points).sum(), points)
    return 1 - 2 * (gradient >= 0).to(images.dtype)
