"""A small network whose score can be bounded over a whole box of images.

Interval bound propagation (Gowal et al., 2018): an affine layer takes a box's centre c and radius
r to W c + b and |W| r. Leaky ReLU, pooling and area averages are monotone, so they act on its ends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

SIDE, GAIN = 32, 4.0
# Training on bounds switches most plain ReLUs off for good. A power of two adds no rounding.
LEAK = 0.125
UNIT_ROUNDOFF = 2.0**-24  # Of single precision.
SCALAR_STEPS = 4  # Roundings around a sum: its products, its bias, and constants folded into it.


@dataclass(frozen=True)
class Box:
    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, images: Tensor, radius: float) -> Self:
        return cls((images - radius).clamp(min=0), (images + radius).clamp(max=1))

    @property
    def centre(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> Tensor:
        return (self.high - self.low) / 2

    def through(self, monotone: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(monotone(self.low), monotone(self.high))

    def widened(self, margin: Tensor | float) -> Self:
        return type(self)(self.low - margin, self.high + margin)


def rounding_error(terms: int, magnitude: Tensor) -> Tensor:
    """The most that a single-precision sum can be off, in any order (Higham, 2002, section 3.1).

    `magnitude` is the sum of the terms' absolute values.
    """
    bound = (terms + SCALAR_STEPS) * UNIT_ROUNDOFF
    return bound / (1 - bound) * magnitude


def area_weights(source: int, target: int) -> Tensor:
    """[target, source]: the share of each new pixel that each old one covers."""
    edges = torch.arange(target + 1, dtype=torch.float64)[:, None] * source / target
    return (edges - torch.arange(source)).clamp(0, 1).diff(dim=0).float() * (target / source)


def shrink(images: Tensor) -> Tensor:
    """To the network's side by area averages, which move by no more than the pixels do."""
    height, width = images.shape[2:]
    if height % SIDE == 0 == width % SIDE:
        return functional.avg_pool2d(images, (height // SIDE, width // SIDE))
    rows, columns = (area_weights(side, SIDE).to(images) for side in (height, width))
    return rows @ images @ columns.T


class Shape(NamedTuple):
    """Of one convolution. `pool` is the side of the maximum that follows it.

    An `absolute` layer takes the size of each sum first, so that one filter finds an edge of
    either sign.
    """

    outputs: int
    kernel: int
    stride: int = 1
    padding: int = 0
    pool: int = 1
    absolute: bool = False


class Layer(nn.Conv2d):
    def __init__(self, inputs: int, shape: Shape) -> None:
        super().__init__(inputs, shape.outputs, shape.kernel, shape.stride, shape.padding)
        self.shape = shape

    def activate(self, sums: Tensor) -> Tensor:
        return self.pooled(sums.abs() if self.shape.absolute else sums)

    def pooled(self, sums: Tensor) -> Tensor:
        pool = self.shape.pool
        return functional.leaky_relu(functional.max_pool2d(sums, pool) if pool > 1 else sums, LEAK)

    def bound(self, box: Box, *, rounding: bool) -> Box:
        """Of what `pooled` takes. With `rounding`, of what single precision can make of them."""
        centre, radius = box.centre, box.radius
        if rounding:
            radius = radius + rounding_error(self.weight[0].numel(), centre.abs() + radius)
        sums, spread = self(centre), self._conv_forward(radius, self.weight.abs(), None)
        if rounding and self.bias is not None:
            spread = spread + rounding_error(self.weight[0].numel(), self.bias.abs())[:, None, None]
        sums = sums.to(centre.dtype)  # In bf16, a narrow box's two ends would round to one.
        sums = sums.abs() if self.shape.absolute else sums
        return Box(sums - spread, sums + spread)


class IntervalNetwork(nn.Module):
    """Images in [0, 1], of any size, to the log-odds against being an outlier."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        super().__init__()
        widths = [3, *(shape.outputs for shape in shapes)]
        self.shapes = list(shapes)
        self.layers = nn.Sequential(*map(Layer, widths[:-1], shapes, strict=True))

    def forward(self, images: Tensor) -> Tensor:
        *hidden, last = self._layers()
        maps = _centred(shrink(images))
        for layer in hidden:
            maps = layer.activate(layer(maps))
        outputs: Tensor = last(maps).flatten().float()
        return outputs

    def highest(self, box: Box, *, rounding: bool = False) -> Tensor:
        """What no image in the box can bring the output above."""
        *hidden, last = self._layers()
        height, width = box.low.shape[2:]
        box = box.through(shrink)
        if rounding:  # An average of pixels is one window's sum, or a column's and then a row's.
            window = (height // SIDE + 1) * (width // SIDE + 1)
            box = box.widened(rounding_error(window + height + width, torch.ones(())))
        box = box.through(_centred)
        for layer in hidden:
            box = layer.bound(box, rounding=rounding).through(layer.pooled)
        return last.bound(box, rounding=rounding).high.flatten()

    def _layers(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]


def _centred(images: Tensor) -> Tensor:
    return ((images - 0.5) * GAIN).contiguous(memory_format=torch.channels_last)
