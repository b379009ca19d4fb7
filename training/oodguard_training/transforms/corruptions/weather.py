"""Weather. Overlays are drawn at 32 px and stretched, so they look alike at every size."""

import torch
from torch import Tensor

from oodguard_training.transforms.corruptions import filters
from oodguard_training.transforms.randomness import Draw


def snow(
    images: Tensor,
    draw: Draw,
    mean: float,
    deviation: float,
    zoom: float,
    cutoff: float,
    radius: float,
    sigma: float,
    image_weight: float,
) -> Tensor:
    flakes = filters.zoom(draw.normal(filters.reference_shape(images), mean, deviation), zoom)
    flakes = (flakes * (flakes >= cutoff)).clamp(0, 1)
    flakes = filters.streak(flakes, radius, sigma, draw.uniform((len(images),), -135, -45))
    whitened = torch.maximum(images, 1.5 * filters.grey(images) + 0.5)
    snowfall = filters.stretch(flakes + flakes.flip(2, 3), images)
    return torch.lerp(whitened, images, image_weight) + snowfall


def frost(images: Tensor, draw: Draw, image_weight: float, overlay_weight: float) -> Tensor:
    """CIFAR-10-C overlays photos of frost. This draws it: needles of ice on a patchy glaze."""
    shape = filters.reference_shape(images)
    needles = images.new_zeros(shape)
    for _ in range(3):
        seeds = (draw.uniform(shape) < 0.05).to(images.dtype)
        needles += filters.streak(seeds, 4, 3, draw.uniform((len(images),), 0, 360))
    glaze = filters.clouds(images, 1.5, draw)
    ice = (0.3 + 0.5 * glaze + filters.stretch(needles, images)).clamp(0, 1)
    return image_weight * images + overlay_weight * ice * filters.colour(images, 0.85, 0.93, 1.0)


def fog(images: Tensor, draw: Draw, strength: float, decay: float) -> Tensor:
    brightest = images.amax(dim=(1, 2, 3), keepdim=True)
    # The benchmark's fractal applies its decay twice in each octave.
    mist = filters.clouds(images, decay**2, draw)
    return (images + strength * mist) * brightest / (brightest + strength)


def spatter(
    images: Tensor,
    draw: Draw,
    mean: float,
    deviation: float,
    sigma: float,
    cutoff: float,
    is_mud: bool,
) -> Tensor:
    liquid = filters.smooth(draw.normal(filters.reference_shape(images), mean, deviation), sigma)
    drops = (liquid > cutoff).to(images.dtype)
    if is_mud:
        cover = filters.smooth(drops, 0.6)
        cover = filters.stretch(cover * (cover >= 0.8), images)
        return images * (1 - cover) + cover * filters.colour(images, 63, 42, 20) / 255
    # The liquid's slope stands for light that falls on the drops from one side.
    shine = drops * filters.span_unit_range(liquid - liquid.roll((1, 1), dims=(2, 3)))
    water = filters.colour(images, 175, 238, 238) / 255
    return images + 0.5 * filters.stretch(shine, images) * water
