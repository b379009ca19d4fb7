"""Class Gaussians with one shared covariance."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

LEAST_SHRINKAGE = 1e-3


@dataclass(frozen=True)
class Gaussians:
    counts: Tensor
    means: Tensor
    covariance: Tensor
    shrunk_covariance: Tensor
    """Ledoit and Wolf's estimate, which can be inverted with fewer points than dimensions."""

    @classmethod
    def of(cls, points: Tensor, labels: Tensor) -> Self:
        from sklearn.covariance import ledoit_wolf_shrinkage  # slow to import, and not for `auto`

        counts, residuals = labels.bincount().double(), points.to(torch.float64, copy=True)
        sums = counts.new_zeros(len(counts), points.shape[1]).index_add_(0, labels, residuals)
        means = sums / counts.clamp_min(1)[:, None]
        residuals -= means[labels]
        covariance = residuals.T @ residuals / len(points)
        sphere = torch.eye(len(covariance)) * covariance.diagonal().mean().clamp_min(1e-12)
        shrinkage = ledoit_wolf_shrinkage(residuals.numpy(), assume_centered=True)
        shrunk = torch.lerp(covariance, sphere.double(), max(float(shrinkage), LEAST_SHRINKAGE))
        return cls(counts, means, covariance, shrunk)

    @property
    def centre(self) -> Tensor:
        return self.counts @ self.means / self.counts.sum()

    def between_classes(self) -> Tensor:
        offsets = self.means - self.centre
        return offsets.T @ (offsets * self.counts[:, None]) / self.counts.sum()


def whitening(covariance: Tensor) -> Tensor:
    """Return W such that W W' is the pseudo-inverse of `covariance`."""
    variances, axes = torch.linalg.eigh(covariance)
    kept = variances > variances.max() * 1e-10  # dead features have no variance
    whitened: Tensor = axes[:, kept] / variances[kept].sqrt()
    return whitened
