"""A bundle's lessons in torch, so that gradient attacks aim at the score that is served."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard.calibration.taught import Taught


class TaughtHead(nn.Module):
    centre: Tensor
    directions: Tensor
    weights: Tensor

    def __init__(self, taught: Taught) -> None:
        super().__init__()
        for name in ("centre", "directions", "weights"):
            self.register_buffer(name, torch.tensor(getattr(taught.score, name)), persistent=False)
        self.decay, self.offset = float(taught.score.decay), taught.offset
        self.mixed = taught.score.mixed

    def forward(self, score: Tensor, embedding: Tensor) -> Tensor:
        cosines = functional.normalize(embedding - self.centre) @ self.directions.T
        outputs = (self.decay * (cosines - 1)).exp() @ self.weights.T
        taught = self.mixed(outputs[:, 0], outputs[:, 1:].amax(1), score, -embedding @ self.centre)
        return torch.maximum(score, taught + self.offset)
