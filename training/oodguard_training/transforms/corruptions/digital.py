"""Changes of tone, colour and geometry."""

import torch
from torch import Tensor
from torch.nn import functional

from oodguard_training.transforms.corruptions import filters
from oodguard_training.transforms.randomness import Draw

TINY = 1e-8


def brightness(images: Tensor, draw: Draw, amount: float) -> Tensor:
    """Add to the value of HSV, which scales a pixel's three channels alike."""
    value = images.amax(dim=1, keepdim=True)
    return (value + amount).clamp_max(1) * (images + TINY) / (value + TINY)


def saturate(images: Tensor, draw: Draw, gain: float, offset: float) -> Tensor:
    """Change the saturation of HSV, keeping hue and value."""
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    saturation = (gain * chroma / value.clamp_min(TINY) + offset).clamp(0, 1)
    red = filters.colour(images, 0, 1, 1)  # HSV gives grey the hue 0
    hue = torch.where(chroma > 0, (value - images) / chroma.clamp_min(TINY), red)
    return value * (1 - saturation * hue)


def contrast(images: Tensor, draw: Draw, factor: float) -> Tensor:
    return torch.lerp(images.mean(dim=(2, 3), keepdim=True), images, factor)


def pixelate(images: Tensor, draw: Draw, scale: float) -> Tensor:
    def matrix(side: int) -> Tensor:
        # Each pixel becomes the mean of those whose centres share its coarse cell.
        centres = torch.arange(side, device=images.device) + 0.5
        cells = (centres * max(1, int(side * scale)) / side).floor()
        together = (cells[:, None] == cells).to(images.dtype)
        return together / together.sum(dim=1, keepdim=True)

    height, width = images.shape[-2:]
    return matrix(height) @ images @ matrix(width).T


def elastic(images: Tensor, draw: Draw, amplitude: float, sigma: float, jitter: float) -> Tensor:
    """A random affine map and a smooth random warp. All three parameters are shares of a side."""
    count, _, height, width = filters.reference_shape(images)
    # The sampling grid runs from -1 to 1, so a side is 2 long.
    anchors = images.new_tensor([[1, 1], [1, -1], [-1, -1]]) * 2 / 3
    moved = anchors + 2 * draw.uniform((count, 3, 2), -jitter, jitter)
    affine = torch.linalg.solve(
        functional.pad(moved, (0, 1), value=1.0), anchors.expand(count, -1, -1)
    )
    grid = functional.affine_grid(affine.mT, list(images.shape), align_corners=False)
    if amplitude:
        field = draw.uniform((count, 2, height, width), -1, 1)
        field = filters.smooth(field, sigma * filters.REFERENCE_SIDE)
        grid = grid + 2 * amplitude * filters.stretch(field, images).permute(0, 2, 3, 1)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
