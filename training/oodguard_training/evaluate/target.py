"""A loaded bundle as the target of attacks, and checks that attacks on it can be believed."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodguard.bundle.files import WEIGHTS
from oodguard.errors import ScoreError
from oodguard.guard import Guard
from oodguard_training.attacks.apgd import loss_and_gradient
from oodguard_training.attacks.worst_case import AttackTarget
from oodguard_training.data.loading import run_spread
from oodguard_training.evaluate.sets import ScoredSet
from oodguard_training.guards.weights import restore_guard
from oodguard_training.tensors import to_images, to_pixels

# A backward pass holds every activation, so batches shrink as images grow.
PIXELS_PER_BATCH = {"cpu": 64 * 32 * 32, "cuda": 512 * 32 * 32}
SMALLEST_BATCH = 4
# In standard deviations of the ID scores.
LARGEST_HARMLESS_GAP = 0.05


def build_target(
    guard: Guard, device: torch.device, batch_size: int | None, *, gradients: bool
) -> AttackTarget:
    engine, spec = guard.engine, guard.manifest.input

    def served(images: Tensor) -> Tensor:
        outputs = run_spread(engine, to_pixels(images))
        scores: NDArray[np.floating] = outputs["score"]
        if taught := guard.calibration.taught:
            scores = taught.applied(outputs["embedding"], scores)
        if not np.isfinite(scores).all():
            raise ScoreError("The model gave an attacked image a score that is not finite.")
        # In double precision, because a threshold may lie between two single-precision scores.
        return torch.from_numpy(scores).double().to(images.device)

    fitting = max(SMALLEST_BATCH, PIXELS_PER_BATCH[device.type] // (spec.height * spec.width))
    target = AttackTarget(served, None, device, batch_size or fitting, min(spec.height, spec.width))
    if not (gradients and guard.bundle.has(WEIGHTS)):
        return target
    network = restore_guard(guard.bundle).to(device)
    return replace(target, differentiable=lambda images: network(images)[1])


def doubts_about(target: AttackTarget, guard: Guard, inside: ScoredSet) -> list[str]:
    """The reasons, if any, why attacks on this target could fail without its being robust."""
    if target.differentiable is None:
        return [
            "This bundle has no torch weights, so strong is its gradient-free attack alone. "
            "Low figures are no evidence of robustness: attacks with gradients are far stronger."
        ]
    pixels = inside.pixels(range(min(target.batch_size, len(inside.paths))))
    images = to_images(torch.from_numpy(pixels)).to(target.device)
    scores, gradient = loss_and_gradient(target.differentiable, images)
    doubts = []
    if flat := int((gradient.flatten(1) == 0).all(dim=1).sum()):
        doubts.append(
            f"The score has no gradient on {flat} of {len(images)} ID images tried, "
            "so the gradient attacks understate what an attacker can do."
        )
    gap = float((scores.flatten() - target.served(images)).abs().max())
    if gap > max(guard.manifest.score_tolerance, LARGEST_HARMLESS_GAP * inside.scores.std()):
        doubts.append(
            f"The torch weights and the served graph differ by up to {gap:.3g} in score, "
            "so the gradient attacks aim at a slightly different model."
        )
    return doubts
