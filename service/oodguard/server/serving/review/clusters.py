"""Ranking images by how much they look like part of a cluster that the training photos lack."""

import math

import numpy as np
from safetensors.numpy import load

from oodguard.bundle import Bundle
from oodguard.bundle.files import FEATURES
from oodguard.calibration.neighbours import Points, unit
from oodguard.errors import BundleError

NEIGHBOURS = 5
RECENT_IMAGES, FEWEST_RECENT, LARGEST_BANK = 2000, 30, 4096
OWN_WEIGHT = 0.25
# In-distribution images average about 1 + OWN_WEIGHT.
LEAST_EVIDENCE = 2.0


class RecentTraffic:
    """The embeddings and p-values of one model's latest distinct images, rejected or not.

    Evidence for a cluster has two parts. A lookalike's nearest neighbours in traffic tend to score
    high even when it does not. And traffic is denser around it than the training photos are, which
    takes a `bank` of their embeddings to see.
    """

    def __init__(self, bank: Points | None, width: int) -> None:
        self._bank = bank
        self._points = np.zeros((RECENT_IMAGES, width), np.float32)
        self._surprisals = np.zeros(RECENT_IMAGES)
        self._digests = np.zeros(RECENT_IMAGES, np.uint64)
        self._added = 0

    def add(self, digests: list[int], points: Points, p_values: list[float]) -> list[float | None]:
        """Return each image's evidence, going by those before it; None for a repeated image."""
        radii = self._radii(points)
        # Two matrix products for the whole batch cost far less than one for each image.
        to_recent, to_batch = points @ self._points.T, points @ points.T
        evidence: list[float | None] = []
        for row, (digest, p_value) in enumerate(zip(digests, p_values, strict=True)):
            count, slot = min(self._added, RECENT_IMAGES), self._added % RECENT_IMAGES
            if np.uint64(digest) in self._digests[:count]:  # Copies would pass for a cluster.
                evidence.append(None)
                continue
            surprisal = -math.log(p_value)
            evidence.append(self._evidence(to_recent[row, :count], radii[row], surprisal))
            self._points[slot], to_recent[:, slot] = points[row], to_batch[row]
            self._surprisals[slot], self._digests[slot] = surprisal, digest
            self._added += 1
        return evidence

    def _radii(self, points: Points) -> Points:
        """The similarity of each point's k-th nearest training photo."""
        if self._bank is None:
            return np.zeros(len(points), np.float32)
        return np.partition(points @ self._bank.T, -NEIGHBOURS, axis=1)[:, -NEIGHBOURS]

    def _evidence(self, similarity: Points, radius: float, surprisal: float) -> float:
        if len(similarity) < FEWEST_RECENT:
            return 0.0
        nearest = np.argpartition(similarity, -NEIGHBOURS)[-NEIGHBOURS:]
        evidence = float(self._surprisals[nearest].mean()) + OWN_WEIGHT * surprisal
        if self._bank is None:
            return evidence
        # The k-nearest-neighbour estimate of the density ratio, with add-one smoothing.
        expected = NEIGHBOURS * len(similarity) / len(self._bank)
        return evidence + math.log((np.count_nonzero(similarity > radius) + 1) / (expected + 1))


def training_bank(bundle: Bundle, width: int) -> Points | None:
    """Unit embeddings of training photos, or None: the bundle is served without them too."""
    try:
        bank = load(bundle.read(FEATURES))["bank"]
    except BundleError:
        return None
    if len(bank) < NEIGHBOURS or bank.shape[1] < width:
        return None
    return unit(bank[:: math.ceil(len(bank) / LARGEST_BANK), -width:].astype(np.float32))
