"""Projected gradient descent in an L-infinity ball (Madry et al., 2018)."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

LEVELS = 255

Loss = Callable[[Tensor], Tensor]
Start = Literal["clean", "random"] | Tensor


def per_image(value: float | Tensor, images: Tensor) -> Tensor:
    """A number, or one number an image, shaped to broadcast over `images`."""
    return torch.as_tensor(value, dtype=images.dtype, device=images.device).reshape(-1, 1, 1, 1)


def project(points: Tensor, images: Tensor, radius: float | Tensor) -> Tensor:
    """The nearest valid images to `points` within `radius` of `images`."""
    reach = per_image(radius, images)
    return torch.clamp(points, (images - reach).clamp(min=0), (images + reach).clamp(max=1))


def random_start(
    images: Tensor, radius: float | Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """A uniform point of the ball, moved by whole 1/255 levels as in ATOM's code."""
    device = images.device if generator is None else generator.device
    unit = torch.rand(images.shape, generator=generator, device=device).to(images) * 2 - 1
    noise = torch.round(unit * per_image(radius, images) * LEVELS) / LEVELS
    return project(images + noise, images, radius)


def pgd(
    loss: Loss,
    images: Tensor,
    *,
    radius: float | Tensor,
    step: float | Tensor,
    steps: int,
    start: Start = "random",
    generator: torch.Generator | None = None,
) -> Tensor:
    """MINIMISE `loss(images) -> [N]` within `radius` of `images`, by `steps` sign steps.

    Each image gets its lowest-loss point among the clean image, the start and every iterate, so
    the result is never worse than either. Pass an OOD score to get images accepted, and its
    negative to get them rejected. `radius` and `step` are in [0, 1] pixel units: a number, or
    one for each image. No gradient is left on any parameter.
    """
    images = images.detach()
    best = images
    best_loss = torch.full((len(images),), torch.inf, device=images.device)

    def keep_best(points: Tensor, values: Tensor) -> None:
        nonlocal best, best_loss
        better = values.detach() < best_loss
        best = torch.where(better.view(-1, 1, 1, 1), points.detach(), best)
        best_loss = torch.where(better, values.detach(), best_loss)

    if isinstance(start, Tensor):
        points = project(start.detach(), images, radius)
    else:
        points = images if start == "clean" else random_start(images, radius, generator)
    if points is not images:
        with torch.no_grad():
            keep_best(images, loss(images))

    for _ in range(steps):
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            values = loss(points)
            (gradient,) = torch.autograd.grad(values.sum(), points)
        keep_best(points, values)
        moved = points.detach() - per_image(step, images) * gradient.nan_to_num().sign()
        points = project(moved, images, radius)

    with torch.no_grad():
        keep_best(points, loss(points))
    return best
