"""The scores that `auto` combines, each scaled by its spread on left-out training photos."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.detectors.auto.kernel import GaussianProcess, Ridge, Standardise
from oodguard_training.detectors.base import Fitted

NAMES = ("novelty", "misfit", "outlier likeness", "remoteness")
FINAL_LAYER_SHARE = 0.75
# Remoteness counts only from this many deviations up: below, it would blur the other scores.
REMOTE = 2
OUTLIER_PENALTY = 1.0


class Members(Fitted):
    """Maps the last `depth` layers to one column for each of NAMES."""

    outlier_weights: Tensor
    class_directions: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.standardise = nn.ModuleList(Standardise() for _ in range(depth))
        self.process = GaussianProcess()

    def fit(
        self, layers: list[Tensor], labels: Tensor, outliers: list[Tensor], *, exact: bool
    ) -> Tensor:
        """Fit, and return the training photos' own scores, each as if it had been left out."""
        used = layers[-len(self.standardise) :]
        self.standardise = nn.ModuleList(Standardise().fit(layer) for layer in used)
        points = self._embed(layers)
        novelty, claims = self.process.fit(points, labels, exact=exact)
        likeness = self._fit_outliers(points, self._embed(outliers))
        remoteness = self._fit_directions(functional.normalize(layers[-1]), labels)
        scores = torch.stack([novelty, -claims.amax(1), likeness, remoteness], dim=1)
        spread = scores.std(0, correction=0)
        # With one class every photo has the same claim, but for what novelty already says.
        informative = (spread > 1e-6) & torch.tensor([True, claims.shape[1] > 1, True, True])
        self.keep(centre=scores.mean(0), scale=torch.where(informative, 1 / spread, 0))
        return self._scaled(scores)

    def forward(self, layers: list[Tensor]) -> Tensor:
        points = self._embed(layers)
        novelty, claims = self.process(points)
        likeness = (points * self.outlier_weights[:-1]).sum(1) + self.outlier_weights[-1]
        remoteness = -(functional.normalize(layers[-1]) @ self.class_directions).amax(1)
        return self._scaled(torch.stack([novelty, -claims.amax(1), likeness, remoteness], dim=1))

    def likeliest_class(self, layers: list[Tensor]) -> Tensor:
        claims: Tensor = self.process(self._embed(layers))[1]
        return claims.argmax(1)

    def _embed(self, layers: list[Tensor]) -> Tensor:
        pairs = zip(self.standardise, layers[-len(self.standardise) :], strict=True)
        parts: list[Tensor] = [standardise(layer) for standardise, layer in pairs]
        *earlier, final = parts
        if not earlier:
            return final
        weight = math.sqrt((1 - FINAL_LAYER_SHARE) / len(earlier))
        return torch.cat([*(part * weight for part in earlier), final * FINAL_LAYER_SHARE**0.5], 1)

    def _scaled(self, scores: Tensor) -> Tensor:
        deviations = (scores - self.centre) * self.scale
        return torch.cat([deviations[:, :-1], (deviations[:, -1:] - REMOTE).clamp_min(0)], dim=1)

    def _fit_directions(self, directions: Tensor, labels: Tensor) -> Tensor:
        """Standardising forgets how far away a photo is; its angle to the class means does not."""
        sums = functional.one_hot(labels).T.float() @ directions
        self.keep(class_directions=functional.normalize(sums).T)
        similarity = directions @ self.class_directions
        without_itself = (directions * functional.normalize(sums[labels] - directions)).sum(1, True)
        return -similarity.scatter(1, labels[:, None], without_itself).amax(1)

    def _fit_outliers(self, points: Tensor, outliers: Tensor) -> Tensor:
        if not len(outliers):
            self.keep(outlier_weights=torch.zeros(points.shape[1] + 1))
            return torch.zeros(len(points))
        inputs = functional.pad(torch.cat([points, outliers]), (0, 1), value=1)
        is_outlier = (torch.arange(len(inputs)) >= len(points)).float()
        ridge = Ridge.solve(inputs, is_outlier[:, None], OUTLIER_PENALTY)
        self.keep(outlier_weights=ridge.weights[:, 0])
        return ridge.left_out[: len(points), 0]
