"""Which of a network's layers a detector reads."""

import math
from collections.abc import Sequence
from typing import Literal

import torch

Taps = Literal["final", "detail", "stages"]
"""The final features alone, one earlier layer too, or every stage."""


def find_stages(shapes: dict[str, torch.Size]) -> list[str]:
    """List a transformer's blocks, or else the last outermost module at each resolution."""
    blocks = [name for name, shape in shapes.items() if len(shape) == 3 and name[-1].isdigit()]
    depth = min((name.count(".") for name in blocks), default=0)
    # Attention has four-dimensional tensors of its own, which are no feature maps.
    inside_blocks = tuple(f"{name}." for name in blocks)
    maps = {n: s for n, s in shapes.items() if len(s) == 4 and not n.startswith(inside_blocks)}
    outermost_last = sorted(maps, key=lambda name: -name.count("."))
    by_side = {maps[name][2]: name for name in outermost_last if maps[name][2] > 1}
    if len(by_side) < 3 and blocks:
        return [name for name in blocks if name.count(".") == depth]
    return [name for name in maps if name in by_side.values()]


def is_channels_last(shape: Sequence[int], aspect: float) -> bool:
    """Tell a feature map's layout by which two axes have the input's height over its width."""
    if aspect == 1:
        return shape[1] == shape[2] != shape[3]
    last, first = (abs(math.log(shape[at] / shape[at + 1] / aspect)) for at in (1, 2))
    return last < first


def evenly_spaced(stages: list[str], most: int) -> list[str]:
    """Keep at most `most` stages, the last among them."""
    if len(stages) <= most:
        return stages
    return [stages[(index + 1) * len(stages) // most - 1] for index in range(most)]


def choose_stages(stages: list[str], taps: Taps) -> list[str]:
    """The last stage is left out, since the final features are made from it."""
    if taps == "final":
        return []
    return stages[-2:-1] if taps == "detail" else evenly_spaced(stages[:-1], 4)
