"""Lee et al.'s feature ensemble: a Mahalanobis score at each stage, joined by logistic regression.

Features are raw, as in the paper. The covariances are shrunk, which matters only with few photos.
"""

from torch import nn

from oodguard_training.detectors.base import Material
from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.detectors.layer_ensemble import LayerEnsemble
from oodguard_training.detectors.mahalanobis import NearestMean


class MahalanobisEnsemble(LayerEnsemble):
    measure = NearestMean

    def fit_layers(self, material: Material) -> None:
        self.by_layer = nn.ModuleList(
            NearestMean().fit_shrunk(Gaussians.of(layer, material.labels))
            for layer in material.train.layers
        )
