"""Sensor noise. Every function takes its parameters last, as the table of severities lists them."""

import torch
from torch import Tensor

from oodguard_training.transforms.randomness import Draw


def gaussian(images: Tensor, draw: Draw, deviation: float) -> Tensor:
    return images + draw.normal(images.shape, deviation=deviation)


def shot(images: Tensor, draw: Draw, photons: float) -> Tensor:
    return draw.poisson(images.clamp_min(0) * photons) / photons


def impulse(images: Tensor, draw: Draw, share: float) -> Tensor:
    luck = draw.uniform(images.shape)
    return torch.where(luck < share, (luck < share / 2).to(images.dtype), images)


def speckle(images: Tensor, draw: Draw, deviation: float) -> Tensor:
    return images * draw.normal(images.shape, mean=1.0, deviation=deviation)
