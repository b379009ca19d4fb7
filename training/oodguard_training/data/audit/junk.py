"""Junk: photos that belong to no class.

A photo's typicality is its cosine to the nearest class mean and to its nearest typical photos,
each over the median's. Neither counts the least typical photos, so junk of one kind cannot vouch
for itself. The cut follows the set's own tail: a varied set has to be left more room.
"""

import numpy as np
from numpy.typing import NDArray

from oodguard.calibration.groups import position_in_group
from oodguard.calibration.held_out import UNLABELLED
from oodguard.calibration.neighbours import Indices, Points, nearest, unit

Flags = NDArray[np.bool_]
Values = NDArray[np.floating]

BLANK_CONTRAST, BLANK_SHARE_OF_USUAL = 6.0, 0.2  # In grey levels; and of the class's median.
CORE_SHARE, ROUNDS = 0.8, 3
NEIGHBOURS, REFERENCE_PHOTOS, ROWS_AT_ONCE = 3, 2048, 4096
TAIL, CUT_FACTOR, SURELY_FOREIGN, HIGHEST_CUT = 0.1, 0.7, 0.2, 0.4
CLUSTER_TAIL, CLUSTER_FACTOR = 0.08, 1.6
FEWEST_PHOTOS = 5  # A class with fewer says too little of what is usual for it.


def find_blank(contrast: Values, labels: Indices) -> Flags:
    usual = _by_class(contrast, labels, 0.5)
    return (contrast < BLANK_CONTRAST) & (contrast < BLANK_SHARE_OF_USUAL * usual)


def find_foreign(points: Points, labels: Indices, groups: Indices, blank: Flags) -> Flags:
    typical = ~blank
    for _ in range(2):  # A small class can hold enough junk to sway its first mean.
        to_means = _similarity_to_class_means(points, labels, groups, typical)
        lowest = to_means < np.minimum(
            np.quantile(to_means, TAIL), _by_class(to_means, labels, 0.5)
        )
        typical = ~blank & ~lowest
    to_photos = _similarity_to_photos(points, labels, groups, typical)
    typicality = np.sqrt(_relative(to_means, labels) * _relative(to_photos, labels))

    rest = ~blank & (typicality > SURELY_FOREIGN)
    for _ in range(2):
        tail = np.quantile(typicality[rest], TAIL) if rest.any() else 0.0
        cut = min(CUT_FACTOR * tail**2, HIGHEST_CUT)
        rest = ~blank & (typicality > cut)
    # Atypical photos that are one another's neighbours are junk of one kind.
    low = typicality < min(np.quantile(typicality, CLUSTER_TAIL), 0.75 * tail)
    near = nearest(points, NEIGHBOURS)
    clustered = low & low[near].all(1) & (typicality[near].mean(1) < CLUSTER_FACTOR * cut)
    foreign: Flags = ((typicality <= cut) | clustered) & _in_large_class(labels, groups)
    return foreign


def similarity_to_own_class(
    points: Points, labels: Indices, groups: Indices, core: Flags
) -> Values:
    """The cosine of each photo to the mean of its class's `core` photos, less its own group's."""
    cells = np.unique(groups * (labels.max() + 1) + labels, return_inverse=True)[1]
    by_class, by_cell = class_sums(points, labels, core), class_sums(points, cells, core)
    similarity = np.empty(len(points), np.float32)
    for start in range(0, len(points), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        others = by_class[labels[part]] - by_cell[cells[part]]
        similarity[part] = np.vecdot(points[part], unit(others))
    return similarity


def core_of_classes(points: Points, labels: Indices, groups: Indices, usable: Flags) -> Flags:
    """The most typical photos of each class."""
    core = usable
    for _ in range(ROUNDS):
        own = similarity_to_own_class(points, labels, groups, core)
        core = usable & (own >= _by_class(own, labels, 1 - CORE_SHARE))
    return core


def class_sums(points: Points, labels: Indices, counted: Flags) -> Points:
    from scipy.sparse import csr_array

    members = csr_array((counted.astype(np.float32), (labels, np.arange(len(labels)))))
    sums: Points = members @ points
    return sums


def _similarity_to_class_means(
    points: Points, labels: Indices, groups: Indices, usable: Flags
) -> Values:
    labelled, known = labels != UNLABELLED, labels.clip(0)
    core = core_of_classes(points, known, groups, labelled & usable)
    similarity = points @ unit(class_sums(points, known, core)).T
    similarity[np.arange(len(points)), known] = similarity_to_own_class(points, known, groups, core)
    best: Values = similarity.max(1)
    return best


def _similarity_to_photos(
    points: Points, labels: Indices, groups: Indices, typical: Flags
) -> Values:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(typical))
    rows = rows[np.argsort(position_in_group(labels[rows]), kind="stable")[:REFERENCE_PHOTOS]]
    reference, count, parts = points[rows].T, min(NEIGHBOURS, len(rows)), []
    for start in range(0, len(points), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        similarity = np.where(groups[part, None] == groups[rows], 0, points[part] @ reference)
        parts.append(np.partition(similarity, -count, axis=1)[:, -count:].mean(1))
    return np.concatenate(parts)


def _relative(similarity: Values, labels: Indices) -> Values:
    """Over the median photo's, or over its own class's where that class is the more varied."""
    usual = np.minimum(np.median(similarity), _by_class(similarity, labels, 0.5))
    ratios: Values = (similarity / usual.clip(1e-3)).clip(1e-3)
    return ratios


def _by_class(values: Values, labels: Indices, quantile: float) -> Values:
    """For each row, that quantile of its class's values."""
    order = np.lexsort((values, labels))
    first, end = (np.searchsorted(labels[order], labels, side) for side in ("left", "right"))
    return values[order[first + (quantile * (end - first)).astype(np.intp)]]


def _in_large_class(labels: Indices, groups: Indices) -> Flags:
    classes, counts = np.unique(np.unique([labels, groups], axis=1)[0], return_counts=True)
    sizes = np.bincount(labels - labels.min())[labels - labels.min()]
    several = counts[np.searchsorted(classes, labels)] > 1
    large: Flags = several & (sizes >= FEWEST_PHOTOS)
    return large
