"""Nearest neighbours among feature vectors, in time near linear in their number."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float32]
Indices = NDArray[np.intp]

EXACT_UP_TO, LEAF_SIZE, TREES, PROJECTED_WIDTH = 4096, 1024, 3, 256


def unit(rows: NDArray[np.floating]) -> Points:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    directions: Points = (rows / lengths.clip(1e-12)).astype(np.float32, copy=False)
    return directions


def nearest(points: Points, count: int) -> Indices:
    """For each unit vector, up to `count` others, the most similar first.

    Past a few thousand points they come from random projection trees, which seldom part two
    points that are very close, and often miss a neighbour that is not.
    """
    count = min(count, len(points) - 1)
    generator = np.random.default_rng(0)
    if len(points) <= EXACT_UP_TO:
        return _within(points, count)[0]
    if points.shape[1] > PROJECTED_WIDTH:
        points = unit(points @ generator.standard_normal((points.shape[1], PROJECTED_WIDTH), "f4"))
    found = np.empty((len(points), TREES, count), np.intp)
    similarity = np.empty(found.shape, np.float32)
    for tree in range(TREES):
        for leaf in _leaves(points, np.arange(len(points)), generator):
            within, similarity[leaf, tree] = _within(points[leaf], count)
            found[leaf, tree] = leaf[within]
    candidates, alike = found.reshape(len(points), -1), similarity.reshape(len(points), -1)
    repeats = np.tril(candidates[:, :, None] == candidates[:, None], -1).any(2)
    best = np.argsort(np.where(repeats, np.inf, -alike), axis=1)[:, :count]
    return np.take_along_axis(candidates, best, 1)


def pair_similarity(points: Points, first: Indices, second: Indices) -> Points:
    similarity = np.empty(len(first), np.float32)
    for start in range(0, len(first), 1024):
        part = slice(start, start + 1024)
        similarity[part] = np.vecdot(points[first[part]], points[second[part]])
    return similarity


def _within(points: Points, count: int) -> tuple[Indices, Points]:
    distance = -(points @ points.T)
    np.fill_diagonal(distance, np.inf)
    found = np.argpartition(distance, count, axis=1)[:, :count]
    found = np.take_along_axis(found, np.take_along_axis(distance, found, 1).argsort(1), 1)
    return found, -np.take_along_axis(distance, found, 1)


def _leaves(points: Points, rows: Indices, generator: np.random.Generator) -> Iterator[Indices]:
    if len(rows) <= LEAF_SIZE:
        yield rows
        return
    one, other = points[generator.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(points[rows] @ (one - other))], 2):
        yield from _leaves(points, half, generator)
