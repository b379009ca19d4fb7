"""The 19 corruptions of CIFAR-10-C at five severities, batched, on any device and at any size.

The parameters are those of Hendrycks and Dietterich for 32 px. At other sizes, blurs, warps and
weather grow with the shorter side; noise, JPEG and pixelation act on the pixels as they are.
Frost is procedural where the benchmark overlays photos, and fog and water drops use simpler
random fields than it does.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oodguard_training.transforms.corruptions import blur, digital, jpeg, noise, weather
from oodguard_training.transforms.randomness import Draw

__all__ = ["CORRUPTIONS", "SEVERITIES", "corrupt", "random_corruptions"]

_RECIPES: dict[str, tuple[Callable[..., Tensor], Sequence[float | tuple[float, ...]]]] = {
    "gaussian_noise": (noise.gaussian, [0.04, 0.06, 0.08, 0.09, 0.10]),
    "shot_noise": (noise.shot, [500, 250, 100, 75, 50]),
    "impulse_noise": (noise.impulse, [0.01, 0.02, 0.03, 0.05, 0.07]),
    "defocus_blur": (blur.defocus, [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)]),
    "glass_blur": (blur.glass, [(0.05, 1), (0.25, 1), (0.4, 1), (0.25, 2), (0.4, 2)]),
    "motion_blur": (blur.motion, [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)]),
    "zoom_blur": (blur.zoom, [5, 10, 15, 20, 25]),
    "snow": (
        weather.snow,
        [
            (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
        ],
    ),
    "frost": (weather.frost, [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)]),
    "fog": (weather.fog, [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)]),
    "brightness": (digital.brightness, [0.05, 0.1, 0.15, 0.2, 0.3]),
    "contrast": (digital.contrast, [0.75, 0.5, 0.4, 0.3, 0.15]),
    "elastic_transform": (
        digital.elastic,
        [(0, 0, 0.08), (0.05, 0.2, 0.07), (0.08, 0.06, 0.06), (0.1, 0.04, 0.05), (0.1, 0.03, 0.03)],
    ),
    "pixelate": (digital.pixelate, [0.95, 0.9, 0.85, 0.75, 0.65]),
    "jpeg_compression": (jpeg.compress, [80, 65, 58, 50, 40]),
    "speckle_noise": (noise.speckle, [0.06, 0.1, 0.12, 0.16, 0.2]),
    "gaussian_blur": (blur.gaussian, [0.4, 0.6, 0.7, 0.8, 1]),
    "spatter": (
        weather.spatter,
        [
            (0.62, 0.1, 0.7, 0.7, False),
            (0.65, 0.1, 0.8, 0.7, False),
            (0.65, 0.3, 1, 0.69, False),
            (0.65, 0.1, 0.7, 0.69, True),
            (0.65, 0.1, 0.5, 0.68, True),
        ],
    ),
    "saturate": (digital.saturate, [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)]),
}

CORRUPTIONS = tuple(_RECIPES)
SEVERITIES = (1, 2, 3, 4, 5)


@torch.no_grad()
def corrupt(
    images: Tensor, name: str, severity: int, generator: torch.Generator | None = None
) -> Tensor:
    """Corrupt float [N, 3, H, W] images in [0, 1]. The result has their shape, type and range."""
    if name not in _RECIPES:
        raise ValueError(f"There is no corruption {name!r}. Choose from {', '.join(CORRUPTIONS)}.")
    if severity not in SEVERITIES:
        raise ValueError(f"The severity must be 1 to 5, not {severity}.")
    if len(images) == 0:
        return images.clone()
    function, levels = _RECIPES[name]
    level = levels[severity - 1]
    parameters = level if isinstance(level, tuple) else (level,)
    # Half precision, as in a training step, is too coarse for the transforms used here.
    with torch.autocast(images.device.type, enabled=False):
        corrupted = function(images.float(), Draw(generator, images.device), *parameters)
    return corrupted.clamp(0, 1).to(images.dtype).contiguous()


def random_corruptions(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Give each image one corruption, every type and severity being equally likely.

    Images that draw the same type share its severity, so a batch costs at most 19 calls.
    """
    draw = Draw(generator, torch.device("cpu"))
    kinds = draw.integers((len(images),), 0, len(CORRUPTIONS))
    severities = draw.integers((len(CORRUPTIONS),), SEVERITIES[0], SEVERITIES[-1] + 1).tolist()
    corrupted = torch.empty_like(images)
    for kind in kinds.unique().tolist():
        chosen = (kinds == kind).nonzero()[:, 0].to(images.device)
        corrupted[chosen] = corrupt(images[chosen], CORRUPTIONS[kind], severities[kind], generator)
    return corrupted
