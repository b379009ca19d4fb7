"""The default detector: a Gaussian process on the features, tuned by leaving classes out."""

from dataclasses import replace

import torch
from torch import Tensor

from oodguard_training.detectors.auto.members import Members
from oodguard_training.detectors.auto.selection import Selection, select, small_sample
from oodguard_training.detectors.base import Features, Material, SummaryDetector
from oodguard_training.detectors.summary import Summary
from oodguard_training.trainer.mining import informative_slice

MOST_MINED = 2048
MINING_QUANTILE = 0.125


class Auto(SummaryDetector):
    taps = "detail"
    takes_outliers = True
    weights: Tensor
    selection: Selection | None = None

    def __init__(self, layer_count: int) -> None:
        super().__init__(layer_count)
        self.members = Members(layer_count)

    def fit(self, material: Material) -> None:
        self.selection = select(material.summary)
        self.layer_count = self.selection.chosen.depth
        self.members = Members(self.layer_count)
        self.keep(weights=torch.tensor(self.selection.chosen.weights))
        self.refit(material.summary)

    def refit(self, summary: Summary) -> None:
        outliers = list(summary.outliers.split(summary.widths, dim=1))
        layers, labels = small_sample(summary)
        self.members.fit(layers, labels, outliers, exact=True)
        if len(labels) < len(summary.labels):
            # Only the exact fit knows the scores' spread on fresh photos.
            centre, scale = self.members.centre, self.members.scale
            self.members.fit(summary.layers, summary.labels, outliers, exact=False)
            self.members.keep(centre=centre, scale=scale)

    def forward(self, features: Features) -> Tensor:
        scores: Tensor = (self.members(features.layers) * self.weights).sum(1)
        return scores


def with_mined_outliers(summary: Summary, pool: Tensor) -> Summary:
    """Keep the outliers that look most like the data, past those that may really belong to it."""
    members, none = Members(1), list(pool[:0].split(summary.widths, dim=1))
    members.fit(summary.layers, summary.labels, none, exact=False)
    novelty = [members(list(part.split(summary.widths, dim=1)))[:, 0] for part in pool.split(4096)]
    keep = max(1, min(MOST_MINED, len(pool) // 2))
    return replace(
        summary, outliers=pool[informative_slice(torch.cat(novelty), keep, MINING_QUANTILE)]
    )
