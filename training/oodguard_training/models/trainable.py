"""A backbone by name, with resizing and normalisation before it and a linear head after."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard.errors import UsageError
from oodguard_training.models.cifar.densenet import densenet
from oodguard_training.models.cifar.small import small_network
from oodguard_training.models.cifar.wide_resnet import wide_resnet
from oodguard_training.models.loader import (
    create_model,
    published_preprocessing,
    timm_config,
    trial_run,
)
from oodguard_training.models.normalisation import Normalisation, Normalise

BUILT_IN: dict[str, Callable[[], tuple[nn.Module, int]]] = {
    "tiny": partial(small_network, 16),
    "small": partial(small_network, 32),
    "densenet-bc-100": densenet,
    "wrn-16-2": partial(wide_resnet, 16, 2),
    "wrn-16-4": partial(wide_resnet, 16, 4),
    "wrn-40-2": partial(wide_resnet, 40, 2),
    "wrn-40-4": partial(wide_resnet, 40, 4),
}
CIFAR = Normalisation((125.3 / 255, 123.0 / 255, 113.9 / 255), (63.0 / 255, 62.1 / 255, 66.7 / 255))


class Network(nn.Module):
    """Images in [0, 1], of any size, to `outputs` numbers each."""

    def __init__(self, name: str, outputs: int, size: int, *, pretrained: bool = False) -> None:
        super().__init__()
        self.size = size
        if name in BUILT_IN:
            (self.backbone, features), rule = BUILT_IN[name](), CIFAR
        else:
            self.backbone = create_model("timm", name, size, 0, pretrained=pretrained)
            features = trial_run(self.backbone.eval(), size, size, count=1).shape[1]
            rule = published_preprocessing("timm", name).rule
        self.normalise = Normalise(rule, stored=True)
        self.head = nn.Linear(features, outputs)
        if pretrained:
            # A random head would send noise through the pretrained weights in the first steps.
            with torch.no_grad():
                self.head.weight.mul_(0.01)

    def prepare(self, images: Tensor) -> Tensor:
        inputs = resize(self.normalise(images), self.size)
        return inputs.contiguous(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.backbone(self.prepare(images))).float()
        return outputs


def resize(images: Tensor, size: int) -> Tensor:
    """Resize square images with operations that every ONNX runtime has."""
    factor = images.shape[-1] // size
    if factor > 1:
        images = functional.avg_pool2d(images, factor)
    if images.shape[-1] != size:
        images = functional.interpolate(images, size=(size, size), mode="bilinear")
    return images


def soften(images: Tensor, size: int) -> Tensor:
    """Shrink towards `size` by overlapping windows, which leave no jagged edges.

    A network trained against attacks takes such edges, which any sharp photo has, for an attack.
    """
    factor = images.shape[-1] // size
    if factor < 2:
        return images
    padding = (factor + 1) // 2
    return functional.avg_pool2d(images, 2 * factor, factor, padding, count_include_pad=False)


def require_known(name: str) -> None:
    """Refuse a name that is neither built in nor timm's."""
    try:
        if name not in BUILT_IN:
            timm_config(name)
    except UsageError as error:
        raise UsageError(f"{error} The built-in networks are {', '.join(BUILT_IN)}.") from None


def is_transformer(name: str) -> bool:
    """Going by timm, which marks them as built for one input size."""
    return name not in BUILT_IN and timm_config(name).fixed_input_size
