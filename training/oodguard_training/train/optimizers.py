"""Optimisers and learning-rate schedules."""

from collections.abc import Iterable
from typing import Any

import torch
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from oodguard_training.train.recipe import Recipe

MOMENTUM = 0.9
DROPS = (0.5, 0.75, 0.9)  # Epochs 50, 75 and 90 of 100.
WARM_UP = 0.03
OBJECTIVE_RATE = 1e-5  # For CCU's mixtures.
HEAD_SPEED = 7
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Muon(Optimizer):
    """Nesterov momentum with each update made near-orthogonal (Jordan et al., 2024).

    torch's own takes no convolutions and works in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(MOMENTUM).add_(weight.grad)
                update = orthogonalise((weight.grad + MOMENTUM * velocity).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view(weight.shape), alpha=group["lr"])


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with its singular values all brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


def build_optimizers(network: nn.Module, objective: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Optimisers that between them hold every parameter once."""
    rate, decay = recipe.learning_rate, recipe.weight_decay
    weights = list(network.parameters())
    optimizers: list[Optimizer]
    if recipe.optimizer == "sgd":
        optimizers = [SGD(weights, rate, MOMENTUM, weight_decay=decay, nesterov=True)]
    elif recipe.optimizer == "adamw":
        groups = _by_depth(network, recipe.layer_decay, decay) if recipe.layer_decay else weights
        optimizers = [AdamW(groups, rate, weight_decay=decay, fused=True)]
    else:
        # A single filter has no others to be orthogonal to.
        filters = [weight for weight in weights if weight.ndim == 4 and len(weight) > 1]
        others = [weight for weight in weights if weight.ndim != 4 or len(weight) == 1]
        optimizers = [AdamW(others, rate / 4, weight_decay=decay)]
        if filters:
            optimizers.append(Muon(filters, rate, decay))
    if own := list(objective.parameters()):
        optimizers.append(SGD(own, OBJECTIVE_RATE, MOMENTUM, nesterov=True))
    return optimizers


def _by_depth(network: nn.Module, layer_decay: float, weight_decay: float) -> list[dict[str, Any]]:
    """Groups that learn the faster the later they come, and the new head fastest of all."""
    backbone, head = network.get_submodule("backbone"), network.get_submodule("head")
    groups = param_groups_layer_decay(backbone, weight_decay, layer_decay=layer_decay)
    return [*groups, {"params": list(head.parameters()), "lr_scale": HEAD_SPEED}]


def rate_factor(recipe: Recipe, step: int, steps: int) -> float:
    """The share of the full learning rate to use at `step`, counted from 0."""
    if recipe.schedule == "steps":
        return 0.1 ** sum(step >= drop * steps for drop in DROPS)
    return min((step + 1) / (WARM_UP * steps + 1), 1 - step / steps)


def set_rates(optimizers: Iterable[Optimizer], factor: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * group.get("lr_scale", 1) * factor
