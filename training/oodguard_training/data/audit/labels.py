"""Wrong labels: photos that a cross-validated ridge classifier puts firmly in another class.

As in confident learning (Northcutt et al., 2021), each class's output is measured against what
its own photos usually get.
"""

import numpy as np

from oodguard.calibration.neighbours import Indices, Points
from oodguard_training.data.audit.junk import class_sums
from oodguard_training.data.splits import NEVER_LEFT_OUT, group_folds

FOLDS, PENALTY = 5, 2.0
MOST_FOR_OWN_CLASS, LEAST_LEAD = 0.3, 0.85  # As shares of a class's usual output.
# A class, or a whole set, that the features cannot tell apart gives no ground to doubt a label.
LEAST_USUAL_OUTPUT, LEAST_ACCURACY, FEWEST_PHOTOS = 0.3, 0.6, 8


def find_disagreements(
    points: Points, labels: Indices, groups: Indices
) -> list[tuple[int, int, bool]]:
    """Each row that is predicted otherwise, as what, and whether clearly; the clearest first."""
    if len(np.unique(labels)) < 2:
        return []
    folds = group_folds(labels, groups, FOLDS)
    outputs, predicted, best = _out_of_fold(points, labels, folds)
    tested = folds != NEVER_LEFT_OUT
    counts, usual = np.bincount(labels), np.zeros(labels.max() + 1)
    for label, own in enumerate(np.split(outputs[np.argsort(labels)], counts.cumsum()[:-1])):
        usual[label] = np.median(own) if len(own) else 0
    own_share, other_share = (
        values / usual[classes].clip(LEAST_USUAL_OUTPUT / 3)
        for values, classes in ((outputs, labels), (best, predicted))
    )
    lead, differs = other_share - own_share, tested & (predicted != labels)
    is_clear = (own_share < MOST_FOR_OWN_CLASS) & (lead > LEAST_LEAD)
    is_clear &= (usual[labels] > LEAST_USUAL_OUTPUT) & (counts[labels] >= FEWEST_PHOTOS)
    is_clear &= differs.sum() <= (1 - LEAST_ACCURACY) * tested.sum()
    rows = sorted(np.flatnonzero(differs), key=lambda row: (not is_clear[row], -lead[row]))
    return [(int(row), int(predicted[row]), bool(is_clear[row])) for row in rows]


def _out_of_fold(points: Points, labels: Indices, folds: Indices) -> tuple[Points, Indices, Points]:
    """Each row's output for its own class, its best class, and that class's output."""
    inputs = points - points.mean(0)
    inputs /= max(float(np.linalg.norm(inputs)) / len(inputs) ** 0.5, 1e-6)
    if len(inputs) < inputs.shape[1]:  # The same inner products, in fewer dimensions.
        inputs = np.linalg.cholesky(inputs @ inputs.T + 1e-3 * np.eye(len(inputs))).astype("f4")
    gram = inputs.T @ inputs + PENALTY * np.eye(inputs.shape[1], dtype="f4")
    own, best = np.zeros((2, len(inputs)), np.float32)
    predicted = labels.copy()
    for fold in np.unique(folds[folds != NEVER_LEFT_OUT]):
        held = folds == fold
        rows, sums = inputs[held], class_sums(inputs, labels, ~held)
        priors = np.bincount(labels, ~held) / (~held).sum()
        weights = np.linalg.solve(gram - rows.T @ rows, sums.T - np.outer(sums.sum(0), priors))
        outputs = rows @ weights.astype("f4") + priors.astype("f4")
        own[held] = outputs[np.arange(len(rows)), labels[held]]
        predicted[held], best[held] = outputs.argmax(1), outputs.max(1)
    return own, predicted, best
