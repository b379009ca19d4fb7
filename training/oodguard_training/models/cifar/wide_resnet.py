"""Wide ResNet (Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return convolution


class WideBlock(nn.Module):
    """A pre-activation residual block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.residual = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            _convolution(outputs, outputs, 3),
        )
        same_shape = inputs == outputs and stride == 1
        self.shortcut = None if same_shape else _convolution(inputs, outputs, 1, stride)

    def forward(self, maps: Tensor) -> Tensor:
        activated = self.activate(maps)
        skipped = maps if self.shortcut is None else self.shortcut(activated)
        total: Tensor = skipped + self.residual(activated)
        return total


def wide_resnet(depth: int, widen: int) -> tuple[nn.Module, int]:
    """The backbone, and the number of pooled features that it gives."""
    width = 16
    layers: list[nn.Module] = [_convolution(3, width, 3)]
    for stage in range(3):
        outputs = 16 * widen * 2**stage
        for block in range((depth - 4) // 6):
            layers.append(WideBlock(width, outputs, stride=2 if stage and not block else 1))
            width = outputs
    layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers), width
