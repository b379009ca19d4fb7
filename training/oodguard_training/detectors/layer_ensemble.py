"""Detectors that take one measure at each stage, and join them by logistic regression."""

from collections.abc import Callable, Iterable
from typing import ClassVar

import torch
from torch import Tensor, nn

from oodguard_training.detectors.base import Detector, Features, Material
from oodguard_training.detectors.tuning import LayerRegression
from oodguard_training.networks.trunk import Taps


def layer_scores(measures: Iterable[nn.Module], layers: list[Tensor]) -> Tensor:
    """Apply each measure to its own layer, giving [N, layers]."""
    pairs = zip(measures, layers, strict=True)
    return torch.stack([measure(layer) for measure, layer in pairs], dim=1)


class LayerEnsemble(Detector):
    taps: ClassVar[Taps] = "stages"
    needs_contrast = takes_outliers = True
    measure: ClassVar[Callable[[], nn.Module]]

    def __init__(self, layer_count: int) -> None:
        super().__init__(layer_count)
        self.by_layer = nn.ModuleList(type(self).measure() for _ in range(layer_count))
        self.regression = LayerRegression()

    def fit_layers(self, material: Material) -> None:
        raise NotImplementedError

    def fit(self, material: Material) -> None:
        assert material.contrast is not None
        assert material.contrast_features is not None
        self.fit_layers(material)
        scores = layer_scores(self.by_layer, material.contrast_features.layers)
        self.regression.fit(scores, material.contrast.labels)

    def forward(self, features: Features) -> Tensor:
        scores: Tensor = self.regression(layer_scores(self.by_layer, features.layers))
        return scores
