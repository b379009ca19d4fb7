"""A torch network that also gives its inner layers, and the search for those layers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard.errors import UsageError, listing
from oodguard.images import InputSpec
from oodguard_training.export.optimize.token_merging import Merging, is_ensemble
from oodguard_training.models.loader import logits_of, trial_run
from oodguard_training.models.normalisation import Normalisation, Normalise
from oodguard_training.models.stages import Taps, choose_stages, find_stages, is_channels_last

WIDEST_DETAIL = 1280


class TappedNetwork(nn.Module):
    """Maps images in [0, 1] to one row of features.

    A backbone's output is its final features. A classifier's output is its logits, and its final
    features are the input of the module `last`, or the last of `layers` if that is None. To save
    time, a transformer may follow the plan `merging`.
    """

    def __init__(
        self,
        model: nn.Module,
        rule: Normalisation,
        layers: list[str],
        last: str | None,
        taps: Taps,
        merging: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.normalise, self.model = Normalise(rule), model
        self.layers, self.last, self.taps = layers, last, taps
        self.merging = merging
        if merging:
            Merging(model, merging)
        self.eval().requires_grad_(False)

    def arguments(self) -> dict[str, Any]:
        """All that made this network but the model and the rule."""
        return {name: getattr(self, name) for name in ("layers", "last", "taps", "merging")}

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self.parts(images), dim=1)

    def parts(self, images: Tensor) -> list[Tensor]:
        seen: dict[str, Tensor] = {}
        aspect = int(images.shape[2]) / int(images.shape[3])

        def keep(name: str, inputs: tuple[Any, ...], output: Any) -> None:
            if name == self.last:
                seen[name] = _mean(inputs[0], aspect)
            else:
                seen[name] = (_detail if self.taps == "detail" else _mean)(output, aspect)

        names = [*self.layers, *filter(None, [self.last])]
        with _watching(self.model, names, keep):
            output = logits_of(self.model(self.normalise(images)))
        return [*(seen[name] for name in names), output]


def tap(
    model: nn.Module,
    rule: Normalisation,
    spec: InputSpec,
    taps: Taps,
    *,
    is_classifier: bool,
    told: list[str] | None = None,
) -> TappedNetwork:
    """Find the feature layers by a trial run, unless `told` names them, the final one last."""
    model.eval().requires_grad_(False)
    calls: list[tuple[str, torch.Size]] = []

    def note(name: str, _: object, output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append((name, output.shape))

    with _watching(model, [name for name, _ in model.named_modules() if name], note):
        output = trial_run(model, spec.height, spec.width, channels=1 if rule.grey else 3)
    # A module that runs twice, such as a shared ReLU, has no one output.
    runs = Counter(name for name, _ in calls)
    shapes = {name: shape for name, shape in calls if runs[name] == 1}
    if told:
        if unknown := [name for name in told if name not in shapes]:
            raise UsageError(
                f"The network has no layer {listing(unknown)} that runs once. It has: "
                f"{listing([name for name in shapes if name.count('.') < 2])}."
            )
        return TappedNetwork(model, rule, told, None, "stages")
    last = _last_layer(model, shapes, output.shape[1]) if is_classifier else None
    if is_ensemble(model):  # Its branches' inputs differ in size, and would pass for stages.
        shapes = {name: shape for name, shape in shapes.items() if len(shape) == 3}
    stages = [name for name in find_stages(shapes) if name != last]
    return TappedNetwork(model, rule, choose_stages(stages, taps), last, taps)


@contextmanager
def _watching(
    model: nn.Module, names: list[str], watch: Callable[[str, Any, Any], None]
) -> Iterator[None]:
    def hook(name: str, _: nn.Module, inputs: Any, output: Any) -> None:
        watch(name, inputs, output)

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(hook, name))
            )
        yield


def _last_layer(model: nn.Module, shapes: dict[str, torch.Size], class_count: int) -> str:
    for name in reversed(shapes):
        is_linear = isinstance(model.get_submodule(name), nn.Linear | nn.Conv2d)
        if is_linear and shapes[name][1] in ((1, 2) if class_count == 2 else (class_count,)):
            return name
    raise UsageError("No last linear layer was found; name the feature layers with --layers.")


def _channels_first(maps: Tensor, aspect: float) -> Tensor:
    return maps.permute(0, 3, 1, 2) if is_channels_last(maps.shape, aspect) else maps


def _mean(output: Tensor, aspect: float) -> Tensor:
    if output.ndim == 4:
        return _channels_first(output, aspect).mean((2, 3))
    # A copy, since a later layer may work in place.
    return output.mean(1) if output.ndim == 3 else output.clone()


def _detail(output: Tensor, aspect: float) -> Tensor:
    """Keep what the final pooling loses: a coarse grid of a map, or a block's class token."""
    if output.ndim == 3:
        return functional.layer_norm(output[:, 0], output.shape[2:])
    maps = _channels_first(output, aspect)
    channels, *sides = map(int, maps.shape[1:])  # A tracer gives tensors.
    cells = max(1, min(3, math.isqrt(WIDEST_DETAIL // channels), *sides))
    stride = [side // cells for side in sides]
    kernel = [side - (cells - 1) * step for side, step in zip(sides, stride, strict=True)]
    return functional.avg_pool2d(maps, kernel, stride).flatten(1)
