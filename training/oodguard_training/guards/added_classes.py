"""Classes added to a finished guard, which keeps every answer that is not one of them.

A logistic regression gives each new class's log-odds against all the old ones together, so the old
logits stay as they are. Only an image that a new class wins can get a lower score, and that score
is its cosine distance to the class's mean, brought to the scale of the old scores.
"""

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.base import Fitted


class AddedClasses(Fitted):
    """Maps a guard's logits, score and embedding to those with the new classes."""

    weight: Tensor
    bias: Tensor
    means: Tensor
    """[D, new classes]: each mean's direction, over its photos' median cosine to it."""
    slope: Tensor
    intercept: Tensor
    gate: Tensor
    """What a new class's score gains for each unit of log-odds by which it loses."""

    def log_odds(self, embedding: Tensor) -> Tensor:
        return functional.linear(embedding, self.weight, self.bias)

    def lowered(self, score: Tensor, log_odds: Tensor, typicality: Tensor) -> Tensor:
        behind = log_odds.amax(1, keepdim=True).clamp_min(0) - log_odds
        offered = self.intercept - self.slope * typicality + self.gate * behind
        return torch.minimum(score, offered.amin(1))

    def forward(
        self, logits: Tensor, score: Tensor, embedding: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_odds = self.log_odds(embedding)
        logits = torch.cat([logits, logits.amax(1, keepdim=True) + log_odds], dim=1)
        return logits, self.lowered(score, log_odds, embedding @ self.means), embedding.clone()
