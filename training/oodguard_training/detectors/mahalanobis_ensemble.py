"""Lee et al.'s feature ensemble: a Mahalanobis score at each stage, joined by logistic regression.

Features are raw, as in the paper. The covariances are shrunk, which matters only with few photos.
"""

from torch import Tensor, nn

from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.detectors.layer_ensemble import LayerEnsemble
from oodguard_training.detectors.mahalanobis import NearestMean


class MahalanobisEnsemble(LayerEnsemble):
    measure = NearestMean

    def fit_layer(self, layer: Tensor, labels: Tensor) -> nn.Module:
        return NearestMean().fit_shrunk(Gaussians.of(layer, labels))
