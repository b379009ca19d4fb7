"""Blurs. Lengths are in pixels of a 32 px image, and grow with the image."""

import torch
from torch import Tensor

from oodguard_training.transforms.corruptions import filters
from oodguard_training.transforms.randomness import Draw


def gaussian(images: Tensor, draw: Draw, sigma: float) -> Tensor:
    return filters.smooth(images, sigma * filters.scale_of(images))


def defocus(images: Tensor, draw: Draw, radius: float, smoothing: float) -> Tensor:
    radius *= filters.scale_of(images)
    offsets = torch.arange(-int(radius), int(radius) + 1, device=images.device)
    disk = (offsets[:, None] ** 2 + offsets**2 <= radius**2).to(images.dtype)
    return gaussian(filters.convolve(images, disk[None] / disk.sum()), draw, smoothing)


def glass(images: Tensor, draw: Draw, sigma: float, passes: int) -> Tensor:
    """Blur, let each pixel take the colour of a near neighbour, and blur again."""
    count, channels, height, width = images.shape
    shift = max(1, round(filters.scale_of(images)))
    rows = torch.arange(height, device=images.device)[:, None]
    columns = torch.arange(width, device=images.device)
    flat = gaussian(images, draw, sigma).flatten(2)
    for _ in range(passes):
        down, right = draw.integers((2, count, 1, height, width), -shift, shift)
        sources = (rows + down).clamp(0, height - 1) * width + (columns + right).clamp(0, width - 1)
        flat = flat.gather(2, sources.flatten(2).expand(-1, channels, -1))
    return gaussian(flat.view(images.shape), draw, sigma)


def motion(images: Tensor, draw: Draw, radius: float, sigma: float) -> Tensor:
    scale = filters.scale_of(images)
    degrees = draw.uniform((len(images),), -45, 45)
    return filters.streak(images, radius * scale, sigma * scale, degrees)


def zoom(images: Tensor, draw: Draw, percent: int) -> Tensor:
    """The mean of the image and its magnifications by 0, 1, ... `percent` percent."""
    total = 2 * images
    for step in range(1, percent + 1):
        total += filters.zoom(images, 1 + step / 100)
    return total / (percent + 2)
