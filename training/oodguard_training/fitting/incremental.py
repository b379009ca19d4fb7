"""What a bundle keeps, in place of the photos, so that classes can be added to it."""

from dataclasses import dataclass
from typing import Self

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import functional

from oodguard_training.detectors.sampling import balanced_sample


@dataclass(frozen=True)
class IncrementalState:
    """Embeddings of a bounded sample of the training photos, and of the held-out ones."""

    bank: Tensor
    labels: Tensor
    answered: Tensor
    """One row for each of the bundle's calibration answers."""
    outliers: Tensor
    """One row for each reference score of the user's outliers."""

    def to_file(self) -> bytes:
        kept = balanced_sample(self.labels)
        rows = {"bank": self.bank[kept], "answered": self.answered, "reference": self.outliers}
        return save(
            {name: each.half() for name, each in rows.items()} | {"labels": self.labels[kept]}
        )

    @classmethod
    def from_file(cls, content: bytes, width: int) -> Self:
        """The first release's files have earlier layers in the bank too, and no held-out rows."""
        stored, none = load(content), torch.zeros(0, width)
        bank = functional.normalize(stored["bank"][:, -width:].float())
        held_out = (stored.get(name, none).float() for name in ("answered", "reference"))
        return cls(bank, stored["labels"], *held_out)
