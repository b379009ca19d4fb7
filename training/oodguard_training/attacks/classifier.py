"""The four attacks of Lee et al. (2018). They aim at the classifier, and know of no detector."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.attacks.apgd import loss_and_gradient

Classify = Callable[[Tensor], Tensor]

FGSM_STEP = 0.05
BIM_STEP, BIM_STEPS = 0.01, 6
DEEPFOOL_STEPS, DEEPFOOL_RIVALS, DEEPFOOL_OVERSHOOT = 5, 9, 1.1
CW_STEPS, CW_RATE = 100, 0.002


def fgsm(classify: Classify, images: Tensor, labels: Tensor, step: float = FGSM_STEP) -> Tensor:
    def loss(points: Tensor) -> Tensor:
        return functional.cross_entropy(classify(points), labels, reduction="none")

    return (images + step * loss_and_gradient(loss, images)[1].sign()).clamp(0, 1)


def bim(classify: Classify, images: Tensor, labels: Tensor) -> Tensor:
    for _ in range(BIM_STEPS):
        images = fgsm(classify, images, labels, BIM_STEP)
    return images


@torch.enable_grad()
def deepfool(classify: Classify, images: Tensor, labels: Tensor) -> Tensor:
    """Step just past the nearest linearised boundary, until the label changes."""
    points, active = images.clone(), torch.arange(len(images), device=images.device)
    for _ in range(DEEPFOOL_STEPS):
        current = points[active].requires_grad_()
        logits = classify(current)
        if not (still := logits.argmax(1) == labels[active]).any():
            break
        top = logits.topk(min(1 + DEEPFOOL_RIVALS, logits.shape[1])).values
        steps = []
        for gap in (top[:, :1] - top[:, 1:]).unbind(1):
            (gradient,) = torch.autograd.grad(gap.sum(), current, retain_graph=True)
            length = gradient.square().sum((1, 2, 3), keepdim=True).clamp_min(1e-12)
            steps.append(-(gap.detach().view(-1, 1, 1, 1) + 1e-4) * gradient / length)
        options = torch.stack(steps)
        shortest = options[options.flatten(2).norm(dim=2).argmin(0), torch.arange(len(active))]
        active = active[still]
        points[active] = (points[active] + DEEPFOOL_OVERSHOOT * shortest[still]).clamp(0, 1)
    return points


@torch.enable_grad()
def carlini_wagner(
    classify: Classify, images: Tensor, labels: Tensor, steps: int = CW_STEPS
) -> Tensor:
    """Minimise |x' - x|^2 + max(z_y - z_rival, 0) with Adam; keep the nearest point that fools."""
    with torch.no_grad():
        rivals = classify(images).scatter(1, labels[:, None], -torch.inf).argmax(1, keepdim=True)
    points, best = images.clone().requires_grad_(), images.clone()
    least = torch.full((len(images),), torch.inf, device=images.device)
    optimiser = torch.optim.Adam([points], CW_RATE)
    for _ in range(steps):
        logits, distance = classify(points), (points - images).square().sum((1, 2, 3))
        margin = (logits.gather(1, labels[:, None]) - logits.gather(1, rivals))[:, 0]
        better = (logits.argmax(1) != labels) & (distance < least)
        best[better], least[better] = points.detach()[better], distance.detach()[better]
        (points.grad,) = torch.autograd.grad((distance + margin.clamp_min(0)).sum(), points)
        optimiser.step()
        points.data.clamp_(0, 1)
    return best
