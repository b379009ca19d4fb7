"""A loaded bundle as the victim of attacks, and checks that attacks on it can be believed."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from oodguard.bundle.files import WEIGHTS
from oodguard.errors import ScoreError
from oodguard.guard import Guard
from oodguard_training.attacks.apgd import loss_and_gradient
from oodguard_training.attacks.worst_case import Victim, to_levels
from oodguard_training.evaluation.sets import ScoredSet
from oodguard_training.loading import run_graph
from oodguard_training.restore import restore_guard
from oodguard_training.tensors import to_images

# A backward pass holds every activation, so batches shrink as images grow.
PIXELS_PER_BATCH = {"cpu": 64 * 32 * 32, "cuda": 512 * 32 * 32}
SMALLEST_BATCH = 4
# In standard deviations of the ID scores.
LARGEST_HARMLESS_GAP = 0.05


def build_victim(
    guard: Guard, device: torch.device, batch_size: int | None, *, gradients: bool
) -> Victim:
    engine, spec = guard.engine, guard.manifest.input

    def served(images: Tensor) -> Tensor:
        pixels = to_levels(images).permute(0, 2, 3, 1).contiguous().cpu().numpy()
        parts = np.array_split(pixels, min(engine.streams, len(pixels)))
        scores = run_graph(engine, parts)[1]
        if not np.isfinite(scores).all():
            raise ScoreError("The model gave an attacked image a score that is not finite.")
        # In double precision, because a threshold may lie between two single-precision scores.
        return torch.from_numpy(scores).double().to(images.device)

    fitting = max(SMALLEST_BATCH, PIXELS_PER_BATCH[device.type] // (spec.height * spec.width))
    victim = Victim(served, None, device, batch_size or fitting, min(spec.height, spec.width))
    if not (gradients and guard.bundle.has(WEIGHTS)):
        return victim
    twin = restore_guard(guard.bundle).to(device)
    return replace(victim, differentiable=lambda images: twin(images)[1])


def doubts_about(victim: Victim, guard: Guard, inside: ScoredSet) -> list[str]:
    """The reasons, if any, why attacks on this victim could fail without its being robust."""
    if victim.differentiable is None:
        return [
            "This bundle has no torch weights, so strong is its gradient-free attack alone. "
            "Low figures are no evidence of robustness: attacks with gradients are far stronger."
        ]
    pixels = inside.pixels(range(min(victim.batch_size, len(inside.paths))))
    images = to_images(torch.from_numpy(pixels)).to(victim.device)
    scores, gradient = loss_and_gradient(victim.differentiable, images)
    doubts = []
    if flat := int((gradient.flatten(1) == 0).all(dim=1).sum()):
        doubts.append(
            f"The score has no gradient on {flat} of {len(images)} ID images tried, "
            "so the gradient attacks understate what an attacker can do."
        )
    gap = float((scores.flatten() - victim.served(images)).abs().max())
    if gap > max(guard.manifest.score_tolerance, LARGEST_HARMLESS_GAP * inside.scores.std()):
        doubts.append(
            f"The torch weights and the served graph differ by up to {gap:.3g} in score, "
            "so the gradient attacks aim at a slightly different model."
        )
    return doubts
