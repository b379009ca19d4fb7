"""The guard that `fit` makes: a frozen network, a scoring head, and any classes added later."""

from typing import Any

from torch import Tensor, nn

from oodguard.images import InputSpec
from oodguard_training.detectors.base import Features
from oodguard_training.guards.added_classes import AddedClasses
from oodguard_training.guards.base import Stages, TorchGuard
from oodguard_training.guards.scoring_head import ScoringHead
from oodguard_training.guards.taught import TaughtHead
from oodguard_training.models.ensemble import create_ensemble
from oodguard_training.models.hooks import TappedNetwork, tap
from oodguard_training.models.loader import create_model
from oodguard_training.models.normalisation import Normalisation


class FeatureGuard(TorchGuard):
    def __init__(
        self, network: TappedNetwork, scoring_head: ScoringHead, additions: int = 0
    ) -> None:
        super().__init__()
        self.network, self.scoring_head = network, scoring_head
        self.additions = nn.ModuleList(AddedClasses() for _ in range(additions))
        self.taught: TaughtHead | None = None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(images)
        score = self.scoring_head.detector.score(features, images, self.features)
        outputs = self.scoring_head.outputs(features, score)
        for addition in self.additions:
            outputs = addition(*outputs)
        logits, score, embedding = outputs
        return logits, self.taught(score, embedding) if self.taught else score

    def features(self, images: Tensor) -> Features:
        # In parts, so that an early layer's gradient does not run through the later ones.
        return self.scoring_head.read_parts(self.network.parts(images))

    def logits(self, images: Tensor) -> Tensor:
        return self.forward(images)[0] if self.additions else self.features(images).logits

    def stages(self, spec: InputSpec) -> Stages:
        network = self.network
        has_logits = self.scoring_head.head is None or network.last is not None
        if network.taps != "stages":
            rule = network.normalise.rule
            network = tap(network.model, rule, spec, "stages", is_classifier=has_logits)
        end = -1 if has_logits else None
        return Stages(network.layers, lambda x: network.to(x.device).parts(x)[:end])


def build_guard(
    network: dict[str, Any], judge: dict[str, Any], additions: int = 0, **_: object
) -> FeatureGuard:
    """An empty guard of the shape that a bundle's manifest describes, under its stored keys."""
    taps = dict(network)
    recipe, rule = taps.pop("model"), Normalisation(**taps.pop("rule"))
    model = create_ensemble(**recipe) if "members" in recipe else create_model(**recipe)
    scoring_head = ScoringHead.from_record(judge)
    return FeatureGuard(TappedNetwork(model, rule, **taps), scoring_head, additions)
