"""What a detector is, and what it may learn from."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard.images import Pixels
from oodguard_training.detectors import DETECTORS
from oodguard_training.models.stages import Taps
from oodguard_training.tensors import map_images


@dataclass(frozen=True)
class Features:
    """`layers` are pooled, with the network's final features last."""

    layers: list[Tensor]
    logits: Tensor
    head_input: Tensor
    """The final features as the last linear layer takes them."""


FeatureFn = Callable[[Tensor], Features]
"""Runs the network in torch, on images in [0, 1]."""


@dataclass(frozen=True)
class TuningSet:
    """Photos kept out of the fit, then negatives: images that should score higher."""

    pixels: Pixels
    is_negative: Tensor
    features: Features

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return map_images(function, self.pixels)


def without_gradients(images: Tensor) -> Features:
    raise UsageError(
        "This detector needs gradients, which an ONNX classifier does not give. Pass the "
        "architecture and --weights, or choose another detector."
    )


@dataclass(frozen=True)
class FitInputs:
    """What a detector may use beside features and labels. It asks for these in its `Needs`."""

    groups: Tensor | None = None
    """Photos with one number belong together. None if all are independent."""
    outliers: Features | None = None
    tuning: TuningSet | None = None
    feature_fn: FeatureFn = without_gradients
    last_linear: tuple[Tensor, Tensor] | None = None
    """The weights and bias from the final features to the logits."""

    def required_tuning(self) -> TuningSet:
        if self.tuning is None:
            raise UsageError("This detector is tuned, and was given nothing to tune on.")
        return self.tuning


NO_INPUTS = FitInputs()


@dataclass(frozen=True)
class Needs:
    layers: Taps = "final"
    gradients: bool = False
    """It moves the image along a gradient before scoring it."""
    outliers: Literal["unused", "features", "tuning"] = "unused"
    """How it takes `--outliers`: as `FitInputs.outliers`, or as the tuning set's negatives."""
    tuning: bool = False
    """It cannot do without a tuning set. FGSM copies stand in for missing outliers."""
    classes: int = 1
    nearest_mean_labels: bool = False
    """It labels by the nearest class mean, in place of the classifier."""


@dataclass(frozen=True)
class LeftOutClass:
    """What became of a class while it was left out of the fit."""

    label: int
    scores: Tensor
    accepted: float
    taken_for: int


@dataclass(frozen=True)
class Selection:
    """How a detector that compares scores chose its own."""

    chosen: str
    reason: str
    accepted_by_score: dict[str, float]
    left_out_classes: list[LeftOutClass]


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
    """`fit(features, labels)`, and then a score [N]. It reads the last `layer_count` layers."""

    needs: ClassVar[Needs] = Needs()
    rejects_far_outliers: ClassVar[bool] = False
    """If so, accepted blank frames point to a fault in the data, not in the method."""
    selection: Selection | None = None

    def __init__(self, layer_count: int = 1) -> None:
        super().__init__()
        self.layer_count = layer_count

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        """Learn what the score needs. A function of the logits alone needs nothing."""

    def score(self, features: Features, images: Tensor, feature_fn: FeatureFn) -> Tensor:
        """Only a detector that needs gradients uses more than the features."""
        scores: Tensor = self(features)
        return scores


def detector_class(name: str) -> type[Detector]:
    found: type[Detector] = resolve_name(f"oodguard_training.detectors.{DETECTORS[name]}")
    return found


def descent_direction(loss: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Minus the sign of the gradient, with zero counted as positive, as in the papers' code."""
    with torch.enable_grad():
        # Channels-last strides would put operators with no ONNX form in the backward pass.
        points = images.detach().contiguous().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(points).sum(), points)
    return 1 - 2 * (gradient >= 0).to(images.dtype)
