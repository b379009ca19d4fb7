"""Batched image operations that the corruptions are made of."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.transforms.randomness import Draw

REFERENCE_SIDE = 32
LUMA = (0.299, 0.587, 0.114)


def scale_of(images: Tensor) -> float:
    """How many of these images' pixels make one pixel of a 32 px image."""
    return min(images.shape[-2:]) / REFERENCE_SIDE


def reference_shape(images: Tensor) -> tuple[int, int, int, int]:
    """The shape of a one-channel overlay drawn at 32 px, to be stretched over the images."""
    height, width = (round(side / scale_of(images)) for side in images.shape[-2:])
    return len(images), 1, height, width


def stretch(layer: Tensor, images: Tensor) -> Tensor:
    if layer.shape[-2:] == images.shape[-2:]:
        return layer
    return functional.interpolate(layer, size=images.shape[-2:], mode="bilinear")


def colour(images: Tensor, *channels: float) -> Tensor:
    return images.new_tensor(channels).view(1, 3, 1, 1)


def grey(images: Tensor) -> Tensor:
    return (images * colour(images, *LUMA)).sum(dim=1, keepdim=True)


def span_unit_range(layer: Tensor) -> Tensor:
    layer = layer - layer.amin(dim=(2, 3), keepdim=True)
    return layer / layer.amax(dim=(2, 3), keepdim=True).clamp_min(1e-12)


def smooth(images: Tensor, sigma: float) -> Tensor:
    """Gaussian blur with repeated edges. As two matrix products, its cost ignores sigma."""

    def matrix(side: int) -> Tensor:
        reach = int(4 * sigma + 0.5)
        offsets = torch.arange(-reach, reach + 1, device=images.device)
        weights = (-0.5 * (offsets / sigma) ** 2).softmax(dim=0).to(images.dtype)
        sources = (torch.arange(side, device=images.device)[:, None] + offsets).clamp(0, side - 1)
        return images.new_zeros(side, side).scatter_add_(1, sources, weights.expand(side, -1))

    height, width = images.shape[-2:]
    return matrix(height) @ images @ matrix(width).T


def convolve(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve with odd, square kernels, one for all images or one each, repeating the edges."""
    reach = kernels.shape[-1] // 2
    padded = functional.pad(images, (reach,) * 4, mode="replicate")
    size = padded.shape[-2:]
    spectrum = torch.fft.rfft2(padded) * torch.fft.rfft2(kernels[:, None], s=size)
    result: Tensor = torch.fft.irfft2(spectrum, s=size)
    return result[..., 2 * reach :, 2 * reach :]


def streak(images: Tensor, radius: float, sigma: float, degrees: Tensor) -> Tensor:
    """Smear each image one way along its own angle, fading as a Gaussian."""
    reach = max(1, math.ceil(min(2 * radius, 4 * sigma)))
    side = 2 * reach + 1
    distances = torch.arange(reach + 1, device=images.device, dtype=images.dtype)
    weights = (-0.5 * (distances / sigma) ** 2).softmax(dim=0).expand(len(images), -1)
    angles = degrees.deg2rad()[:, None]
    rows = reach + (distances * angles.sin()).round().long()
    columns = reach + (distances * angles.cos()).round().long()
    kernels = images.new_zeros(len(images), side * side)
    kernels.scatter_add_(1, rows * side + columns, weights)
    return convolve(images, kernels.view(-1, side, side))


def zoom(images: Tensor, factor: float) -> Tensor:
    """Magnify about the centre, keeping the size."""

    def matrix(side: int) -> Tensor:
        pixels = torch.arange(side, device=images.device, dtype=images.dtype)
        centre = (side - 1) / 2
        sources = centre + (pixels - centre) / factor
        return (1 - (sources[:, None] - pixels).abs()).clamp_min(0)

    height, width = images.shape[-2:]
    return matrix(height) @ images @ matrix(width).T


def clouds(images: Tensor, decay: float, draw: Draw) -> Tensor:
    """Fractal noise in [0, 1]: each finer octave is `decay` times fainter."""
    count, _, height, width = reference_shape(images)
    layer = images.new_zeros(count, 1, height, width)
    for octave in range(5):
        knots = 2 ** (octave + 1) + 1
        layer += stretch(draw.uniform((count, 1, knots, knots)), layer) / decay**octave
    return stretch(span_unit_range(layer), images)
