"""Finding photos that belong together, such as a burst or the views of one object.

They are not independent: a model fitted on one finds the others too familiar, and together they
say little more than one does. Distances are relative to the usual one within a class, so that one
rule suits any backbone.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from oodguard.calibration.neighbours import Indices, Points, nearest, pair_similarity

NEIGHBOURS = 8
# Nearly the same shot. Only such photos are linked across classes, or across named groups.
SAME_SHOT = 0.1
# Cuts to try, the loosest first. Few independent photos are closer than the third.
CUTS = (0.36, 0.27, 0.18, 0.12, 0.08, 0.05, 0.03)
USUAL_CUT, SHARE_THAT_SHOWS_GROUPS = CUTS[2], 0.2
BURST_GAPS = (10.0, 3.0, 1.0)  # seconds
# Links that would join more of a class than this show a continuum, not groups.
LARGEST_SHARE, ALWAYS_ALLOWED_SIZE = 0.5, 8

Links = tuple[Indices, Indices]


def find_groups(
    points: Points | None,
    labels: Indices,
    names: Sequence[Hashable | None],
    times: NDArray[np.float64] | None = None,
) -> Indices:
    """Number the groups from 0. Photos with the same name, if not None, are always in one.

    `points` are unit feature vectors, and `times` are in seconds, or NaN where unknown.
    """
    first_named: dict[Hashable, int] = {}
    anchors = [at if n is None else first_named.setdefault(n, at) for at, n in enumerate(names)]
    links = [(np.arange(len(labels)), np.array(anchors, np.intp))]
    if times is not None:
        order = np.lexsort((times, labels))
        same_class = labels[order[:-1]] == labels[order[1:]]
        gaps = np.where(same_class, np.diff(times[order]), np.inf)
        links.append(_loosest_links((order[:-1], order[1:]), gaps, BURST_GAPS, labels))
    if points is not None and len(points) > 2:
        is_named = np.array([name is not None for name in names])
        links.append(_close_in_features(points, labels, is_named))
    first, second = map(np.concatenate, zip(*links, strict=True))
    return components((first, second), len(labels))


def subfolder_names(classes: Sequence[str], subfolders: Sequence[str]) -> list[Hashable | None]:
    """A class's subfolder names a group, unless it holds nearly the whole class."""
    pairs = list(zip(classes, subfolders, strict=True))
    class_sizes, sizes = Counter(classes), Counter(pairs)
    return [p if p[1] and sizes[p] <= 0.9 * class_sizes[p[0]] else None for p in pairs]


def position_in_group(groups: Indices) -> Indices:
    """0 for each group's first row, 1 for its second, and so on."""
    order = np.argsort(groups, kind="stable")
    positions = np.empty(len(groups), np.intp)
    positions[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return positions


def _close_in_features(points: Points, labels: Indices, is_named: NDArray[np.bool_]) -> Links:
    near = nearest(points, NEIGHBOURS)
    first, second = np.repeat(np.arange(len(near)), near.shape[1]), near.ravel()
    ratios = (1 - pair_similarity(points, first, second)) / _usual_distance(points, labels)
    has_groups = np.mean(ratios[:: near.shape[1]] < USUAL_CUT) > SHARE_THAT_SHOWS_GROUPS
    cuts = CUTS if has_groups else CUTS[CUTS.index(USUAL_CUT) :]
    across = labels[first] != labels[second]
    ratios[(across | (is_named[first] & is_named[second])) & (ratios > SAME_SHOT)] = np.inf
    return _loosest_links((first, second), ratios, cuts, labels)


def _usual_distance(points: Points, labels: Indices) -> float:
    """The median cosine distance between two random photos of one class."""
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    same = labels[order[:-1]] == labels[order[1:]]
    pairs = (order[:-1][same], order[1:][same]) if same.any() else (order[:-1], order[1:])
    return max(1 - float(np.median(pair_similarity(points, *pairs))), 1e-6)


def _loosest_links(
    links: Links, lengths: NDArray[np.floating], cuts: Sequence[float], labels: Indices
) -> Links:
    """For each class, the links within the loosest cut that still leaves it in several groups."""
    first, second = links
    classes = np.unique(labels, return_inverse=True)[1]
    allowed = np.maximum(LARGEST_SHARE * np.bincount(classes), ALWAYS_ALLOWED_SIZE)
    cut_of = np.full(len(allowed), -1.0)
    for cut in cuts:
        kept = lengths <= cut
        parts = components((first[kept], second[kept]), len(labels)) * len(allowed) + classes
        found, sizes = np.unique(parts, return_counts=True)
        overgrown = np.zeros(len(allowed), bool)
        overgrown[(found % len(allowed))[sizes > allowed[found % len(allowed)]]] = True
        cut_of[(cut_of < 0) & ~overgrown] = cut
        if (cut_of > 0).all():
            break
    kept = lengths <= np.minimum(cut_of[classes[first]], cut_of[classes[second]])
    return first[kept], second[kept]


def components(links: Links, count: int) -> Indices:
    from oodguard.scipy_functions import connected_components, coo_array

    graph = coo_array((np.ones(len(links[0])), links), shape=(count, count))
    numbers: Indices = connected_components(graph, directed=False)[1].astype(np.intp)
    return numbers
