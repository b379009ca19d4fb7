"""Finding copies of one photo: the same file again, or one resized or saved at another quality."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import cKDTree

from oodguard.calibration.groups import components
from oodguard.images import Pixels

SKETCH_SIDE = 16
COPY_DISTANCE = 3.0  # root mean square, in grey levels
CANDIDATES = 6


def sketch(pixels: Pixels) -> Pixels:
    """Shrink a photo to what survives resizing and recompression."""
    small = Image.fromarray(pixels).resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BOX)
    return np.asarray(small)


def group_copies(digests: NDArray[np.uint64], sketches: Pixels) -> NDArray[np.intp]:
    """Give each photo a group number that it shares with its copies."""
    _, distinct, inverse = np.unique(digests, return_index=True, return_inverse=True)
    sketches, count = sketches[distinct], len(distinct)
    half = SKETCH_SIDE // 2
    quarters = sketches.reshape(count, 2, half, 2, half, 3).mean(axis=(2, 4)).reshape(count, -1)
    # A mean over a quarter differs less than its pixels do, so no copy lies outside this bound.
    bound = COPY_DISTANCE * np.sqrt(quarters.shape[1])
    _, near = cKDTree(quarters).query(quarters, CANDIDATES, distance_upper_bound=bound)
    first, column = np.nonzero((near < count) & (near != np.arange(count)[:, None]))
    second = near[first, column]
    # Where all photos look alike, as on an inspection line, a copy must be closer still.
    pairs = np.random.default_rng(0).integers(count, size=(2, 1000))
    limit = min(COPY_DISTANCE, 0.1 * float(np.median(_distances(sketches, *pairs))))
    same = _distances(sketches, first, second) <= limit
    return components((first[same], second[same]), count)[inverse]


def _distances(
    sketches: Pixels, first: NDArray[np.intp], second: NDArray[np.intp]
) -> NDArray[np.float32]:
    distances = np.empty(len(first), np.float32)
    for start in range(0, len(first), 4096):
        part = slice(start, start + 4096)
        difference = sketches[first[part]].astype(np.float32) - sketches[second[part]]
        distances[part] = np.sqrt(np.square(difference).mean(axis=(1, 2, 3)))
    return distances
