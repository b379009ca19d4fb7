"""Auto-PGD (Croce and Hein, 2020): sign steps with momentum, halved when progress stalls."""

import torch
from torch import Tensor

from oodguard_training.attacks.pgd import Loss, project

MOMENTUM = 0.25
NEEDED_SHARE_OF_GAINS = 0.75


def apgd(loss: Loss, images: Tensor, *, radius: float, steps: int, start: Tensor) -> Tensor:
    """Minimise `loss` within `radius` of `images`. The result is never worse than the start."""
    points = previous = best = project(start, images, radius)
    values, gradient = loss_and_gradient(loss, points)
    best_values, best_gradient = values, gradient
    step = torch.full_like(values, 2 * radius)
    gains = torch.zeros_like(values)
    was_halved = torch.zeros_like(values, dtype=torch.bool)
    best_at_checkpoint, last_checkpoint, checkpoints = best_values, 0, _checkpoints(steps)

    for iteration in range(1, steps + 1):
        moved = project(points - step * gradient.sign(), images, radius)
        if iteration > 1:
            moved = points + (1 - MOMENTUM) * (moved - points) + MOMENTUM * (points - previous)
        previous, points = points, project(moved, images, radius)
        earlier_values, (values, gradient) = values, loss_and_gradient(loss, points)
        gains += values < earlier_values

        is_best = values < best_values
        best, best_values = points.where(is_best, best), values.where(is_best, best_values)
        best_gradient = gradient.where(is_best, best_gradient)

        if iteration in checkpoints:
            oscillates = gains < NEEDED_SHARE_OF_GAINS * (iteration - last_checkpoint)
            was_halved = oscillates | (~was_halved & (best_values >= best_at_checkpoint))
            step = (step / 2).where(was_halved, step)
            points, values = best.where(was_halved, points), best_values.where(was_halved, values)
            gradient = best_gradient.where(was_halved, gradient)
            best_at_checkpoint, last_checkpoint = best_values, iteration
            gains.zero_()
    return best


def loss_and_gradient(loss: Loss, points: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's loss, shaped [N, 1, 1, 1] to broadcast over the pixels, and its gradient."""
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        values = loss(points)
        (gradient,) = torch.autograd.grad(values.sum(), points)
    return values.detach().to(points.dtype).view(-1, 1, 1, 1), gradient.nan_to_num()


def _checkpoints(steps: int) -> set[int]:
    """The paper's schedule: first after 22% of the steps, then ever sooner, down to every 6%."""
    percents, gap = [22], 22
    while percents[-1] < 100:
        gap = max(gap - 3, 6)
        percents.append(percents[-1] + gap)
    return {-(-percent * steps // 100) for percent in percents}
