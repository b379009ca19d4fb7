"""How a network wants its pixel values."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

Channels = tuple[float, ...]


@dataclass(frozen=True)
class Normalisation:
    """(x * pixel_max - mean) / std, for x in [0, 1]. Channels are in the network's order."""

    mean: Channels = (0.0,)
    std: Channels = (1.0,)
    pixel_max: float = 1
    bgr: bool = False

    def as_options(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in part) for part in (self.mean, self.std))
        order = " --bgr" if self.bgr else ""
        return f"--mean {mean} --std {std} --pixel-max {self.pixel_max:g}{order}"


IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
COMMON = (
    IMAGENET,
    Normalisation(),
    Normalisation((0.5,), (0.5,)),
    Normalisation(pixel_max=255),
    Normalisation((103.939, 116.779, 123.68), pixel_max=255, bgr=True),
)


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
        if self.rule.bgr:
            images = images.flip(1)
        if self.rule.pixel_max != 1:
            images = images * self.rule.pixel_max
        return (images - self.mean) / self.std
