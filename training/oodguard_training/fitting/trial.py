"""Trying faster graphs on the user's training photos, and taking the first that loses nothing."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.data.photos import Photo, pixels_of
from oodguard_training.detectors.auto.kernel import GaussianProcess, Standardise
from oodguard_training.detectors.sampling import balanced_sample
from oodguard_training.fitting.extraction import FeatureRunner
from oodguard_training.models.extractor import FEATURES
from oodguard_training.progress import say

ALLOWED_LOSS, LARGEST_NOISE = 0.005, 0.03
FEWEST_PHOTOS, MOST_PHOTOS, PHOTOS_PER_CLASS = 40, 128, 8
# A margin this near zero counts as partly right: counting whole photos would be mostly chance.
MARGIN_WIDTH = 0.05
MOST_DISPLACEMENT = 0.5


def quality(features: Tensor, labels: Tensor) -> Tensor:
    """Accuracy, and AUROC on unseen classes, with each photo judged by the others."""
    from oodguard_training.metrics import auroc  # slow to import, and most networks have no trial

    points = Standardise().fit(features)(features)
    class_means = GaussianProcess().fit(points, labels, torch.arange(len(labels)))[1]
    own = functional.one_hot(labels).bool()
    margins = class_means[own] - class_means.masked_fill(own, -torch.inf).amax(1)
    # A photo's nearest neighbour in another class is its nearest had its class been unseen.
    likeness = (points @ points.T).fill_diagonal_(-1)
    foreign = likeness.masked_fill(labels[:, None] == labels, -1)
    accuracy = float(torch.sigmoid(margins / MARGIN_WIDTH).mean())
    return torch.tensor([accuracy, auroc(-likeness.amax(1), -foreign.amax(1))])


def losses(exact: Tensor, faster: Tensor, labels: Tensor) -> Tensor:
    """What `quality` loses from the `exact` features to the `faster` ones.

    On so few photos, most of the difference is sampling noise. Antithetic sampling removes it: the
    loss is averaged with that of the opposite perturbation. A difference too large to be noise
    stands as it is.
    """
    wanted = quality(exact, labels)
    direct, opposite = (wanted - quality(each, labels) for each in (faster, 2 * exact - faster))
    return torch.where(direct > LARGEST_NOISE, direct, (direct + opposite) / 2)


def displacement(exact: Tensor, faster: Tensor) -> float:
    """How far the features moved, over how far a photo is from the one most like it.

    Classes that are far apart lose nothing in `quality`, even when small oddities are drowned.
    """
    nearest = torch.cdist(exact, exact).fill_diagonal_(torch.inf).amin(1)
    return float((faster - exact).norm(dim=1).mean() / nearest.mean())


def trial_photos(train: Sequence[Photo]) -> list[Photo]:
    """Photos of the largest classes; none if there are too few to measure a loss."""
    labels = torch.tensor([photo.label for photo in train])
    counts = labels.bincount()
    largest = counts.argsort(descending=True, stable=True)[: MOST_PHOTOS // PHOTOS_PER_CLASS]
    chosen = torch.isin(labels, largest[counts[largest] > 1])
    if chosen.sum() < FEWEST_PHOTOS or len(labels[chosen].unique()) < 2:
        return []
    indices = chosen.nonzero()[:, 0]
    return [train[at] for at in indices[balanced_sample(_renumbered(labels[chosen]), MOST_PHOTOS)]]


def choose(
    exact: FeatureRunner, faster: Iterable[FeatureRunner], photos: Sequence[Photo]
) -> FeatureRunner:
    labels = _renumbered(torch.tensor([photo.label for photo in photos]))

    def features(runner: FeatureRunner, name: str) -> Tensor:
        rows = runner.as_shipped().photos(photos, f"Trying {name}")
        return functional.normalize(rows[:, -runner.extractor.widths[-1] :])

    for runner in faster:
        name = " and ".join(runner.extractor.shortcuts)
        both = features(exact, "the exact network"), features(runner, name)
        lost, moved = losses(*both, labels), displacement(*both)
        accuracy, unseen = (-100 * lost).tolist()
        say(
            f"With {name}: accuracy {accuracy:+.1f} points, unseen-class AUROC {unseen:+.1f}, "
            f"features moved {moved:.0%} of the way to the next photo"
        )
        harmless = lost.max() <= ALLOWED_LOSS and moved <= MOST_DISPLACEMENT
        if harmless and _ignores_batching(runner.as_shipped(), photos[:3]):
            return runner
    return exact


def _ignores_batching(runner: FeatureRunner, photos: Sequence[Photo]) -> bool:
    """Rounding to integers would magnify a kernel's last digit, should that vary with the batch."""
    pixels = pixels_of(photos, runner.extractor.spec)
    engine = copy.copy(runner.engine)
    engine.max_batch = len(pixels)
    return np.allclose(
        engine.outputs(pixels)[FEATURES], runner(pixels[:, None]), rtol=1e-4, atol=1e-4
    )


def _renumbered(labels: Tensor) -> Tensor:
    numbers: Tensor = labels.unique(return_inverse=True)[1]
    return numbers
