"""Batched augmentation, on whichever device the images are.

The network must not be able to tell outliers from inliers by how they were resampled, sharpened
or compressed, so `augment` varies all three, and both sides go through it.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.transforms.corruptions import jpeg, random_corruptions
from oodguard_training.transforms.corruptions.filters import grey, scale_of, smooth, span_unit_range
from oodguard_training.transforms.randomness import Draw
from oodguard_training.transforms.redrawing import REDRAWINGS, tile, two_tone

SHIFT = 1 / 8  # Of the side: four pixels of 32.
LOG_ZOOM = 0.22
JPEG_QUALITIES = (50, 85)
COARSEST = 32  # With fewer pixels than this, a photo may no longer show its class.


class Settings(Protocol):
    """The part of a training recipe that is about augmentation."""

    @property
    def augmentation(self) -> str: ...
    @property
    def mirror(self) -> bool: ...
    @property
    def redrawn(self) -> float: ...
    @property
    def corrupted(self) -> float: ...


def augment(images: Tensor, recipe: Settings, draw: Draw) -> Tensor:
    """What both inliers and outliers go through."""
    if recipe.augmentation == "varied":
        images = _sometimes(0.6, lambda chosen: compress_enlarged(chosen, draw), images, draw)
        if images.shape[-1] >= 2 * COARSEST:
            images = _sometimes(0.55, _coarsen, images, draw)
            step_back = partial(_step_back, draw=draw, mirror=recipe.mirror)
            images = _sometimes(0.25, step_back, images, draw)
    if recipe.mirror:
        images = _sometimes(0.5, lambda chosen: chosen.flip(3), images, draw)
    if recipe.augmentation == "crop":
        return shift(images, draw, padding="constant")
    images = _sometimes(0.4, lambda chosen: _resample(chosen, draw), images, draw)
    images = shift(images, draw, padding="reflect")
    images = _sometimes(0.8, lambda chosen: _refocus(chosen, draw), images, draw)
    images = _sometimes(0.5, lambda chosen: _relight(chosen, draw), images, draw)
    if recipe.augmentation == "light":
        return images
    return _sometimes(0.1, lambda chosen: _compress(chosen, draw), images, draw)


def augment_outliers(images: Tensor, recipe: Settings, draw: Draw) -> Tensor:
    """`augment`, and the changes that only an outlier can take and keep its label."""
    if recipe.augmentation != "varied":
        return augment(images, recipe, draw)
    for redraw in REDRAWINGS if recipe.redrawn else ():
        share = recipe.redrawn / len(REDRAWINGS)
        images = _sometimes(share, partial(redraw, draw=draw), images, draw)
    images = _sometimes(0.06, tile, images, draw)
    images = _sometimes(0.06, lambda chosen: _two_tone(chosen, draw), images, draw)
    images = _sometimes(0.1, lambda chosen: chosen.transpose(2, 3), images, draw)
    images = augment(images, recipe, draw)
    corrupt = partial(random_corruptions, generator=draw.generator)
    return _sometimes(recipe.corrupted, corrupt, images, draw)


def smooth_noise(photos: Tensor, draw: Draw) -> Tensor:
    """CEDA's outliers: uniform noise or a photo's shuffled pixels, blurred and stretched."""
    order = draw.uniform((len(photos), 1, photos[0, 0].numel())).argsort().expand(-1, 3, -1)
    shuffled = photos.flatten(2).gather(2, order).view(photos.shape)
    noise = _sometimes(0.5, lambda chosen: draw.uniform(chosen.shape), shuffled, draw)
    blurred = torch.cat(
        [smooth(part, float(draw.uniform((), 1, 2.5)) * scale_of(part)) for part in noise.split(8)]
    )
    return span_unit_range(blurred.flatten(1, 2)[:, None]).view(photos.shape)


def shift(images: Tensor, draw: Draw, *, padding: str) -> Tensor:
    """Pad, and crop back to size at a random place."""
    count, _, side, _ = images.shape
    reach = round(side * SHIFT)
    padded = functional.pad(images, (reach,) * 4, mode=padding)
    windows = padded.unfold(2, side, 1).unfold(3, side, 1)
    rows, columns = draw.integers((2, count), 0, 2 * reach + 1)
    return windows[torch.arange(count, device=images.device), :, rows, columns]


def _sometimes(
    chance: float, change: Callable[[Tensor], Tensor], images: Tensor, draw: Draw
) -> Tensor:
    chosen = (draw.uniform((len(images),)) < chance).nonzero()[:, 0]
    if not len(chosen):
        return images
    return images.index_copy(0, chosen, change(images[chosen]).clamp(0, 1))


def _resample(images: Tensor, draw: Draw) -> Tensor:
    """Zoom each axis on its own, as squashing a photo to a square does."""
    zooms = draw.uniform((len(images), 2), -LOG_ZOOM, LOG_ZOOM).exp()
    affine = functional.pad(torch.diag_embed(zooms), (0, 1))
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)


def _coarsen(images: Tensor) -> Tensor:
    """As if enlarged from a thumbnail of half the size."""
    scale = partial(functional.interpolate, mode="bicubic", antialias=True)
    coarse: Tensor = scale(scale(images, scale_factor=0.5), size=images.shape[2:])
    return coarse


def _step_back(images: Tensor, draw: Draw, *, mirror: bool) -> Tensor:
    """Smaller and off centre, as in a photo that nobody cropped. It makes even thumbnails sharp."""
    distance = draw.uniform((len(images), 1, 1), 1.25, 2)
    offsets = draw.uniform((len(images), 2, 1), -1, 1) * (distance - 1)
    affine = torch.cat([distance * torch.eye(2, device=images.device), offsets], dim=2)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    padding = "reflection" if mirror else "border"
    return functional.grid_sample(images, grid, "bilinear", padding, align_corners=False)


def _refocus(images: Tensor, draw: Draw) -> Tensor:
    """Anything from a blur to an unsharp mask."""
    return images + draw.uniform((len(images), 1, 1, 1), -1.4, 2.0) * (images - smooth(images, 0.5))


def _relight(images: Tensor, draw: Draw) -> Tensor:
    saturation, contrast, brightness = draw.uniform((3, len(images), 1, 1, 1), 0.85, 1.15)
    images = torch.lerp(grey(images), images, saturation)
    images = torch.lerp(images.mean(dim=(1, 2, 3), keepdim=True), images, contrast)
    relit: Tensor = images * brightness
    return relit


def _compress(images: Tensor, draw: Draw) -> Tensor:
    return jpeg.compress(images, draw, int(draw.integers((), *JPEG_QUALITIES)))


def compress_enlarged(images: Tensor, draw: Draw) -> Tensor:
    """Add the traces of having been a JPEG of twice the size, as pools of thumbnails have been.

    The eye misses them, but a network that sees them only on outliers learns little else.
    """
    enlarged = functional.interpolate(images, scale_factor=2, mode="bilinear")
    return images + functional.avg_pool2d(_compress(enlarged, draw) - enlarged, 2)


def _two_tone(images: Tensor, draw: Draw) -> Tensor:
    """In two colours, or in two greys."""
    graphic = two_tone(images, draw)
    return _sometimes(0.5, lambda chosen: chosen[:, :1].expand_as(chosen), graphic, draw)
