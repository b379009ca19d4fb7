"""A gradient-free random search, after the Square Attack (Andriushchenko et al., 2020).

The original begins from stripes over the whole image, which a guard trained on attacks rejects on
sight. Here the stripes are only the first proposal, kept if they help.
"""

import math

import torch
from torch import Tensor

from oodguard_training.attacks.pgd import Loss, project
from oodguard_training.transforms.randomness import Draw

# Squares shrink geometrically between these shares of the shorter side.
FIRST_SIDE, LAST_SIDE = 0.5, 0.08


@torch.no_grad()
def square(
    loss: Loss,
    images: Tensor,
    *,
    radius: float,
    queries: int,
    start: Tensor,
    goal: float = -math.inf,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Minimise `loss` by pushing random squares to the edge of the ball, `queries` times.

    An image is left alone once its loss is below `goal`, and never ends worse than its start.
    """
    draw = Draw(generator, images.device)
    best = project(start, images, radius)
    best_values = loss(best).clone()
    height, width = images.shape[-2:]

    for query in range(queries):
        active = (best_values >= goal).nonzero()[:, 0]
        if len(active) == 0:
            break
        clean, count = images[active], len(active)
        if query == 0:
            proposal = clean + radius * draw.signs((count, 3, 1, width))
        else:
            share = FIRST_SIDE * (LAST_SIDE / FIRST_SIDE) ** (query / queries)
            side = max(1, round(share * min(height, width)))
            rows, columns = _spans(count, height, side, draw), _spans(count, width, side, draw)
            window = rows[:, None, :, None] & columns[:, None, None, :]
            pushed = clean + radius * draw.signs((count, 3, 1, 1))
            proposal = pushed.where(window, best[active])
        proposal = proposal.clamp(0, 1)
        values = loss(proposal)
        # Keeping ties lets the search wander across the flat parts of a stepped score.
        kept = values <= best_values[active]
        best[active[kept]], best_values[active[kept]] = proposal[kept], values[kept]
    return best


def _spans(count: int, length: int, side: int, draw: Draw) -> Tensor:
    """For each image, a mask of `side` consecutive positions out of `length`."""
    first = draw.integers((count, 1), 0, length - side + 1)
    positions = torch.arange(length, device=draw.device)
    return (positions >= first) & (positions < first + side)
