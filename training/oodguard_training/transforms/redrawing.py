"""Outliers redrawn as things that pools of object photos lack: patterns, surfaces and drawings.

A network learns to hold off an attack only on the kinds of outlier that it has been attacked on.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.transforms.corruptions.filters import grey, scale_of, smooth, span_unit_range
from oodguard_training.transforms.randomness import Draw


def tile(images: Tensor) -> Tensor:
    """Each photo three times across and down."""
    side = images.shape[-1]
    third = -(-side // 3)
    small: Tensor = functional.interpolate(images, size=third, mode="bilinear", antialias=True)
    return small.repeat(1, 1, 3, 3)[:, :, :side, :side]


def two_tone(images: Tensor, draw: Draw) -> Tensor:
    """A flat graphic in two colours."""
    shapes = span_unit_range(smooth(grey(images), scale_of(images)))
    mask = torch.sigmoid(30 * (shapes - draw.uniform((len(images), 1, 1, 1), 0.3, 0.7)))
    ink, paper = draw.uniform((2, len(images), 3, 1, 1), -0.5, 1.5).clamp(0, 1)
    graphic: Tensor = paper + mask * (ink - paper)
    return graphic


def weave(images: Tensor, draw: Draw) -> Tensor:
    """The photo's middle, mirrored over and over at some angle and bent; often drawn into bands."""
    count, _, side, _ = images.shape
    angle = draw.uniform((count,), 0, 2 * math.pi)
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    repeats = draw.uniform((count, 2, 1), 0, 1.3).exp()
    repeats[:, 1] *= torch.where(draw.uniform((count, 1)) < 0.4, 0.1, 1)
    affine = functional.pad(repeats * turn, (0, 1))
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    bends = smooth(draw.uniform((count, 2, side, side), -5, 5), 4 * scale_of(images))
    grid = grid + bends.permute(0, 2, 3, 1) * draw.uniform((count, 1, 1, 1), 0, scale_of(images))
    edge = side // 8
    middle = functional.avg_pool2d(images[:, :, edge:-edge, edge:-edge], 2)
    return functional.grid_sample(middle, grid, "bicubic", "reflection", align_corners=False)


def scramble(images: Tensor, draw: Draw) -> Tensor:
    """The photo's colours and spectrum, with random phases: a surface with no object on it."""
    phases = torch.fft.rfft2(draw.uniform(images[:, :1].shape)).sgn()
    scrambled: Tensor = torch.fft.irfft2(torch.fft.rfft2(images) * phases, images.shape[2:])
    return scrambled


def outline(images: Tensor, draw: Draw) -> Tensor:
    """One contour of the photo's brightness, as a pen's stroke on plain paper."""
    count, _, side, _ = images.shape
    each = (count, 1, 1, 1)
    height = span_unit_range(smooth(grey(images), 2 * scale_of(images)))
    off_contour = (height - draw.uniform(each, 0.35, 0.65)).abs()
    stroke = torch.sigmoid(60 * (draw.uniform(each, 0.03, 0.12) - off_contour))
    axis = torch.linspace(-1, 1, side, device=images.device)
    stroke = stroke * torch.sigmoid(20 * (draw.uniform(each, 0.6, 1.5) - axis.hypot(axis[:, None])))
    paper = draw.uniform((count, 3, 1, 1), -1, 2).clamp(0, 1)
    paper = torch.where(draw.uniform(each) < 0.6, paper[:, :1], paper)
    return torch.lerp(paper, (1 - paper + draw.uniform(each, -0.3, 0.3)).clamp(0, 1), stroke)


REDRAWINGS = (weave, scramble, outline)
