"""What a bundle keeps, in place of the photos, so that it can be taught and take new classes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from oodguard.calibration.embeddings import NO_FOLD, STORED_TYPE, Bank, HeldOutEmbeddings
from oodguard.calibration.held_out import HeldOut
from oodguard.calibration.neighbours import Indices, Points
from oodguard.calibration.packed import pack, unpack
from oodguard_training.data.dataset import Dataset
from oodguard_training.data.photos import groups_of, labels_of
from oodguard_training.data.splits import CALIBRATION_FOLDS, group_folds
from oodguard_training.detectors.sampling import balanced_sample
from oodguard_training.options import BundleConfig


@dataclass(frozen=True)
class IncrementalState:
    """Embeddings of a bounded sample of the training photos, and of the held-out ones."""

    bank: Bank
    held_out: HeldOutEmbeddings | None
    outliers: Points
    """One row for each reference score of the user's outliers."""

    @classmethod
    def of_fit(
        cls, dataset: Dataset, train: Points, held: HeldOut, outliers: Points, config: BundleConfig
    ) -> Self:
        fold_of: dict[int, int] = {}
        if dataset.is_cross_validated:
            folds = group_folds(held.labels, held.groups, CALIBRATION_FOLDS)
            fold_of = dict(zip(held.groups.tolist(), folds.tolist(), strict=True))

        def folds_of(groups: Indices) -> Indices:
            return np.array([fold_of.get(group, NO_FOLD) for group in groups.tolist()])

        bank = Bank(train, labels_of(dataset.train), folds_of(groups_of(dataset.train)))
        held_out = held.embeddings(config.reject_rate, config.confidence, folds_of(held.groups))
        return cls(bank, held_out, outliers)

    def to_file(self, most_in_bank: int | None = None) -> bytes:
        kept = balanced_sample(torch.tensor(self.bank.labels), most_in_bank).numpy()
        return pack(
            {name: rows[kept] for name, rows in self.bank.to_arrays().items()}
            | (self.held_out.to_arrays() if self.held_out else {})
            | {"reference": self.outliers.astype(STORED_TYPE)}
        )

    @classmethod
    def from_file(cls, content: bytes, width: int) -> Self:
        stored = unpack(content)
        outliers = stored.get("reference", np.zeros((0, width))).astype(np.float32)
        return cls(Bank.from_arrays(stored, width), HeldOutEmbeddings.from_arrays(stored), outliers)
