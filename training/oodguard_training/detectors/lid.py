"""Local intrinsic dimensionality (Ma et al. 2018), at each layer, joined by logistic regression.

    LID = -k / sum_i log(r_i / r_k),  for the k nearest distances r_1 <= ... <= r_k

The paper measures against the other images of a test batch. A service needs a fixed bank.
"""

from typing import Self

import torch
from torch import Tensor, nn

from oodguard_training.detectors.base import Detector, Features, Fitted, Material
from oodguard_training.detectors.summary import balanced_sample
from oodguard_training.detectors.tuning import LayerRegression

NEIGHBOURS = 20
BANK_SIZE = 1000


class LayerDimensionality(Fitted):
    centre: Tensor
    bank: Tensor

    def fit(self, bank: Tensor) -> Self:
        return self.keep(centre=bank.mean(0), bank=(bank - bank.mean(0)).T)

    def forward(self, layer: Tensor) -> Tensor:
        point = layer - self.centre
        squares = point.square().sum(1, True) - 2 * point @ self.bank + self.bank.square().sum(0)
        nearest = squares.topk(min(NEIGHBOURS, self.bank.shape[1]), largest=False).values
        ratios = (nearest / nearest[:, -1:].clamp_min(1e-12)).clamp_min(1e-4)
        return -2 / ratios.log().mean(1).clamp_max(-1e-6)  # the distances are squared


class LocalIntrinsicDimensionality(Detector):
    taps = "stages"
    needs_contrast = takes_outliers = True

    def __init__(self, layer_count: int) -> None:
        super().__init__(layer_count)
        self.by_layer = nn.ModuleList(LayerDimensionality() for _ in range(layer_count))
        self.regression = LayerRegression()

    def fit(self, material: Material) -> None:
        assert material.contrast is not None
        assert material.contrast_features is not None
        kept = balanced_sample(material.labels, BANK_SIZE)
        banks = (LayerDimensionality().fit(layer[kept]) for layer in material.train.layers)
        self.by_layer = nn.ModuleList(banks)
        self.regression.fit(
            self._layer_scores(material.contrast_features), material.contrast.labels
        )

    def forward(self, features: Features) -> Tensor:
        scores: Tensor = self.regression(self._layer_scores(features))
        return scores

    def _layer_scores(self, features: Features) -> Tensor:
        pairs = zip(self.by_layer, features.layers, strict=True)
        return torch.stack([measure(layer) for measure, layer in pairs], dim=1)
