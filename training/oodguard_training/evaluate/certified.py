"""The family `certified`: the lowest score that any image within a radius can be proven to have."""

import numpy as np
import torch

from oodguard.bundle.files import CERTIFIED
from oodguard.errors import BundleError
from oodguard.guard import Guard
from oodguard_training.evaluate.config import EvalConfig, Family
from oodguard_training.evaluate.results import Condition, Outcome
from oodguard_training.evaluate.sets import ScoredSet
from oodguard_training.guards.hardened import CertifiedScore
from oodguard_training.progress import track
from oodguard_training.tensors import TORCH_BATCH


def is_hardened(guard: Guard) -> bool:
    return CERTIFIED in guard.manifest.checksums


def certify(guard: Guard, images: ScoredSet, effort: EvalConfig) -> dict[Condition, Outcome]:
    """For the very images that `strong` attacks, so that the two figures bracket the truth."""
    scores = images.scores[: effort.attack_limit]
    if is_hardened(guard):
        bounds = _lower_bounds(CertifiedScore.of_bundle(guard.bundle), images, effort)
        if (bounds > scores).any():
            raise BundleError(
                f"The graph of {guard.manifest.name} scores an image below its own proven bound, "
                "so it was changed after it was hardened. Harden it again."
            )
    else:  # Metrics take finite scores only, and this one is under every threshold.
        bounds = np.full((len(effort.radii), len(scores)), float(np.finfo(np.float32).min))
    return {
        Condition(Family.CERTIFIED, radius): Outcome(lowest, ("no proof",) * len(lowest), ())
        for radius, lowest in zip(effort.radii, bounds, strict=True)
    }


def _lower_bounds(score: CertifiedScore, images: ScoredSet, effort: EvalConfig) -> np.ndarray:
    rows = range(min(effort.attack_limit, len(images.paths)))
    batches = [rows[at : at + TORCH_BATCH] for at in rows[::TORCH_BATCH]]
    parts = [
        torch.stack([score.lower_bound(pixels, radius) for radius in effort.radii])
        for pixels in map(images.pixels, track(batches, "Proving", len(batches)))
    ]
    return torch.cat(parts, dim=1).numpy()
