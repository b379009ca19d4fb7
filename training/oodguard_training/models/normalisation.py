"""How a network wants its pixel values."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

Channels = tuple[float, ...]
LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, by which Pillow, OpenCV and TensorFlow make grey.


@dataclass(frozen=True)
class Normalisation:
    """(x * pixel_max - mean) / std, for x in [0, 1]. Channels are in the network's order."""

    mean: Channels = (0.0,)
    std: Channels = (1.0,)
    pixel_max: float = 1
    bgr: bool = False
    grey: bool = False

    def swapped(self) -> Self:
        """The other channel order, in which each colour keeps its own mean and std."""
        return replace(self, mean=self.mean[::-1], std=self.std[::-1], bgr=not self.bgr)

    def as_options(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in part) for part in (self.mean, self.std))
        order = "" if self.grey else " --bgr" if self.bgr else " --rgb"
        return f"--mean {mean} --std {std} --pixel-max {self.pixel_max:g}{order}"

    def alternatives(self) -> list[Normalisation]:
        """The rules that this one is often mistaken for, the likeliest first."""
        if self.grey:
            rules = [replace(rule, grey=True) for rule in (*ANY_CHANNELS, MNIST)]
        else:
            common = (self, IMAGENET, *ANY_CHANNELS, CAFFE)
            rules = [self.swapped(), *common, *(rule.swapped() for rule in common)]
            # Training on OpenCV's images often leaves a mean for RGB on channels that are BGR.
            rules += [replace(rule, bgr=not rule.bgr) for rule in common]
        return [rule for rule in dict.fromkeys(rules) if rule != self]


IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CAFFE = Normalisation((103.939, 116.779, 123.68), pixel_max=255, bgr=True)
MNIST = Normalisation((0.1307,), (0.3081,))
ANY_CHANNELS = (Normalisation(), Normalisation((0.5,), (0.5,)), Normalisation(pixel_max=255))


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, rule: Normalisation, *, stored: bool = False) -> None:
        """With `stored`, the mean and std are saved with the weights."""
        super().__init__()
        self.rule = rule
        for name, values in (("mean", rule.mean), ("std", rule.std)):
            channels = torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)
            self.register_buffer(name, channels, persistent=stored)

    def forward(self, images: Tensor) -> Tensor:
        if self.rule.grey:
            images = (images * images.new_tensor(LUMA).view(1, 3, 1, 1)).sum(1, keepdim=True)
        elif self.rule.bgr:
            images = images.flip(1)
        if self.rule.pixel_max != 1:
            images = images * self.rule.pixel_max
        return (images - self.mean) / self.std
