"""A six-layer network cheap enough to train against attacks on one CPU core."""

from torch import Tensor, nn


def _layer(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    # A smooth activation gives an attack gradients that it can follow, in training and after.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.SiLU(),
    )


class ResidualStage(nn.Module):
    """Halves the resolution, then refines the result with one residual layer."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.shrink = _layer(inputs, outputs, kernel, stride=2)
        self.refine = _layer(outputs, outputs, 3, stride=1)

    def forward(self, maps: Tensor) -> Tensor:
        shrunk: Tensor = self.shrink(maps)
        refined: Tensor = self.refine(shrunk)
        return shrunk + refined


def small_network(width: int) -> tuple[nn.Module, int]:
    """The backbone, and the number of pooled features that it gives."""
    backbone = nn.Sequential(
        ResidualStage(3, width, kernel=4),
        ResidualStage(width, 2 * width, kernel=3),
        ResidualStage(2 * width, 4 * width, kernel=3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    return backbone, 4 * width
