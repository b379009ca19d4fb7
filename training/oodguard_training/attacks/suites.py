"""Which attacks make up each family. Radii are in 1/255 levels."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.attacks.apgd import apgd
from oodguard_training.attacks.pgd import LEVELS, Loss, pgd, random_start
from oodguard_training.attacks.square import square
from oodguard_training.attacks.worst_case import Attack, AttackTarget
from oodguard_training.transforms.corruptions import CORRUPTIONS, SEVERITIES, corrupt

PAPER_RADIUS, PAPER_STEPS = 8, 40
QUICK_STEPS = 8
COARSE_SIDE = 32


def every_corruption(generator: torch.Generator) -> list[Attack]:
    def run(name: str, severity: int, clean: Tensor, worst: Tensor) -> Tensor:
        return corrupt(clean, name, severity, generator)

    return [
        Attack(name, partial(run, name, severity))
        for name in CORRUPTIONS
        for severity in SEVERITIES
    ]


def paper_attack(loss: Loss, generator: torch.Generator) -> Attack:
    """ATOM's test: 40 steps of one level from one random start, within 8 levels."""
    run = partial(pgd, loss, radius=PAPER_RADIUS / LEVELS, step=1 / LEVELS, steps=PAPER_STEPS)
    return Attack("linf", lambda clean, _: run(clean, start="random", generator=generator))


def gradient_attacks(
    loss: Loss, levels: int, steps: int, restarts: int, generator: torch.Generator
) -> list[Attack]:
    """The members of `strong` that need gradients, cheapest first, so that few images go on.

    Most keep near the clean image for long: a guard that has learnt the look of an attack's noise
    rejects any random start, and the gradients there do not lead back.
    """
    radius = levels / LEVELS

    def from_clean(reach: float, count: int, clean: Tensor, worst: Tensor) -> Tensor:
        return pgd(loss, clean, radius=reach, step=2 * reach / count, steps=count, start="clean")

    def onward(clean: Tensor, worst: Tensor) -> Tensor:
        return apgd(loss, clean, radius=radius, steps=steps, start=worst)

    def restart(clean: Tensor, worst: Tensor) -> Tensor:
        return onward(clean, random_start(clean, radius, generator))

    attacks = [
        Attack("quick", partial(from_clean, radius, QUICK_STEPS)),
        Attack("small_steps", partial(from_clean, radius, steps)),
    ]
    if levels > 1:
        half = (levels // 2) / LEVELS
        attacks.append(Attack("half_radius", partial(from_clean, half, -(-steps // 2))))
    return [*attacks, Attack("apgd", onward), *[Attack("apgd_restart", restart)] * restarts]


def coarse_attack(loss: Loss, levels: int, steps: int, block: int) -> Attack:
    """Small steps that move whole blocks of pixels, and so leave the finest detail as it was.

    A guard that watches that detail has gradients too erratic for the other members to follow.
    """

    def with_block_gradients(images: Tensor) -> Tensor:
        means = functional.avg_pool2d(images, block, ceil_mode=True)
        spread = functional.interpolate(means, scale_factor=block)
        blocks = spread[:, :, : images.shape[2], : images.shape[3]]
        return loss(images.detach() + (blocks - blocks.detach()))

    radius = levels / LEVELS
    run = partial(pgd, with_block_gradients, radius=radius, step=2 * radius / steps, steps=steps)
    return Attack("coarse", lambda clean, _: run(clean, start="clean"))


def strong(
    target: AttackTarget,
    levels: int,
    *,
    steps: int,
    restarts: int,
    queries: int,
    goal: float,
    generator: torch.Generator,
) -> list[Attack]:
    """Every attack that this target allows within `levels`. Only `square` needs no gradients."""
    attacks = []
    if target.differentiable is not None:
        attacks += gradient_attacks(target.differentiable, levels, steps, restarts, generator)
        if (block := target.side // COARSE_SIDE) > 1:
            attacks.append(coarse_attack(target.differentiable, levels, -(-steps // 2), block))
        if levels >= PAPER_RADIUS:
            attacks.append(paper_attack(target.differentiable, generator))
    run = partial(square, target.served, radius=levels / LEVELS, queries=queries, goal=goal)
    search = Attack("square", lambda clean, worst: run(clean, start=worst, generator=generator))
    return [*attacks, search]
