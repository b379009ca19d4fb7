"""All that is kept of the training photos: their Gaussians, and a bounded bank of features."""

from dataclasses import asdict, dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.gaussians import Gaussians

SMALLEST_BANK, LARGEST_BANK, BANK_PER_CLASS = 4096, 16_384, 16


@dataclass(frozen=True)
class Summary:
    widths: list[int]
    gaussians: Gaussians
    """Of the L2-normalised final features of every training photo."""
    bank: Tensor
    """Rows of the layers side by side, as evenly from each class as the data allows."""
    labels: Tensor
    outliers: Tensor

    @classmethod
    def of(cls, layers: list[Tensor], labels: Tensor, outliers: Tensor | None = None) -> Self:
        widths, kept = [layer.shape[1] for layer in layers], balanced_sample(labels)
        return cls(
            widths,
            Gaussians.of(functional.normalize(layers[-1]), labels),
            torch.cat([layer[kept] for layer in layers], dim=1),
            labels[kept],
            torch.zeros(0, sum(widths)) if outliers is None else outliers,
        )

    def with_classes(self, new: Self) -> Self:
        labels = torch.cat([self.labels, new.labels + len(self.gaussians.counts)])
        kept = balanced_sample(labels)
        gaussians = self.gaussians.with_classes(new.gaussians)
        bank = torch.cat([self.bank, new.bank])[kept]
        return type(self)(self.widths, gaussians, bank, labels[kept], self.outliers)

    @property
    def layers(self) -> list[Tensor]:
        return list(self.bank.split(self.widths, dim=1))

    def to_tensors(self) -> dict[str, Tensor]:
        rows = {"bank": self.bank, "labels": self.labels, "outliers": self.outliers}
        return rows | asdict(self.gaussians)

    @classmethod
    def from_tensors(cls, widths: list[int], stored: dict[str, Tensor]) -> Self:
        gaussians = Gaussians(*(stored[field.name] for field in fields(Gaussians)))
        return cls(widths, gaussians, stored["bank"], stored["labels"], stored["outliers"])


def balanced_sample(labels: Tensor, most: int | None = None) -> Tensor:
    """Return the indices of at most `most` rows, taking a random one from each class in turn."""
    counts = labels.bincount()
    most = most or min(max(SMALLEST_BANK, BANK_PER_CLASS * len(counts)), LARGEST_BANK)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels[order].argsort(stable=True)]
    turn = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    return order[turn.argsort(stable=True)[: max(most, len(counts))]].sort().values
