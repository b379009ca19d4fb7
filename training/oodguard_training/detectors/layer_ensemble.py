"""Detectors that take one measure at each stage, and join them by logistic regression."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from oodguard_training.detectors.base import NO_INPUTS, Detector, Features, FitInputs, Needs
from oodguard_training.detectors.tuning import LayerRegression


class LayerEnsemble(Detector):
    needs = Needs(layers="stages", outliers="tuning", tuning=True)
    measure: ClassVar[Callable[[], nn.Module]]

    def __init__(self, layer_count: int) -> None:
        super().__init__(layer_count)
        self.by_layer = nn.ModuleList(type(self).measure() for _ in range(layer_count))
        self.regression = LayerRegression()

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        tuning = inputs.required_tuning()
        self.fit_layers(features.layers, labels)
        self.regression.fit(self.layer_scores(tuning.features.layers), tuning.is_negative)

    def fit_layers(self, layers: list[Tensor], labels: Tensor) -> None:
        used = layers[-self.layer_count :]
        self.by_layer = nn.ModuleList(self.fit_layer(layer, labels) for layer in used)

    def fit_layer(self, layer: Tensor, labels: Tensor) -> nn.Module:
        raise NotImplementedError

    def layer_scores(self, layers: list[Tensor]) -> Tensor:
        """Each layer's measure, as [N, layers]."""
        pairs = zip(self.by_layer, layers[-self.layer_count :], strict=True)
        return torch.stack([measure(layer) for measure, layer in pairs], dim=1)

    def candidate_scores(self, layers: list[Tensor]) -> Tensor:
        """`layer_scores` under each setting that an evaluation may tune: [N, settings, layers]."""
        return self.layer_scores(layers)[:, None]

    def forward(self, features: Features) -> Tensor:
        scores: Tensor = self.regression(self.layer_scores(features.layers))
        return scores
