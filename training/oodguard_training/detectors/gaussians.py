"""Class Gaussians with one shared covariance, from sums that new classes can be added to."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

LEAST_SHRINKAGE = 1e-3
ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Gaussians:
    counts: Tensor
    means: Tensor
    scatter: Tensor
    """The sum of r r' over the residuals r from each point's class mean."""
    fourth_moment: Tensor
    """The sum of |r|^4, which sets the shrinkage."""

    @classmethod
    def of(cls, points: Tensor, labels: Tensor) -> Self:
        counts, width = labels.bincount().double(), points.shape[1]
        chunks = list(zip(points.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True))
        means, scatter = counts.new_zeros(len(counts), width), counts.new_zeros(width, width)
        for rows, classes in chunks:
            means.index_add_(0, classes, rows.double() / counts[classes, None])
        fourth_moment = counts.new_zeros(())
        for rows, classes in chunks:
            residuals = rows.double() - means[classes]
            scatter += residuals.T @ residuals
            fourth_moment += residuals.square().sum(1).square().sum()
        return cls(counts, means, scatter, fourth_moment)

    def with_classes(self, new: Self) -> Self:
        """Exactly what `of` gives on the old and new points together."""
        return type(self)(
            torch.cat([self.counts, new.counts]),
            torch.cat([self.means, new.means]),
            self.scatter + new.scatter,
            self.fourth_moment + new.fourth_moment,
        )

    @property
    def centre(self) -> Tensor:
        return self.counts @ self.means / self.counts.sum()

    def covariance(self) -> Tensor:
        return self.scatter / self.counts.sum()

    def shrunk_covariance(self) -> Tensor:
        """Ledoit and Wolf's estimate, which can be inverted with fewer points than dimensions."""
        count, covariance = self.counts.sum(), self.covariance()
        variance = covariance.diagonal().mean().clamp_min(1e-12)
        sphere = torch.eye(len(covariance)).to(covariance) * variance
        noise = (self.fourth_moment / count - covariance.square().sum()) / count
        shrinkage = (noise / (covariance - sphere).square().sum()).nan_to_num(1.0)
        return torch.lerp(covariance, sphere, shrinkage.clamp(LEAST_SHRINKAGE, 1))

    def between_classes(self) -> Tensor:
        offsets = self.means - self.centre
        return offsets.T @ (offsets * self.counts[:, None]) / self.counts.sum()


def whitening(covariance: Tensor) -> Tensor:
    """Return W such that W W' is the pseudo-inverse of `covariance`."""
    variances, axes = torch.linalg.eigh(covariance)
    kept = variances > variances.max() * 1e-10  # dead features have no variance
    whitened: Tensor = axes[:, kept] / variances[kept].sqrt()
    return whitened
