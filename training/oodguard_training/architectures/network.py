"""A backbone by name, with resizing and normalisation before it and a linear head after."""

from collections.abc import Callable, Sequence
from functools import partial

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard.errors import UsageError
from oodguard_training.architectures.densenet import densenet
from oodguard_training.architectures.small import small_network
from oodguard_training.architectures.wide_resnet import wide_resnet

BUILT_IN: dict[str, Callable[[], tuple[nn.Module, int]]] = {
    "tiny": partial(small_network, 16),
    "small": partial(small_network, 32),
    "densenet-bc-100": densenet,
    "wrn-40-2": partial(wide_resnet, 40, 2),
    "wrn-40-4": partial(wide_resnet, 40, 4),
}
CIFAR_MEAN = (125.3 / 255, 123.0 / 255, 113.9 / 255)
CIFAR_DEVIATION = (63.0 / 255, 62.1 / 255, 66.7 / 255)


class Network(nn.Module):
    """Images in [0, 1], of any size, to `outputs` numbers each."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, outputs: int, size: int, *, pretrained: bool = False) -> None:
        super().__init__()
        self.size = size
        mean: Sequence[float] = CIFAR_MEAN
        deviation: Sequence[float] = CIFAR_DEVIATION
        if name in BUILT_IN:
            self.backbone, features = BUILT_IN[name]()
        else:
            self.backbone, features = _timm_backbone(name, size, pretrained=pretrained)
            config = timm.data.resolve_model_data_config(self.backbone)
            mean, deviation = config["mean"], config["std"]
        self.register_buffer("mean", torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(1, 3, 1, 1))
        self.head = nn.Linear(features, outputs)
        if pretrained:
            # A random head would send noise through the pretrained weights in the first steps.
            with torch.no_grad():
                self.head.weight.mul_(0.01)

    def forward(self, images: Tensor) -> Tensor:
        inputs = resize((images - self.mean) / self.deviation, self.size)
        features = self.backbone(inputs.contiguous(memory_format=torch.channels_last))
        outputs: Tensor = self.head(features).float()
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
    if name not in BUILT_IN and not timm.is_model(name):
        raise UsageError(
            f"There is no network called {name!r}: "
            f"choose {', '.join(BUILT_IN)} or the name of a timm model."
        )


def is_transformer(name: str) -> bool:
    """Going by timm, which marks them as built for one input size."""
    config = None if name in BUILT_IN else timm.get_pretrained_cfg(name)
    return bool(config and config.fixed_input_size)


def _timm_backbone(name: str, size: int, *, pretrained: bool) -> tuple[nn.Module, int]:
    require_known(name)
    create = partial(timm.create_model, name, pretrained=pretrained, num_classes=0)
    try:
        # Transformers must be told their input size; convolutional models refuse to be.
        backbone = create(img_size=size) if is_transformer(name) else create()
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(1, 3, size, size)).shape[1]
    except (OSError, RuntimeError, AssertionError) as error:
        raise UsageError(f"Cannot build {name} for {size} px images: {error}") from error
    return backbone, features
