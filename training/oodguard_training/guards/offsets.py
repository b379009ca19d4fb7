"""Shifts of the score that even out rejection between classes, so that one γ serves them all."""

import torch
from torch import Tensor

from oodguard_training.detectors.base import Fitted

FEWEST_FOR_OWN_OFFSET = 10
# All but an argmax, yet with no jump for rounding to fall on either side of.
INVERSE_TEMPERATURE = 20


class ClassOffsets(Fitted):
    """Subtracts the score at which the predicted class would be rejected at the target rate."""

    offsets: Tensor

    def fit(self, scores: Tensor, logits: Tensor, reject_rate: float) -> None:
        from scipy.stats.mstats import hdquantiles  # slow to import

        def offset(chosen: Tensor) -> float:
            # Harrell and Davis weigh all the top scores, which is steadier than any one of them.
            return float(hdquantiles(scores[chosen].double().numpy(), 1 - reject_rate)[0])

        predicted = logits.argmax(1)
        large = predicted.bincount(minlength=logits.shape[1]) >= FEWEST_FOR_OWN_OFFSET
        pool = ~large[predicted]
        pooled = offset(pool if pool.sum() >= FEWEST_FOR_OWN_OFFSET else torch.ones_like(pool))
        offsets = [offset(predicted == label) if own else pooled for label, own in enumerate(large)]
        self.keep(offsets=torch.tensor(offsets))

    def forward(self, scores: Tensor, logits: Tensor) -> Tensor:
        return scores - ((logits * INVERSE_TEMPERATURE).softmax(1) * self.offsets).sum(1)


class NewClassOffsets(Fitted):
    """How the first release's `add-class` lowered the score. Stored bundles are rebuilt with it.

    A group g of added classes has the score s + slope * log(1 + gap_g) - offset_g, where gap_g is
    how far its best logit lies below the top one. The lowest counts, s among them.
    """

    membership: Tensor
    slope: Tensor
    offsets: Tensor

    def forward(self, scores: Tensor, logits: Tensor) -> Tensor:
        gaps = logits.amax(1, keepdim=True) - logits
        penalties = self.slope * (gaps[:, None] + (1 - self.membership) * 1e9).amin(2).log1p()
        return scores + (penalties - self.offsets).amin(1).clamp_max(0)
