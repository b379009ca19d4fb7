"""Local intrinsic dimensionality (Ma et al. 2018), at each layer, joined by logistic regression.

    LID = -k / sum_i log(r_i / r_k),  for the k nearest distances r_1 <= ... <= r_k

The paper measures against the other images of a test batch. A service needs a fixed bank.
"""

from typing import Self

import torch
from torch import Tensor, nn

from oodguard_training.detectors.base import (
    Fitted,
)
from oodguard_training.detectors.layer_ensemble import LayerEnsemble
from oodguard_training.detectors.sampling import balanced_sample

NEIGHBOURS = 20
NEIGHBOUR_GRID = range(10, 100, 10)
BANK_SIZE = 1000


class LayerDimensionality(Fitted):
    centre: Tensor
    bank: Tensor

    def fit(self, bank: Tensor) -> Self:
        return self.keep(centre=bank.mean(0), bank=(bank - bank.mean(0)).T)

    def forward(self, layer: Tensor, neighbours: int = NEIGHBOURS) -> Tensor:
        point = layer - self.centre
        squares = point.square().sum(1, True) - 2 * point @ self.bank + self.bank.square().sum(0)
        nearest = squares.topk(min(neighbours, self.bank.shape[1]), largest=False).values
        ratios = (nearest / nearest[:, -1:].clamp_min(1e-12)).clamp_min(1e-4)
        return -2 / ratios.log().mean(1).clamp_max(-1e-6)  # the distances are squared


class LocalIntrinsicDimensionality(LayerEnsemble):
    measure = LayerDimensionality

    def fit_layer(self, layer: Tensor, labels: Tensor) -> nn.Module:
        return LayerDimensionality().fit(layer[balanced_sample(labels, BANK_SIZE)])

    def candidate_scores(self, layers: list[Tensor]) -> Tensor:
        pairs = zip(self.by_layer, layers[-self.layer_count :], strict=True)
        by_layer = [torch.stack([lid(layer, k) for k in NEIGHBOUR_GRID], 1) for lid, layer in pairs]
        return torch.stack(by_layer, dim=2)
