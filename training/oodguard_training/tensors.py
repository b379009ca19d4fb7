"""Where decoded pixels meet torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from oodguard.errors import DeviceError
from oodguard.images import Pixels
from oodguard.options import Device

TORCH_BATCH = 16


def to_images(pixels: Tensor) -> Tensor:
    """Turn uint8 [N, H, W, 3] into what a torch guard takes: float [N, 3, H, W] in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def to_levels(images: Tensor) -> Tensor:
    """Round images in [0, 1] to uint8."""
    return (images * 255).round().clamp(0, 255).to(torch.uint8)


def to_pixels(images: Tensor) -> Pixels:
    """The inverse of `to_images`."""
    return to_levels(images).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def map_images(function: Callable[[Tensor], Tensor], pixels: Pixels) -> Tensor:
    """Apply `function` in batches small enough to take gradients in."""
    parts = torch.from_numpy(pixels).split(TORCH_BATCH)
    return torch.cat([function(to_images(part)) for part in parts])


def torch_device(device: Device) -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise DeviceError("CUDA is not usable: torch sees no GPU.")
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
