"""A torch classifier's closing softmax or sigmoid, taken off so that it is not applied twice."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from oodguard_training.models.loader import logits_of

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "log-softmax": lambda logits: logits.log_softmax(1),
    "sigmoid": torch.sigmoid,
}
SMALLEST_PROBABILITY = 1e-30


@torch.no_grad()
def remove_activation(model: nn.Module, images: Tensor) -> str | None:
    """Make `model` give logits, and name what was taken off.

    It goes by the numbers, since `forward` may call a function rather than a module.
    """
    calls: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.shape[2:].numel() == 1:
            calls.append((module, output.reshape(len(output), -1).clone()))

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        output = logits_of(model(images))
    for module, logits in calls:
        # A log-softmax of its own output changes nothing, which is no sign of an activation.
        if logits.shape != output.shape or torch.equal(logits, output):
            continue
        for name, activation in ACTIVATIONS.items():
            if torch.allclose(activation(logits), output, atol=1e-6):
                _answer_with(model, module)
                return name
    if are_probabilities(output):
        model.register_forward_hook(
            lambda _, __, output: logits_of(output).clamp_min(SMALLEST_PROBABILITY).log()
        )
        return "softmax"
    return None


def are_probabilities(rows: Tensor, tolerance: float = 1e-3) -> bool:
    sums_to_one = bool((rows.sum(1) - 1).abs().max() < tolerance)
    return rows.shape[1] > 1 and bool((rows >= 0).all()) and sums_to_one


def _answer_with(model: nn.Module, module: nn.Module) -> None:
    latest: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Tensor) -> None:
        latest[:] = [output.clone()]  # The activation may work in place.

    module.register_forward_hook(keep)
    model.register_forward_hook(lambda *_: latest.pop())
