"""The default detector: a Gaussian process on the features, tuned by leaving classes out."""

import torch
from torch import Tensor

from oodguard_training.detectors.auto.kernel import GaussianProcess, Standardise
from oodguard_training.detectors.auto.members import Members, Sample
from oodguard_training.detectors.auto.selection import exact_sample, select
from oodguard_training.detectors.base import NO_INPUTS, Detector, Features, FitInputs, Needs
from oodguard_training.detectors.sampling import balanced_sample
from oodguard_training.transforms.mining import informative_slice

MOST_MINED, MINING_QUANTILE, ROWS_AT_ONCE = 2048, 0.125, 4096


class Auto(Detector):
    needs = Needs(layers="detail", outliers="features")
    rejects_far_outliers = True
    weights: Tensor

    def __init__(self, layer_count: int) -> None:
        super().__init__(layer_count)
        self.members = Members(layer_count)

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        """A second fit keeps the first one's mix, so that its scores have the same scale."""
        groups = torch.arange(len(labels)) if inputs.groups is None else inputs.groups
        bank = Sample(features.layers, labels, groups).take(balanced_sample(labels))
        outliers = [layer[:0] for layer in bank.layers]
        if inputs.outliers is not None:
            outliers = _mine(bank, inputs.outliers.layers)
        if self.selection is None:
            mix, self.selection = select(bank, outliers)
            self.layer_count, self.members = mix.depth, Members(mix.depth)
            self.keep(weights=torch.tensor(mix.weights))
            self._onset = mix.onset
        exact = exact_sample(bank)
        self.members.fit(exact, outliers)
        if len(exact.labels) < len(bank.labels):
            self.members.extend(bank, outliers)
        self.members.move_onset(self._onset)

    def forward(self, features: Features) -> Tensor:
        scores: Tensor = (self.members(features.layers) * self.weights).sum(1)
        return scores


def _mine(bank: Sample, pool: list[Tensor]) -> list[Tensor]:
    """Keep the outliers that look most like the data, past those that may really belong to it."""
    standardise = Standardise().fit(bank.layers[-1])
    process = GaussianProcess().fit_projected(standardise(bank.layers[-1]), bank.labels)
    variance = torch.cat([process(standardise(part))[0] for part in pool[-1].split(ROWS_AT_ONCE)])
    kept = informative_slice(variance, max(1, min(MOST_MINED, len(variance) // 2)), MINING_QUANTILE)
    return [layer[kept] for layer in pool]
