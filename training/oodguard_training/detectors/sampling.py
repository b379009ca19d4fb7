"""Bounded samples of the training photos, as even between classes as the data allows."""

import torch
from torch import Tensor

SMALLEST_BANK, LARGEST_BANK, BANK_PER_CLASS = 4096, 16_384, 16


def balanced_sample(labels: Tensor, most: int | None = None) -> Tensor:
    """Return the indices of at most `most` rows, taking a random one from each class in turn."""
    counts = labels.bincount()
    most = most or min(max(SMALLEST_BANK, BANK_PER_CLASS * len(counts)), LARGEST_BANK)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels[order].argsort(stable=True)]
    turn = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    return order[turn.argsort(stable=True)[: max(most, len(counts))]].sort().values
