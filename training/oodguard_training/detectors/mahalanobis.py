"""The Mahalanobis score (Lee et al. 2018), on L2-normalised features.

    s(x) = min_c (h - mu_c)' inv(S) (h - mu_c),  h = f(x) / |f(x)|

S is the covariance that all classes share, shrunk towards a sphere by Ledoit and Wolf's rule.
Without shrinkage the score fails silently when there are fewer photos than dimensions.
"""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

LEAST_SHRINKAGE = 1e-3


class Mahalanobis(nn.Module):
    centre: Tensor
    whitening: Tensor
    whitened_means: Tensor

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("whitened_means", torch.zeros(class_count, width))

    def forward(self, features: Tensor) -> Tensor:
        # Centring first keeps the expanded square below from cancelling in single precision.
        point = (functional.normalize(features) - self.centre) @ self.whitening
        means = self.whitened_means
        nearest = (means.square().sum(1) - 2 * point @ means.T).amin(1)
        return point.square().sum(1) + nearest

    def fit(self, features: Tensor, labels: Tensor) -> Self:
        points = functional.normalize(features.double())
        sums = points.new_zeros(self.whitened_means.shape).index_add_(0, labels, points)
        means = sums / labels.bincount(minlength=len(sums))[:, None]
        variances, axes = torch.linalg.eigh(shrunk_covariance(points - means[labels]))
        self.centre.copy_(points.mean(0))
        self.whitening.copy_(axes / variances.sqrt())
        self.whitened_means.copy_((means - points.mean(0)) @ (axes / variances.sqrt()))
        return self


def shrunk_covariance(residuals: Tensor) -> Tensor:
    """Ledoit and Wolf's estimate, from rows that already have mean zero."""
    count, width = residuals.shape
    covariance = residuals.T @ residuals / count
    sphere = torch.eye(width).to(covariance) * (covariance.trace() / width).clamp_min(1e-12)
    noise = (residuals.square().sum(1).square().mean() - covariance.square().sum()) / count
    shrinkage = (noise / (covariance - sphere).square().sum()).nan_to_num(1.0)
    return torch.lerp(covariance, sphere, shrinkage.clamp(LEAST_SHRINKAGE, 1))
