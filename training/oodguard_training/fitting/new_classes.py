"""Fitting new classes on embeddings, with thresholds from cross-validation."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oodguard.calibration import Calibration, images_needed
from oodguard.calibration.held_out import balanced_over_groups
from oodguard.calibration.neighbours import Indices, Points, unit
from oodguard_training.data.audit.junk import (
    Flags,
    class_sums,
    core_of_classes,
    similarity_to_own_class,
)
from oodguard_training.data.splits import group_folds
from oodguard_training.guards.added_classes import AddedClasses
from oodguard_training.guards.linear_head import LinearHead

# As shares of a class's median cosine to its mean. Below the first, foreign photos start to get in,
# so no threshold goes lower, whatever that rejects. Most of them stay under the second.
LEAST_TYPICALITY, JUNK_TYPICALITY = 0.5, 0.25
FOLDS = 4
GATE = 4  # Times the scores' range from typical to γ, for each unit of log-odds.


@dataclass(frozen=True, eq=False)
class NewClasses:
    """`log_odds` and `scores` are of the new photos, each as if its group had been left out."""

    module: AddedClasses
    log_odds: Tensor
    scores: Tensor
    old_relabelled: float
    """The share of the old photos that a new class wins, also cross-validated."""


def find_junk(points: Points, labels: Indices, groups: Indices) -> Flags:
    core = core_of_classes(points, labels, groups, np.ones(len(points), bool))
    junk: Flags = _typicality(points, labels, groups, core)[0] < JUNK_TYPICALITY
    return junk


def fit_new_classes(
    bank: Tensor,
    points: Points,
    labels: Indices,
    groups: Indices,
    old_scores: Tensor,
    calibration: Calibration,
) -> NewClasses:
    """`bank` stands for the old classes, and `old_scores` are the old guard's of the new photos."""
    everything = np.ones(len(points), bool)
    typicality, usual = _typicality(points, labels, groups, everything)
    fewest = images_needed(calibration.reject_rate, calibration.confidence)
    counted = -typicality[balanced_over_groups(groups, fewest)]
    limit = float(counted.max())  # Junk may have left too few for the rate.
    if len(counted) >= fewest:
        limit = Calibration.at_rate(
            counted, calibration.reject_rate, calibration.confidence
        ).threshold
    least = float(np.clip(-limit, LEAST_TYPICALITY, 0.999))
    # A typical new photo gets a typical score, and the least that is accepted gets γ.
    span = max(calibration.threshold - float(np.median(calibration.scores)), 1e-6)
    slope = span / (1 - least)

    rows = torch.cat([bank, torch.from_numpy(points)])
    targets = torch.cat([torch.zeros(len(bank), dtype=torch.long), torch.from_numpy(labels) + 1])
    head = _against_old(rows, targets)
    module = AddedClasses().keep(
        weight=head.weight[1:] - head.weight[0],
        bias=head.bias[1:] - head.bias[0],
        means=torch.from_numpy(unit(class_sums(points, labels, everything)).T / usual),
        slope=torch.tensor(slope),
        intercept=torch.tensor(calibration.threshold + slope * least),
        gate=torch.tensor(GATE * span),
    )

    folds = group_folds(targets.numpy(), np.concatenate([-1 - np.arange(len(bank)), groups]), FOLDS)
    logits = head(rows)
    for held in (torch.from_numpy(folds == fold) for fold in range(FOLDS)):
        logits[held] = _against_old(rows[~held], targets[~held])(rows[held])
    old, new = (logits[:, 1:] - logits[:, :1]).split([len(bank), len(points)])
    to_means = torch.from_numpy(points) @ module.means
    to_means[torch.arange(len(points)), labels] = torch.from_numpy(typicality).float()
    relabelled = float((old.amax(1) > 0).float().mean())
    return NewClasses(module, new, module.lowered(old_scores, new, to_means), relabelled)


def _typicality(
    points: Points, labels: Indices, groups: Indices, core: Flags
) -> tuple[Points, Points]:
    """Each photo's cosine to its class's mean, over the class's median; and those medians."""
    own = similarity_to_own_class(points, labels, groups, core)
    usual = np.array([np.median(own[labels == label]) for label in range(labels.max() + 1)])
    usual = usual.clip(1e-3).astype(np.float32)
    return (own / usual[labels]).astype(np.float32), usual


def _against_old(rows: Tensor, targets: Tensor) -> LinearHead:
    # Halfway to equal classes: unweighted, the old photos' number would drown a new class.
    return LinearHead().fit_weighted(rows, targets, targets.bincount().float().rsqrt())
