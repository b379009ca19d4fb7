"""A Gaussian process over the training photos, which gives `auto` its two main scores.

With the kernel k(a, b) = exp(-2 |a - b|^2 / mean distance^2) on standardised features:

    posterior variance = 1 - k' inv(K + noise I) k      what the known photos leave unexplained
    posterior mean of class c = k' inv(K + noise I) Y_c  how strongly the photo is of that class

Past a thousand photos, k is taken against cluster centres, and all photos still shape the weights
(the projected-process approximation). That bounds the graph, and keeps the fit linear in photos.
"""

from collections.abc import Callable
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


def ridge(inputs: Tensor, targets: Tensor, penalty: float, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and each row's prediction by the fit that leaves out the row's group."""
    mapped = inputs @ _ridge_inverse(inputs, penalty).float()
    weights = mapped.T @ targets

    def block(rows: Tensor) -> Tensor:
        return torch.eye(len(rows)) * (1 + 1e-6) - mapped[rows].double() @ inputs[rows].double().T

    diagonal = (1 - (mapped * inputs).sum(1)).clamp_min(0.001)
    return weights, targets - _left_out(targets - inputs @ weights, diagonal, block, groups)[0]


def class_sums(points: Tensor, labels: Tensor) -> Tensor:
    return points.new_zeros(int(labels.max()) + 1, points.shape[1]).index_add_(0, labels, points)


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

    def fit(self, points: Tensor, labels: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Fit, and return what `forward` would give for each point had its group been left out."""
        # inv(K + noise I) = explained @ explained.T
        explained = _inverse_root(self._anchor(points, points), NOISE)
        self.keep(explained=explained, mean_weights=explained @ class_sums(explained, labels).T)

        def block(rows: Tensor) -> Tensor:
            return (part := explained[rows].double()) @ part.T

        diagonal = explained.norm(dim=1).square()
        errors, variance = _left_out(self.mean_weights, diagonal, block, groups)
        means = errors.neg_()
        means[torch.arange(len(labels)), labels] += 1
        return variance - NOISE, means

    def fit_projected(self, points: Tensor, labels: Tensor) -> Self:
        """With a bounded number of anchors, however many the points."""
        to_basis = _inverse_root(self._anchor(_anchors(points, labels), points).double(), JITTER)
        basis = to_basis.float()
        inputs = self._kernel(points) @ basis
        inverse = _ridge_inverse(inputs, NOISE)
        # Stored as a square root, whose entries are small enough for half precision.
        identity = torch.eye(len(inverse), dtype=torch.float64)
        kept_share = torch.linalg.cholesky(identity * (1 + 1e-6) - NOISE * inverse)
        weights = (inverse @ class_sums(inputs, labels).double().T).float()
        return self.keep(explained=to_basis @ kept_share, mean_weights=basis @ weights)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        similarity = self._kernel(points)
        return 1 - (similarity @ self.explained).square().sum(1), similarity @ self.mean_weights

    def likeliest_class(self, points: Tensor) -> Tensor:
        return (self._kernel(points) @ self.mean_weights).argmax(1)

    def _anchor(self, anchors: Tensor, points: Tensor) -> Tensor:
        """Set the kernel, and return it among the anchors."""
        mean_square_distance = (2 - 2 * points.mean(0).square().sum()).clamp_min(0.5)
        self.keep(anchors=anchors.T, decay=2 * DECAY / mean_square_distance)
        return self._kernel(anchors)

    def _kernel(self, points: Tensor) -> Tensor:
        return ((points @ self.anchors - 1) * self.decay).exp()


def _inverse_root(matrix: Tensor, addition: float) -> Tensor:
    """The upper triangular R for which R R' = inv(`matrix` + `addition` I). It spoils `matrix`."""
    from scipy.linalg import get_lapack_funcs  # torch has no inverse that spares the zeros

    matrix.diagonal().add_(addition)
    root = torch.linalg.cholesky(matrix).numpy()
    return torch.from_numpy(get_lapack_funcs("trtri", [root])(root, 1, overwrite_c=True)[0]).T


def _ridge_inverse(inputs: Tensor, penalty: float) -> Tensor:
    gram = (inputs.T @ inputs).double() + penalty * torch.eye(inputs.shape[1])
    return torch.cholesky_inverse(torch.linalg.cholesky(gram))


def _left_out(
    residuals: Tensor, diagonal: Tensor, block: Callable[[Tensor], Tensor], groups: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's error by the fit without its group g, and the diagonal of inv(M_gg).

    Where the residuals are M times the targets, those errors are inv(M_gg) times the group's own
    residuals. M is given by its `diagonal`, and its `block` for any rows.
    """
    gains = 1 / diagonal
    errors = residuals * gains[:, None]
    for rows in groups.argsort().split(groups.unique(return_counts=True)[1].tolist()):
        if len(rows) > 1:
            gain = torch.linalg.inv(block(rows)).float()
            errors[rows], gains[rows] = gain @ residuals[rows], gain.diagonal()
    return errors, gains


def _anchors(points: Tensor, labels: Tensor) -> Tensor:
    """The points themselves, or spherical k-means centres within each class if they are many."""
    seeds = balanced_sample(labels, MOST_ANCHORS)
    anchors = points[seeds]
    if len(seeds) < len(points):
        foreign = labels[:, None] != labels[seeds]
        for _ in range(CLUSTERING_ROUNDS):
            nearest = (points @ anchors.T).masked_fill_(foreign, -2).argmax(1)
            anchors = functional.normalize((anchors * 1e-3).index_add(0, nearest, points))
    return anchors
