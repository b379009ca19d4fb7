"""How a network's training prepared its images: their size, framing and normalisation."""

import math
from dataclasses import dataclass

from oodguard.images import BLACK, InputSpec
from oodguard_training.models.normalisation import IMAGENET, Normalisation

Size = int | tuple[int, int]
"""A square's side, or a height and a width."""

# `--crop-mode`, which takes timm's words, as the first part of a decoding rule's name.
FRAMINGS = {"center": "crop", "center-floor": "cropfloor", "squash": "squash", "border": "border"}
KERNELS = ("bilinear", "bicubic", "nearest", "lanczos")


@dataclass(frozen=True)
class Preprocessing:
    rule: Normalisation
    size: Size
    crop: float
    """The share of the resized image that is kept. 0 stretches the whole image."""
    interpolation: str
    crop_mode: str = "center"

    def spec(self) -> InputSpec:
        height, width = sides(self.size)
        is_whole = not self.crop or (self.crop_mode, self.crop) == ("squash", 1)
        framing = "stretch" if is_whole else FRAMINGS[self.crop_mode]
        return InputSpec(
            height=height,
            width=width,
            decoding=f"{framing}-{self.interpolation}-1",
            crop=self.crop or 1,
            fill=self._mean_colour() if framing == "border" else BLACK,
        )

    def as_options(self) -> str:
        height, width = sides(self.size)
        size = height if height == width else f"{height}x{width}"
        mode = f" --crop-mode {self.crop_mode}" if self.crop else ""
        # Every digit of the crop, as a rounded one can resize to another whole number of pixels.
        return (
            f"--size {size} --crop {self.crop or 0}{mode} --interpolation {self.interpolation} "
            f"{self.rule.as_options()}"
        )

    def _mean_colour(self) -> tuple[int, int, int]:
        mean = (self.rule.mean * 3)[:3]
        red, green, blue = (
            min(max(round(255 * value / self.rule.pixel_max), 0), 255)
            for value in (mean[::-1] if self.rule.bgr else mean)
        )
        return red, green, blue


UNPUBLISHED = Preprocessing(IMAGENET, 224, 0, "bilinear")


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def size_of(height: int, width: int) -> Size:
    return height if height == width else (height, width)


def crop_share(kept: int, resized: int) -> float:
    """`kept / resized`, such that dividing by it and rounding down gives `resized` again."""
    share = kept / resized
    return share if int(kept / share) == resized else math.nextafter(share, 0)
