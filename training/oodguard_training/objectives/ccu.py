"""CCU (Meinke and Hein, 2020): a classifier trained jointly with two Gaussian mixtures.

P(y|x) = [p_y(x) g_in(x) + g_out(x) / K] / [g_in(x) + g_out(x)], trained by maximum likelihood.
As in ATOM's evaluation, the bare classifier is what is scored, so the mixtures are not served.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.objectives.base import Batch, Objective

COMPONENTS = 100
SPECTRUM_FLOOR = 1e-6
LARGEST_SIDE = 32  # The metric is a square matrix in the number of pixels.
K_MEANS_ROUNDS = 10


class Mixture(nn.Module):
    """Equally weighted spherical Gaussians, started by k-means."""

    def __init__(self, points: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        count = max(1, min(COMPONENTS, len(points) // 10))
        means = points[torch.randperm(len(points), generator=generator)[:count]]
        for _ in range(K_MEANS_ROUNDS):
            nearest = torch.cdist(points, means).argmin(dim=1)
            members = functional.one_hot(nearest, count).T.to(points)
            sizes = members.sum(dim=1)
            means = members @ points / sizes.clamp(min=1)[:, None]
        errors = (points - means[nearest]).square().mean(dim=1)
        # One imagined average member keeps a cluster of one from having no variance.
        variances = (members @ errors + errors.mean()) / (sizes + 1)
        self.means = nn.Parameter(means)
        self.log_variances = nn.Parameter(variances.clamp(min=SPECTRUM_FLOOR).log())

    def forward(self, points: Tensor) -> Tensor:
        """The log-density of each point."""
        distances = torch.cdist(points, self.means).square() / self.log_variances.exp()
        volumes = points.shape[1] * (self.log_variances + math.log(2 * math.pi))
        return torch.logsumexp(-(distances + volumes) / 2, dim=1) - math.log(len(self.means))


class Ccu(Objective):
    """The joint likelihood of images and labels, with outliers labelled uniformly."""

    whitening: Tensor

    def prepare(self, inliers: Tensor, outliers: Tensor, generator: torch.Generator) -> None:
        inside, outside = _flatten(inliers / 255), _flatten(outliers / 255)
        spectrum, directions = torch.linalg.eigh(torch.cov(inside.T))
        floored = spectrum.clamp(min=SPECTRUM_FLOOR * float(spectrum.max()))
        self.register_buffer("whitening", directions / floored.sqrt())
        self.inside = Mixture(inside @ self.whitening, generator)
        self.outside = Mixture(outside @ self.whitening, generator)

    def loss(self, network: nn.Module, batch: Batch, outlier_weight: float) -> Tensor:
        images = torch.cat([batch.inliers, batch.outliers])
        log_classes = network(images).log_softmax(dim=1)
        with torch.autocast(images.device.type, enabled=False):
            points = _flatten(images) @ self.whitening
            log_inside, log_outside = self.inside(points)[:, None], self.outside(points)[:, None]
        # log P(y|x) + log g(x), where g = (g_in + g_out) / 2 cancels P's denominator.
        joint = torch.logaddexp(log_classes + log_inside, log_outside - math.log(self.classes))
        joint = joint - math.log(2)
        count = len(batch.inliers)
        inlier_loss = functional.nll_loss(joint[:count], batch.labels)
        return (inlier_loss - outlier_weight * joint[count:].mean()) / 2


def _flatten(images: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(images, min(images.shape[-1], LARGEST_SIDE)).flatten(1)
