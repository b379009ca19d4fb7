"""The scores that `auto` combines, each scaled by its spread on left-out training photos."""

import math

import torch
from torch import Tensor, nn

from oodguard_training.detectors.auto.kernel import GaussianProcess, Ridge, Standardise
from oodguard_training.detectors.base import Fitted

NAMES = ("novelty", "misfit", "outlier likeness")
OUTLIER_PENALTY = 1.0


class Members(Fitted):
    """Maps the last `depth` layers to one column for each of NAMES."""

    outlier_weights: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.standardise = nn.ModuleList(Standardise() for _ in range(depth))
        self.process = GaussianProcess()

    def fit(self, layers: list[Tensor], labels: Tensor, outliers: list[Tensor]) -> Tensor:
        """Fit, and return the training photos' own scores, each as if it had been left out."""
        used = layers[-len(self.standardise) :]
        self.standardise = nn.ModuleList(Standardise().fit(layer) for layer in used)
        points = self._embed(layers)
        novelty, claims = self.process.fit(points, labels)
        likeness = self._fit_outliers(points, self._embed(outliers))
        scores = torch.stack([novelty, -claims.amax(1), likeness], dim=1)
        spread = scores.std(0, correction=0)
        # With one class every photo has the same claim, but for what novelty already says.
        informative = (spread > 1e-6) & torch.tensor([True, claims.shape[1] > 1, True])
        self.keep(centre=scores.mean(0), scale=torch.where(informative, 1 / spread, 0))
        return (scores - self.centre) * self.scale

    def forward(self, layers: list[Tensor]) -> Tensor:
        points = self._embed(layers)
        novelty, claims = self.process(points)
        likeness = (points * self.outlier_weights[:-1]).sum(1) + self.outlier_weights[-1]
        scores = torch.stack([novelty, -claims.amax(1), likeness], dim=1)
        return (scores - self.centre) * self.scale

    def likeliest_class(self, layers: list[Tensor]) -> Tensor:
        claims: Tensor = self.process(self._embed(layers))[1]
        return claims.argmax(1)

    def _embed(self, layers: list[Tensor]) -> Tensor:
        pairs = zip(self.standardise, layers[-len(self.standardise) :], strict=True)
        parts = [standardise(layer) for standardise, layer in pairs]
        return torch.cat(parts, dim=1) / math.sqrt(len(parts))

    def _fit_outliers(self, points: Tensor, outliers: Tensor) -> Tensor:
        if not len(outliers):
            self.keep(outlier_weights=torch.zeros(points.shape[1] + 1))
            return torch.zeros(len(points))
        inputs = nn.functional.pad(torch.cat([points, outliers]), (0, 1), value=1)
        is_outlier = (torch.arange(len(inputs)) >= len(points)).float()
        ridge = Ridge.solve(inputs, is_outlier[:, None], OUTLIER_PENALTY)
        self.keep(outlier_weights=ridge.weights[:, 0])
        return ridge.left_out[: len(points), 0]
