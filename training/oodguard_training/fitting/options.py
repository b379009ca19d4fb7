"""What `fit` can be asked. The command reads this, so it imports nothing heavy."""

import os
from dataclasses import dataclass
from typing import Literal

from oodguard.errors import UsageError
from oodguard.options import DEFAULT_REJECT_RATE, Device

PresetName = Literal["fast", "balanced", "best"]
Interpolation = Literal["bilinear", "bicubic"]
Folder = str | os.PathLike[str]

DETECTORS = {
    "auto": "auto:Auto",
    "msp": "msp:MaxSoftmax",
    "energy": "energy:Energy",
    "odin": "odin:Odin",
    "knn": "knn:NearestNeighbour",
    "lid": "lid:LocalIntrinsicDimensionality",
    "vim": "vim:VirtualLogit",
    "mahalanobis": "mahalanobis:Mahalanobis",
    "relative-mahalanobis": "relative_mahalanobis:RelativeMahalanobis",
    "generative": "mahalanobis:Generative",
    "mahalanobis-plain": "mahalanobis_plain:PlainMahalanobis",
    "mahalanobis-ensemble": "mahalanobis_ensemble:MahalanobisEnsemble",
    "mahalanobis-preprocessed": "mahalanobis_preprocessed:Preprocessed",
    "mahalanobis-full": "mahalanobis_preprocessed:PreprocessedEnsemble",
}


@dataclass(frozen=True)
class Preset:
    backbone: str
    size: int


PRESETS: dict[PresetName, Preset] = {
    "fast": Preset("mobilenetv3_large_100.ra_in1k", 224),
    "balanced": Preset("vit_small_patch14_dinov2.lvd142m", 140),
    "best": Preset("vit_small_patch14_dinov2.lvd142m", 224),
}


@dataclass(frozen=True)
class FitOptions:
    """The options of `oodguard fit`, under the same names; its `--help` describes them."""

    preset: PresetName = "best"
    backbone: str | None = None
    size: int | None = None
    detector: str = "auto"
    outliers: Folder | None = None
    per_class: bool = False
    reject_rate: float = DEFAULT_REJECT_RATE
    confidence: float | None = None
    calibration: Folder | None = None
    weights: Folder | None = None
    classes: str | list[str] | None = None
    layers: list[str] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    pixel_max: float | None = None
    bgr: bool = False
    crop: float | None = None
    interpolation: Interpolation | None = None
    expected_accuracy: float | None = None
    device: Device = "auto"
    exact: bool = False
    cache: bool = True
    half: bool = False
    serving_only: bool = False
    overwrite: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, known in (("detector", DETECTORS), ("preset", PRESETS)):
            if getattr(self, name) not in known:
                raise UsageError(f"The {name} must be one of {', '.join(known)}.")
        for name in ("mean", "std"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(float, values)))
                if len(values) not in (1, 3) or (name == "std" and min(values) <= 0):
                    raise UsageError(f"--{name} takes one number or three; a std is above 0.")
        for name in ("crop", "expected_accuracy"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise UsageError(f"--{name.replace('_', '-')} must lie between 0 and 1.")
