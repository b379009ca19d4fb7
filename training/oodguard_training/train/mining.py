"""Mining one round's outliers, across the processes that train together."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from oodguard_training.train.distributed import DistributedContext
from oodguard_training.transforms.mining import informative_slice


@torch.no_grad()
def mine(
    candidates: Iterable[Tensor],
    score: Callable[[Tensor], Tensor],
    *,
    keep: int,
    quantile: float,
    context: DistributedContext,
) -> Tensor:
    """About `keep` of this process's uint8 candidates, in the order in which they were drawn.

    Scores are ranked over all processes, but pixels stay where they are, so one process may get
    a few more than another.
    """
    batches = list(candidates)
    scores = torch.cat([score(batch.to(context.device) / 255) for batch in batches])
    ranked = context.gather(scores)
    kept = torch.zeros(len(ranked), dtype=torch.bool)
    kept[informative_slice(ranked, keep * context.size, quantile).cpu()] = True
    own = kept.view(context.size, -1)[context.rank]
    own[0] |= not own.any()  # Every process must have something to train on.
    masks = own.split([len(batch) for batch in batches])
    return torch.cat([batch[mask] for batch, mask in zip(batches, masks, strict=True)])
