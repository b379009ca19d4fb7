"""Augmented batches from arrays of pixels. Each follows from the seed and its place in the run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodguard.images import Pixels
from oodguard_training.models.trainable import resize
from oodguard_training.tensors import to_levels
from oodguard_training.train.distributed import DistributedContext
from oodguard_training.train.recipe import Recipe
from oodguard_training.transforms.augmentation import augment, augment_outliers, smooth_noise
from oodguard_training.transforms.randomness import Draw

Indices = NDArray[np.int64]
CHUNK_PIXELS = 512 * 32 * 32  # Augmented at once.


@dataclass(frozen=True)
class TrainingSet:
    """Labelled inliers, and outliers unless the method makes its own or uses none."""

    pixels: Pixels
    labels: Indices
    outliers: Pixels | None = None


def take(pixels: Pixels, rows: Indices) -> Tensor:
    """Those rows, as uint8 [N, 3, H, W]."""
    return torch.from_numpy(pixels[rows]).permute(0, 3, 1, 2)


def sample(pixels: Pixels, count: int, seed: int) -> Tensor:
    """Up to `count` different images."""
    return take(pixels, _shuffled(len(pixels), seed, 0)[:count])


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> Indices:
    return np.random.default_rng([seed, epoch, count]).permutation(count)


def stream(count: int, seed: int, first: int, length: int) -> Indices:
    """Positions `first` onwards of an endless run of shuffles of range(count)."""
    epochs = range(first // count, (first + length - 1) // count + 1)
    parts = [
        _shuffled(count, seed, epoch)[max(0, first - epoch * count) :][:length] for epoch in epochs
    ]
    return np.concatenate(parts)[:length]


@dataclass(frozen=True)
class Feed:
    """This process's part of every batch."""

    data: TrainingSet
    recipe: Recipe
    context: DistributedContext
    seed: int

    def inliers(self, step: int, draw: Draw) -> tuple[Tensor, Tensor]:
        """The images and labels for a step."""
        count = self.context.share(self.recipe.batch_size)
        first = (step * self.context.size + self.context.rank) * count
        rows = stream(len(self.data.pixels), self.seed, first, count)
        images = self._load(self.data.pixels, rows)
        labels = torch.from_numpy(self.data.labels[rows]).to(self.context.device)
        # Whole levels, like the outliers: rounding must not be what tells the two apart.
        return to_levels(augment(images, self.recipe, draw)) / 255, labels

    def outliers(self, round_number: int, count: int, draw: Draw) -> Iterator[Tensor]:
        """`count` augmented outliers for a round, as uint8 chunks in main memory."""
        pool = self.data.pixels if self.data.outliers is None else self.data.outliers
        first = (round_number * self.context.size + self.context.rank) * count
        if self.recipe.outlier_pool is None:
            rows = stream(len(pool), self.seed + 1, first, count)
        else:
            fixed = _shuffled(len(pool), self.seed, 0)[: self.recipe.outlier_pool]
            rows = fixed[stream(len(fixed), self.seed + 1, first, count)]
        chunk = max(1, CHUNK_PIXELS // (self.recipe.side or pool.shape[1]) ** 2)
        for start in range(0, count, chunk):
            images = self._load(pool, rows[start : start + chunk])
            if self.data.outliers is None:
                yield to_levels(smooth_noise(images, draw)).cpu()
            else:
                yield to_levels(augment_outliers(images, self.recipe, draw)).cpu()

    def _load(self, pixels: Pixels, rows: Indices) -> Tensor:
        """As floats at the recipe's side. In parts, as the stored side may be far larger."""
        stored = pixels.shape[1]
        side = min(self.recipe.side or stored, stored)
        at_once = max(1, CHUNK_PIXELS // stored**2)
        parts = (take(pixels, rows[at : at + at_once]) for at in range(0, len(rows), at_once))
        return torch.cat([resize(part.to(self.context.device) / 255, side) for part in parts])
