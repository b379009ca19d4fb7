"""The torch guard that `fit` makes: one backbone pass feeds the classifier and the score."""

from torch import Tensor, nn

from oodguard_training.backbone import Backbone
from oodguard_training.detectors.mahalanobis import Mahalanobis
from oodguard_training.head import LinearHead


class FeatureGuard(nn.Module):
    def __init__(self, backbone: Backbone, class_count: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = LinearHead(backbone.width, class_count)
        self.detector = Mahalanobis(backbone.width, class_count)
        self.architecture = {
            "builder": "features",
            "arguments": {"name": backbone.name, "size": backbone.size, "class_count": class_count},
        }

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(images)
        return self.head(features), self.detector(features)


def build(name: str, size: int, class_count: int) -> FeatureGuard:
    """Make an empty guard for a bundle's weights, with no download."""
    return FeatureGuard(Backbone(name, size, pretrained=False), class_count)
