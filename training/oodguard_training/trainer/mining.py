"""Informative outlier mining: train on outliers that are hard, but not the very hardest."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from oodguard_training.trainer.team import Team


def informative_slice(scores: Tensor, keep: int, quantile: float) -> Tensor:
    """The indices of the `keep` scores from position floor(quantile N) in ascending order."""
    first = min(math.floor(quantile * len(scores)), len(scores) - keep)
    return scores.argsort(stable=True)[first : first + keep]


@torch.no_grad()
def mine(
    candidates: Iterable[Tensor],
    score: Callable[[Tensor], Tensor],
    *,
    keep: int,
    quantile: float,
    team: Team,
) -> Tensor:
    """About `keep` of this process's uint8 candidates, in the order in which they were drawn.

    Scores are ranked over the whole team, but pixels stay where they are, so one process may get
    a few more than another.
    """
    batches = list(candidates)
    scores = torch.cat([score(batch.to(team.device) / 255) for batch in batches])
    ranked = team.gather(scores)
    kept = torch.zeros(len(ranked), dtype=torch.bool)
    kept[informative_slice(ranked, keep * team.size, quantile).cpu()] = True
    own = kept.view(team.size, -1)[team.rank]
    own[0] |= not own.any()  # Every process must have something to train on.
    masks = own.split([len(batch) for batch in batches])
    return torch.cat([batch[mask] for batch, mask in zip(batches, masks, strict=True)])
