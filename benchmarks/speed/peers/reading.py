"""Ordinary Pillow decoding, to a bundle's size."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


class PillowReader:
    """With `draft`, JPEGs are decoded at reduced scale."""

    def __init__(self, manifest: Mapping[str, Any], *, draft: bool) -> None:
        spec, self.draft = manifest["input"], draft
        self.size = (spec["width"], spec["height"])
        self.filter = Image.Resampling["BICUBIC" if "bicubic" in spec["decoding"] else "BILINEAR"]

    def __call__(self, photo: bytes) -> NDArray[np.uint8]:
        image = Image.open(io.BytesIO(photo))
        if self.draft:
            image.draft("RGB", self.size)
        # `convert` would copy a photo that is RGB already.
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return np.asarray(rgb.resize(self.size, self.filter))
