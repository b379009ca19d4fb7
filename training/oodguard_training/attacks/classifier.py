"""The four attacks of Lee et al. (2018). They aim at the classifier, and know of no detector.

DeepFool and Carlini-Wagner stop at the decision boundary. The code behind Lee et al.'s tables goes
far past it, which changes what detects them, so each has an `overshot` form that does the same.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.attacks.apgd import loss_and_gradient

Classify = Callable[[Tensor], Tensor]
ClassifierAttack = Callable[[Classify, Tensor, Tensor], Tensor]

FGSM_STEP = 0.05
BIM_STEP, BIM_STEPS = 0.01, 6
DEEPFOOL_STEPS, DEEPFOOL_RIVALS, DEEPFOOL_OVERSHOOT = 5, 9, 1.1
CW_STEPS, CW_RATE = 100, 0.002
# Their multiplier for a CIFAR-10 DenseNet is 0.6, on gradients divided by the 10 classes.
LEE_DEEPFOOL_OVERSHOOT = 6.0
# Their rate is 0.01 standard deviations of a pixel. On a CIFAR-10 DenseNet, the slowest image of
# a batch as large as theirs took 7 steps.
LEE_CW_STEPS, LEE_CW_RATE = 8, 0.0025


def attacks_by_name(cw_steps: int = CW_STEPS) -> dict[str, ClassifierAttack]:
    return {
        "FGSM": fgsm,
        "BIM": bim,
        "DeepFool": deepfool,
        "CW": partial(carlini_wagner, steps=cw_steps),
        "DeepFool, overshot": overshot_deepfool,
        "CW, overshot": partial(overshot_carlini_wagner, steps=cw_steps),
    }


def fgsm(classify: Classify, images: Tensor, labels: Tensor, step: float = FGSM_STEP) -> Tensor:
    def loss(points: Tensor) -> Tensor:
        return functional.cross_entropy(classify(points), labels, reduction="none")

    return (images + step * loss_and_gradient(loss, images)[1].sign()).clamp(0, 1)


def bim(classify: Classify, images: Tensor, labels: Tensor) -> Tensor:
    for _ in range(BIM_STEPS):
        images = fgsm(classify, images, labels, BIM_STEP)
    return images


@torch.enable_grad()
def deepfool(
    classify: Classify, images: Tensor, labels: Tensor, overshoot: float = DEEPFOOL_OVERSHOOT
) -> Tensor:
    """Go `overshoot` times the way to the nearest linearised boundary, until the label changes."""
    points, active = images.clone(), torch.arange(len(images), device=images.device)
    for _ in range(DEEPFOOL_STEPS):
        with torch.no_grad():  # A fooled image is spared a backward pass for each rival.
            active = active[classify(points[active]).argmax(1) == labels[active]]
        if not len(active):
            break
        current = points[active].requires_grad_()
        logits = classify(current)
        top = logits.topk(min(1 + DEEPFOOL_RIVALS, logits.shape[1])).values
        steps = []
        for gap in (top[:, :1] - top[:, 1:]).unbind(1):
            (gradient,) = torch.autograd.grad(gap.sum(), current, retain_graph=True)
            length = gradient.square().sum((1, 2, 3), keepdim=True).clamp_min(1e-12)
            steps.append(-(gap.detach().view(-1, 1, 1, 1) + 1e-4) * gradient / length)
        options = torch.stack(steps)
        shortest = options[options.flatten(2).norm(dim=2).argmin(0), torch.arange(len(active))]
        points[active] = (points[active] + overshoot * shortest).clamp(0, 1)
    return points


def overshot_deepfool(classify: Classify, images: Tensor, labels: Tensor) -> Tensor:
    return deepfool(classify, images, labels, LEE_DEEPFOOL_OVERSHOOT)


def carlini_wagner(
    classify: Classify, images: Tensor, labels: Tensor, steps: int = CW_STEPS
) -> Tensor:
    """Minimise |x' - x|^2 + max(z_y - z_rival, 0) with Adam; keep the nearest point that fools."""
    best, least = images.clone(), images.new_full((len(images),), torch.inf)
    for points, fooled in islice(_descend(classify, images, labels, CW_RATE, pull=1), steps):
        distance = (points - images).square().sum((1, 2, 3))
        better = fooled & (distance < least)
        best[better], least[better] = points[better], distance[better]
    return best


def overshot_carlini_wagner(
    classify: Classify, images: Tensor, labels: Tensor, steps: int = CW_STEPS
) -> Tensor:
    """Without the distance term, so that Adam's momentum carries each image past the boundary.

    Lee et al.'s code has the term, but x' and x share their memory there, so it is always zero. It
    stops one step after a whole batch is past the hinge. Here an image stops at `LEE_CW_STEPS`, or
    when it is fooled if that is later, and so does not depend on its batch.
    """
    found, done = images.clone(), torch.zeros_like(labels, dtype=torch.bool)
    path = _descend(classify, images, labels, LEE_CW_RATE, pull=0)
    for points, fooled in islice(path, min(LEE_CW_STEPS, steps), steps + 1):
        found[fooled & ~done] = points[fooled & ~done]
        if (done := done | fooled).all():
            break
    return found


@torch.no_grad()
def _descend(
    classify: Classify, images: Tensor, labels: Tensor, rate: float, pull: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Adam's points on pull |x' - x|^2 + max(z_y - z_rival, 0), and which of them fool."""

    def margin(pairs: Tensor, points: Tensor) -> Tensor:
        return -classify(points).gather(1, pairs).diff()[:, 0]

    points, logits = images.clone(), classify(images)
    rivals = logits.scatter(1, labels[:, None], -torch.inf).argmax(1)
    pairs, optimiser = torch.stack([labels, rivals], dim=1), torch.optim.Adam([points], rate)
    while True:
        yield points, logits.argmax(1) != labels
        points.grad = 2 * pull * (points - images)
        # Most steps are spent past the hinge, where no backward pass is needed.
        if (short := logits.gather(1, pairs).diff()[:, 0] <= 0).any():
            points.grad[short] += loss_and_gradient(partial(margin, pairs[short]), points[short])[1]
        optimiser.step()
        logits = classify(points.clamp_(0, 1))
