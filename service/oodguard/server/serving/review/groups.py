"""Grouping images by likeness."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_GROUPS = 20


def group_alike(embeddings: Mapping[int, NDArray[Any]]) -> list[list[int]]:
    """Split ids into about √(n/2) groups by Ward's method: largest first, neighbours adjacent."""
    ids = list(embeddings)
    if len(ids) < 2:
        return [ids] if ids else []
    from oodguard.scipy_functions import hierarchy

    tree = hierarchy.linkage(np.array(list(embeddings.values()), np.float64), "ward")
    count = min(math.ceil(math.sqrt(len(ids) / 2)), MOST_GROUPS)
    group_of = hierarchy.fcluster(tree, count, "maxclust")
    groups: dict[int, list[int]] = {}
    for index in hierarchy.leaves_list(tree):
        groups.setdefault(group_of[index], []).append(ids[index])
    return sorted(groups.values(), key=len, reverse=True)
