"""A Gaussian process over the training photos, which gives `auto` its two main scores.

With the kernel k(a, b) = exp(-2 |a - b|^2 / mean distance^2) on standardised features:

    posterior variance = 1 - k' inv(K + noise I) k      what the known photos leave unexplained
    posterior mean of class c = k' inv(K + noise I) Y_c  how strongly the photo is of that class

Past a thousand photos, k is taken against cluster centres, and all photos still shape the weights
(the projected-process approximation). That bounds the graph, and keeps the fit linear in photos.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.base import Fitted
from oodguard_training.detectors.sampling import balanced_sample

MOST_ANCHORS = 1024
NOISE, DECAY, JITTER = 0.1, 2.0, 1e-4
SPREAD_FLOOR = 0.1
CLUSTERING_ROUNDS = 3


@dataclass(frozen=True)
class Ridge:
    """Ridge regression, with each row's prediction by the fit that leaves out the row's group."""

    weights: Tensor
    left_out: Tensor
    left_out_variance: Tensor
    """Of that prediction, in units of the penalty."""
    inverse: Tensor

    @classmethod
    def solve(cls, inputs: Tensor, targets: Tensor, penalty: float, groups: Tensor) -> Self:
        gram = (inputs.T @ inputs).double() + penalty * torch.eye(inputs.shape[1])
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        mapped = inputs @ inverse.float()
        weights = mapped.T @ targets
        residuals = targets - inputs @ weights
        # With H the hat matrix, a group's left-out residuals are inv(I - H_gg) times its own.
        gains = 1 / (1 - (mapped * inputs).sum(1).clamp_max(0.999))
        errors = residuals * gains[:, None]
        sizes = groups.unique(return_counts=True)[1].tolist()
        for rows in groups.argsort().split(sizes):
            if len(rows) > 1:
                hat = mapped[rows].double() @ inputs[rows].double().T
                gain = torch.linalg.inv(torch.eye(len(rows)) * (1 + 1e-6) - hat).float()
                errors[rows], gains[rows] = gain @ residuals[rows], gain.diagonal()
        return cls(weights, targets - errors, gains - 1, inverse)


class Standardise(Fitted):
    """Centres and scales each feature, then keeps the direction alone."""

    centre: Tensor
    scale: Tensor

    def fit(self, layer: Tensor) -> Self:
        directions = functional.normalize(layer)
        spread = directions.std(0, correction=0)
        floor = (SPREAD_FLOOR * spread.mean()).clamp_min(1e-8)
        return self.keep(centre=directions.mean(0), scale=1 / (spread + floor))

    def forward(self, layer: Tensor) -> Tensor:
        return functional.normalize((functional.normalize(layer) - self.centre) * self.scale)


class GaussianProcess(Fitted):
    """Maps unit vectors to the posterior variance [N], and each class's posterior mean [N, K]."""

    anchors: Tensor
    decay: Tensor
    explained: Tensor
    mean_weights: Tensor

    def fit(
        self, points: Tensor, labels: Tensor, groups: Tensor, *, exact: bool
    ) -> tuple[Tensor, Tensor]:
        """Fit, and return what `forward` would give for each point had its group been left out.

        Unless `exact`, those figures flatter: a point has helped to place its cluster's centre.
        """
        anchors = points if exact else _anchors(points, labels)
        mean_square_distance = (2 - 2 * points.mean(0).square().sum()).clamp_min(0.5)
        self.keep(anchors=anchors.T, decay=2 * DECAY / mean_square_distance)
        identity = torch.eye(self.anchors.shape[1], dtype=torch.float64)
        root = torch.linalg.cholesky(self._kernel(self.anchors.T).double() + JITTER * identity)
        to_basis = torch.linalg.solve_triangular(root, identity, upper=False).T
        inputs = self._kernel(points) @ to_basis.float()
        ridge = Ridge.solve(inputs, functional.one_hot(labels).float(), NOISE, groups)
        # Stored as a square root, whose entries are small enough for half precision.
        kept_share = torch.linalg.cholesky(identity * (1 + 1e-6) - NOISE * ridge.inverse)
        self.keep(explained=to_basis @ kept_share, mean_weights=to_basis.float() @ ridge.weights)
        unexplained = 1 - inputs.square().sum(1)
        return unexplained + NOISE * ridge.left_out_variance, ridge.left_out

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        similarity = self._kernel(points)
        return 1 - (similarity @ self.explained).square().sum(1), similarity @ self.mean_weights

    def _kernel(self, points: Tensor) -> Tensor:
        return ((points @ self.anchors - 1) * self.decay).exp()


def _anchors(points: Tensor, labels: Tensor) -> Tensor:
    """The points themselves, or spherical k-means centres within each class if they are many."""
    seeds = balanced_sample(labels, MOST_ANCHORS)
    anchors = points[seeds]
    if len(seeds) < len(points):
        foreign = labels[:, None] != labels[seeds]
        for _ in range(CLUSTERING_ROUNDS):
            nearest = (points @ anchors.T).masked_fill(foreign, -2).argmax(1)
            anchors = functional.normalize((anchors * 1e-3).index_add(0, nearest, points))
    return anchors
