"""The guard that `fit` makes: a frozen network, and a judge that reads its features."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.detectors.base import Detector, Features
from oodguard_training.fitting.head import LinearHead
from oodguard_training.fitting.offsets import Allowances, ClassLevels
from oodguard_training.fitting.options import DETECTORS

if TYPE_CHECKING:
    from oodguard_training.networks.tapped import TappedNetwork


def detector_class(name: str) -> type[Detector]:
    found: type[Detector] = resolve_name(f"oodguard_training.detectors.{DETECTORS[name]}")
    return found


class Judge(nn.Module):
    """Maps a trunk's rows to logits, score and embedding. With no head, the logits pass through."""

    def __init__(
        self,
        detector: str,
        widths: list[int],
        *,
        layer_count: int | None = None,
        head: bool = False,
        levels: bool = False,
        allowances: bool = False,
    ) -> None:
        super().__init__()
        self.method, self.widths = detector, widths
        self.detector = detector_class(detector)(layer_count or len(widths))
        self.head = LinearHead() if head else None
        self.levels = ClassLevels() if levels else None
        self.allowances = Allowances() if allowances else None

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.read(rows)
        score = self.shifted(self.detector(features), features.logits)
        return features.logits, score, functional.normalize(features.layers[-1])

    def layers(self, rows: Tensor) -> list[Tensor]:
        return list(rows[:, : sum(self.widths)].split(self.widths, dim=1))

    def read(self, rows: Tensor) -> Features:
        return self.read_parts([*self.layers(rows), rows[:, sum(self.widths) :]])

    def read_parts(self, parts: list[Tensor]) -> Features:
        layers = parts[: len(self.widths)]
        if self.head is None:
            return Features(layers, parts[-1], layers[-1])
        directions = functional.normalize(layers[-1])
        return Features(layers, self.head(directions), directions)

    def shifted(self, score: Tensor, logits: Tensor) -> Tensor:
        for shift in filter(None, (self.levels, self.allowances)):
            score = shift(score, logits)
        return score

    def recipe(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) is not None for name in ("head", "levels", "allowances")}
        sizes = {"widths": self.widths, "layer_count": self.detector.layer_count}
        return {"detector": self.method, **sizes, **parts}


class FeatureGuard(nn.Module):
    def __init__(self, network: "TappedNetwork", judge: Judge) -> None:
        super().__init__()
        self.network, self.judge = network, judge

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.see(images)
        score = self.judge.detector.score(features, images, self.see)
        return features.logits, self.judge.shifted(score, features.logits)

    def see(self, images: Tensor) -> Features:
        # In parts, so that an early layer's gradient does not run through the later ones.
        return self.judge.read_parts(self.network.parts(images))


def build(network: dict[str, Any], judge: dict[str, Any], **_: object) -> FeatureGuard:
    """Make an empty guard for a bundle's weights."""
    # Not at the top: timm is slow to import, and add-class has no use for it.
    from oodguard_training.networks.backbone import rebuild_network

    return FeatureGuard(rebuild_network(**network), Judge(**judge))
