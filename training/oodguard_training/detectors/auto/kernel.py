"""A Gaussian process over the training photos, which gives `auto` its two main scores.

With the kernel k(a, b) = exp(-2 |a - b|^2 / mean distance^2) on standardised features:

    novelty = 1 - k' inv(K + noise I) k     how little of the photo the known ones explain
    misfit  = -max_c k' inv(K + noise I) Y_c  how weakly its best class claims it

Past a thousand photos, k is taken against cluster centres, and all photos still shape the weights
(the projected-process approximation). That bounds the graph, and keeps the fit linear in photos.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.base import Fitted
from oodguard_training.detectors.summary import balanced_sample

MOST_ANCHORS = 1024
NOISE, SHARPNESS, JITTER = 0.1, 2.0, 1e-4
SPREAD_FLOOR = 0.1
CLUSTERING_ROUNDS = 3


@dataclass(frozen=True)
class Ridge:
    """Ridge regression, with each row's prediction by the fit that leaves that row out."""

    weights: Tensor
    left_out: Tensor
    leverage: Tensor
    inverse: Tensor

    @classmethod
    def solve(cls, inputs: Tensor, targets: Tensor, penalty: float) -> Self:
        gram = (inputs.T @ inputs).double() + penalty * torch.eye(inputs.shape[1])
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        mapped = inputs @ inverse.float()
        weights, leverage = mapped.T @ targets, (mapped * inputs).sum(1).clamp_max(0.999)
        left_out = (inputs @ weights - leverage[:, None] * targets) / (1 - leverage[:, None])
        return cls(weights, left_out, leverage, inverse)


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
    """Maps unit vectors to novelty [N] and a claim for each class [N, K]."""

    anchors: Tensor
    sharpness: Tensor
    explained: Tensor
    claims: Tensor

    def fit(self, points: Tensor, labels: Tensor, *, exact: bool) -> tuple[Tensor, Tensor]:
        """Fit, and return what `forward` would give for each point had it been left out.

        Unless `exact`, those figures flatter: a point has helped to place its cluster's centre.
        """
        anchors = points if exact else _anchors(points, labels)
        mean_square_distance = (2 - 2 * points.mean(0).square().sum()).clamp_min(0.5)
        self.keep(anchors=anchors.T, sharpness=2 * SHARPNESS / mean_square_distance)
        identity = torch.eye(self.anchors.shape[1], dtype=torch.float64)
        root = torch.linalg.cholesky(self._kernel(self.anchors.T).double() + JITTER * identity)
        to_basis = torch.linalg.solve_triangular(root, identity, upper=False).T
        inputs = self._kernel(points) @ to_basis.float()
        ridge = Ridge.solve(inputs, functional.one_hot(labels).float(), NOISE)
        # Stored as a square root, whose entries are small enough for half precision.
        kept_share = torch.linalg.cholesky(identity * (1 + 1e-6) - NOISE * ridge.inverse)
        self.keep(explained=to_basis @ kept_share, claims=to_basis.float() @ ridge.weights)
        unexplained = 1 - inputs.square().sum(1)
        return unexplained + NOISE * ridge.leverage / (1 - ridge.leverage), ridge.left_out

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        similarity = self._kernel(points)
        return 1 - (similarity @ self.explained).square().sum(1), similarity @ self.claims

    def _kernel(self, points: Tensor) -> Tensor:
        return ((points @ self.anchors - 1) * self.sharpness).exp()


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
