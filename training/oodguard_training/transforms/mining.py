"""Informative outlier mining: keep outliers that are hard, but not the very hardest."""

import math

from torch import Tensor


def informative_slice(scores: Tensor, keep: int, quantile: float) -> Tensor:
    """The indices of the `keep` scores from position floor(quantile N) in ascending order."""
    first = min(math.floor(quantile * len(scores)), len(scores) - keep)
    return scores.argsort(stable=True)[first : first + keep]
