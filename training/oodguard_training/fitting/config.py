"""The options of `fit` and `add-class`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from oodguard.errors import UsageError
from oodguard_training.detectors import DETECTORS
from oodguard_training.options import BundleConfig, Folder, JobConfig, flag_of, option

PresetName = Literal["fast", "balanced", "best", "max"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
CropMode = Literal["center", "center-floor", "squash", "border"]
SMALLEST_SIDE, LARGEST_SIDE = 8, 2048
OWN_CLASSIFIER = "Your own classifier"


@dataclass(frozen=True)
class Preset:
    backbone: str
    size: int


PRESETS: dict[PresetName, Preset] = {
    "fast": Preset("mobilenetv3_large_100.ra_in1k", 224),
    "balanced": Preset("vit_small_patch14_dinov2.lvd142m", 140),
    "best": Preset("vit_small_patch14_dinov2.lvd142m", 224),
    "max": Preset("siglip2-dinov2", 224),
}


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


def _size(text: str) -> int | tuple[int, int]:
    height, by, width = text.lower().partition("x")
    return (int(height), int(width)) if by else int(height)


@dataclass(frozen=True, kw_only=True)
class FitConfig(BundleConfig):
    preset: PresetName = option(
        "best",
        "fast: MobileNetV3-L; balanced and best: DINOv2-S at 140 and 224 px; "
        "max: SigLIP 2 with DINOv2-B.",
    )
    backbone: str | None = option(None, "Any pretrained timm model, in place of the preset.")
    size: int | tuple[int, int] | None = option(
        None, "The input's side in pixels, or its height and width, as 192x256.", parse=_size
    )
    detector: str = option("auto", f"{', '.join(DETECTORS)}.")
    outliers: Folder | None = option(
        None, "Photos of things to reject; a handful will do.", metavar="DIR"
    )
    per_class: bool = option(False, "Even out the reject rate between classes.")
    exact: bool = option(False, "Take no lossy step for speed, such as int8.")
    cache: bool = option(True, "Keep features in ~/.cache/oodguard, for the next fit.")

    weights: Folder | None = option(
        None, "A state dict for the named architecture.", OWN_CLASSIFIER
    )
    weights_key: str | None = option(
        None, "Which of a checkpoint's state dicts, as state_dict_ema.", OWN_CLASSIFIER
    )
    classes: Folder | list[str] | None = option(
        None,
        "Its class order: a,b,c or a file. Else its own, or the folders, sorted.",
        OWN_CLASSIFIER,
        parse=str,
    )
    layers: list[str] | None = option(
        None,
        "Modules or ONNX tensors a,b,c, the final features last. Else found.",
        OWN_CLASSIFIER,
        parse=lambda text: text.split(","),
    )
    mean: Sequence[float] | None = option(
        None,
        "One number or three, as 0.5,0.4,0.3. Else as published.",
        OWN_CLASSIFIER,
        parse=_numbers,
    )
    std: Sequence[float] | None = option(
        None,
        "One number or three, as 0.2,0.2,0.3. Else as published.",
        OWN_CLASSIFIER,
        parse=_numbers,
    )
    pixel_max: float | None = option(
        None, "What white is, before mean and std: 1 or 255.", OWN_CLASSIFIER, least=1
    )
    bgr: bool | None = option(
        None,
        "It takes blue first; --mean and --std are then in that order.",
        OWN_CLASSIFIER,
        flags="--bgr/--rgb",
    )
    crop: float | None = option(
        None,
        "The share of the shorter side to keep, as 0.875; 0 stretches.",
        OWN_CLASSIFIER,
        least=0,
        most=2,
    )
    crop_mode: CropMode | None = option(
        None, "center keeps the shape; squash stretches first; border pads.", OWN_CLASSIFIER
    )
    interpolation: Interpolation | None = option(None, "How it was resized.", OWN_CLASSIFIER)
    expected_accuracy: float | None = option(
        None, "Its known accuracy, to check the settings against.", OWN_CLASSIFIER, least=0, most=1
    )
    predictions: Folder | None = option(
        None,
        "A CSV of its own answers on some photos, to check the settings against.",
        OWN_CLASSIFIER,
        metavar="CSV",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, known in (("detector", DETECTORS), ("preset", PRESETS)):
            if getattr(self, name) not in known:
                raise UsageError(f"The {name} must be one of {', '.join(known)}.")
        for name, kind in (("interpolation", Interpolation), ("crop_mode", CropMode)):
            if getattr(self, name) not in (None, *get_args(kind)):
                raise UsageError(f"{flag_of(name)} must be one of {', '.join(get_args(kind))}.")
        if self.size is not None:
            sides = (self.size,) * 2 if isinstance(self.size, int) else tuple(self.size)
            if len(sides) != 2 or not SMALLEST_SIDE <= min(sides) <= max(sides) <= LARGEST_SIDE:
                raise UsageError(
                    f"--size must be at least {SMALLEST_SIDE} and at most {LARGEST_SIDE} on each "
                    f"side, not {self.size}."
                )
            object.__setattr__(self, "size", sides[0] if sides[0] == sides[1] else sides)
        if self.crop and self.crop < 0.1:
            raise UsageError(f"--crop must be 0, or at least 0.1, not {self.crop}.")
        for name in ("mean", "std"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(float, values)))
                if len(values) not in (1, 3) or (name == "std" and min(values) <= 0):
                    raise UsageError(f"--{name} takes one number or three; a std is above 0.")


@dataclass(frozen=True, kw_only=True)
class AddClassConfig(JobConfig):
    reject_rate: float | None = option(None, "The share to reject; else the old bundle's.")
