"""Shifts of the score that even out rejection between classes, so that one γ serves them all."""

import numpy as np
import torch
from scipy.stats.mstats import hdquantiles
from torch import Tensor

from oodguard.calibration import Calibration
from oodguard.errors import CalibrationError
from oodguard_training.detectors.base import Fitted
from oodguard_training.probing import rounding_error

FEWEST_FOR_OWN_LEVEL = 10
# All but an argmax, yet with no jump for rounding to fall on either side of.
DECISIVENESS = 20
SLOPES = (2, 4, 8, 16, 32)
ROUNDS = 200


class ClassLevels(Fitted):
    """Subtracts the score at which the predicted class would be rejected at the target rate."""

    levels: Tensor

    def fit(self, scores: Tensor, logits: Tensor, reject_rate: float) -> None:
        def level(chosen: Tensor) -> float:
            # Harrell and Davis weigh all the top scores, which is steadier than any one of them.
            return float(hdquantiles(scores[chosen].double().numpy(), 1 - reject_rate)[0])

        predicted = logits.argmax(1)
        large = predicted.bincount(minlength=logits.shape[1]) >= FEWEST_FOR_OWN_LEVEL
        pool = ~large[predicted]
        pooled = level(pool if pool.sum() >= FEWEST_FOR_OWN_LEVEL else torch.ones_like(pool))
        levels = [level(predicted == label) if own else pooled for label, own in enumerate(large)]
        self.keep(levels=torch.tensor(levels))

    def forward(self, scores: Tensor, logits: Tensor) -> Tensor:
        return scores - ((logits * DECISIVENESS).softmax(1) * self.levels).sum(1)


class Allowances(Fitted):
    """Lowers the score near classes that were added later, which few photos describe.

    A group g of added classes offers the score s + slope * log(1 + gap_g) - allowance_g, where
    gap_g is how far its best logit lies below the top one. The lowest offer counts, s among them.
    """

    membership: Tensor
    slope: Tensor
    allowances: Tensor

    def forward(self, scores: Tensor, logits: Tensor) -> Tensor:
        return scores + (self._penalties(logits) - self.allowances).amin(1).clamp_max(0)

    def fit(
        self,
        scores: Tensor,
        logits: Tensor,
        groups: Tensor,
        class_groups: Tensor,
        reject_rate: float,
        confidence: float | None,
    ) -> None:
        """Find the least allowances with which group 0's γ keeps the rate in every other group."""

        def threshold(values: Tensor, group: int) -> float:
            return Calibration.at_rate(values[groups == group], reject_rate, confidence).threshold

        added = range(1, int(class_groups.max()) + 1)
        self.keep(membership=torch.stack([class_groups == group for group in added]))
        margin = 2 * rounding_error(scores.numpy())
        for slope in SLOPES:
            self.keep(slope=slope * scores[groups == 0].std(), allowances=torch.zeros(len(added)))
            offers = scores[:, None] + self._penalties(logits)
            needed = np.array([threshold(offers[:, group - 1], group) for group in added]) + margin
            # An allowance lowers some old scores, and with them γ, so go on until both are still.
            for _ in range(ROUNDS):
                wanted = torch.tensor(needed - threshold(self(scores, logits), 0)).clamp_min(0)
                if (wanted <= self.allowances + margin / 2).all():
                    return
                self.keep(allowances=wanted)
        raise CalibrationError(
            "The new classes cannot be told from the old ones well enough to keep the reject "
            "rate for both. Add more photos of them, or fit all the classes anew."
        )

    def _penalties(self, logits: Tensor) -> Tensor:
        gaps = logits.amax(1, keepdim=True) - logits
        return self.slope * (gaps[:, None] + (1 - self.membership) * 1e9).amin(2).log1p()
