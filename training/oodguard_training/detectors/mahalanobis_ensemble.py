"""Lee et al.'s feature ensemble: a Mahalanobis score at each stage, joined by logistic regression.

Features are raw, as in the paper. The covariances are shrunk, which matters only with few photos.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from oodguard_training.detectors.base import Detector, Features, Material
from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.detectors.mahalanobis import NearestMean
from oodguard_training.detectors.tuning import LayerRegression
from oodguard_training.networks.trunk import Taps


class MahalanobisEnsemble(Detector):
    taps: ClassVar[Taps] = "stages"
    needs_contrast = takes_outliers = True

    def __init__(self, layer_count: int) -> None:
        super().__init__(layer_count)
        self.by_layer = nn.ModuleList(NearestMean() for _ in range(layer_count))
        self.regression = LayerRegression()

    def fit(self, material: Material) -> None:
        assert material.contrast is not None
        assert material.contrast_features is not None
        self.fit_gaussians(material)
        self.regression.fit(
            self._layer_scores(material.contrast_features), material.contrast.labels
        )

    def fit_gaussians(self, material: Material) -> None:
        self.by_layer = nn.ModuleList(
            NearestMean().fit_shrunk(Gaussians.of(layer, material.labels))
            for layer in material.train.layers
        )

    def forward(self, features: Features) -> Tensor:
        scores: Tensor = self.regression(self._layer_scores(features))
        return scores

    def _layer_scores(self, features: Features) -> Tensor:
        pairs = zip(self.by_layer, features.layers, strict=True)
        return torch.stack([distance(layer) for distance, layer in pairs], dim=1)
