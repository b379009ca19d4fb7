"""Where decoded pixels meet torch."""

import torch
from torch import Tensor

from oodguard.errors import DeviceError
from oodguard.options import Device


def to_images(pixels: Tensor) -> Tensor:
    """Turn uint8 [N, H, W, 3] into what a torch guard takes: float [N, 3, H, W] in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def torch_device(device: Device) -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise DeviceError("CUDA is not usable: torch sees no GPU.")
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
