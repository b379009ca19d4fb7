"""The backbones behind `--preset`."""

from dataclasses import dataclass
from typing import Literal

PresetName = Literal["fast", "balanced", "best"]


@dataclass(frozen=True)
class Preset:
    backbone: str
    size: int


PRESETS: dict[PresetName, Preset] = {
    "fast": Preset("mobilenetv3_large_100.ra_in1k", 224),
    "balanced": Preset("vit_small_patch14_dinov2.lvd142m", 140),
    "best": Preset("vit_small_patch14_dinov2.lvd142m", 224),
}
