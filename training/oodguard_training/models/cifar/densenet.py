"""DenseNet-BC (Huang et al., 2017): 100 layers with growth 12 is the network of ATOM's tables."""

import torch
from torch import Tensor, nn


def _preactivated(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), convolution)


class DenseLayer(nn.Module):
    """Appends `growth` new channels to all those before it."""

    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.bottleneck = _preactivated(inputs, 4 * growth, 1)
        self.grow = _preactivated(4 * growth, growth, 3)

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps, self.grow(self.bottleneck(maps))], dim=1)


def densenet(depth: int = 100, growth: int = 12) -> tuple[nn.Module, int]:
    """The backbone, and the number of pooled features that it gives."""
    width = 2 * growth
    layers: list[nn.Module] = [nn.Conv2d(3, width, 3, padding=1, bias=False)]
    for block in range(3):
        if block:
            layers += [_preactivated(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range((depth - 4) // 6):
            layers.append(DenseLayer(width, growth))
            width += growth
    layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers), width
