"""Trained networks as guards: images in, class logits and an OOD score out."""

from typing import Any

import torch
from torch import Tensor

from oodguard.images import InputSpec
from oodguard_training.guards.base import Stages, TorchGuard
from oodguard_training.models.hooks import tap
from oodguard_training.models.normalisation import Normalisation
from oodguard_training.models.trainable import Network, soften
from oodguard_training.objectives import OBJECTIVES

MEDIAN_DEPTH = 6.0  # How far below zero a typical inlier's standardised score lies.
# The sentinel is the quicker to turn away good photos from another source, so it must be surer.
SENTINEL_HANDICAP = 2.5


class TrainedGuard(TorchGuard):
    """One network, scored by the method that trained it."""

    def __init__(
        self,
        method: str,
        classes: int,
        network: str,
        size: int,
        *,
        pretrained: bool = False,
        soft: bool = False,
    ) -> None:
        super().__init__()
        self.soft = soft
        objective = OBJECTIVES[method](classes)
        self.network = Network(network, objective.outputs, size, pretrained=pretrained)
        # Not the objective itself, whose parameters are not served.
        self.logits_and_score = objective.logits_and_score

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.logits_and_score(
            self.network, soften(images, self.network.size) if self.soft else images
        )

    def logits(self, images: Tensor) -> Tensor:
        return self.forward(images)[0]

    def stages(self, spec: InputSpec) -> Stages:
        network, side = self.network, self.network.size
        seen = InputSpec(height=side, width=side)
        tapped = tap(network.backbone, Normalisation(), seen, "stages", is_classifier=False)
        return Stages(tapped.layers, lambda x: tapped.to(x.device).parts(network.prepare(x)))


class JoinedGuard(TorchGuard):
    """A classifier and a sentinel, either of which can reject an image.

    The score is a smooth maximum of their two standardised scores. It is never below either, so an
    attacker who fools one network has gained nothing until the other is fooled too.
    """

    centres: Tensor
    scales: Tensor

    def __init__(self, classifier: TrainedGuard, sentinel: TrainedGuard) -> None:
        super().__init__()
        self.classifier, self.sentinel = classifier, sentinel
        self.register_buffer("centres", torch.zeros(2))
        self.register_buffer("scales", torch.ones(2))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, scores = self.separate(images)
        return logits, torch.logsumexp((scores - self.centres) / self.scales, dim=1)

    def logits(self, images: Tensor) -> Tensor:
        return self.classifier.logits(images)

    def stages(self, spec: InputSpec) -> Stages:
        return self.classifier.stages(spec)

    def separate(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and both networks' raw scores as [N, 2]."""
        logits, score = self.classifier(images)
        return logits, torch.stack([score, self.sentinel(images)[1]], dim=1)

    def balance(self, scores: Tensor, reject_rate: float) -> None:
        """From inliers' `separate` scores, bring both networks to one scale."""
        self.centres = scores.quantile(1 - reject_rate / 2, dim=0)
        spread = self.centres - scores.quantile((1 - reject_rate / 2) / 2, dim=0)
        self.scales = spread.clamp(min=1e-3) / MEDIAN_DEPTH
        self.centres[1] += SENTINEL_HANDICAP * self.scales[1]


def build_guard(classifier: dict[str, Any], sentinel: dict[str, Any] | None = None) -> TorchGuard:
    """An untrained guard of the shape that a bundle's manifest describes."""
    if sentinel is None:
        return TrainedGuard(**classifier)
    return JoinedGuard(TrainedGuard(**classifier), TrainedGuard(**sentinel))
